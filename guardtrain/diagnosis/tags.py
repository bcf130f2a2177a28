"""Tagging storages, for a few steps, with the line that made them."""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census.tensors import is_on_device
from guardtrain.profiling.storages import StorageWatcher, storages_of
from guardtrain.user_code import user_location


@dataclass(slots=True)
class _Tag:
    alive: "weakref.ref[torch.UntypedStorage]"
    line: str | None
    nbytes: int  # 0 for a storage that was there before, and only written to
    on_device: bool
    in_graph: bool


class LineTagger(StorageWatcher):
    def __init__(self, waiting_frames: frozenset[int]) -> None:
        super().__init__()
        self._waiting_frames = waiting_frames
        self._tags: dict[int, _Tag] = {}
        self._is_suspended = False
        self.fault: str | None = None

    def on_fault(self, error: Exception) -> None:
        self.fault = f"{type(error).__name__}: {error}"  # not the error, whose traceback would keep the tensors

    def suspend(self, suspended: bool) -> None:
        if suspended and not self._is_suspended:
            self.stop()
        elif self._is_suspended and not suspended:
            self.start()
        self._is_suspended = suspended

    def on_result(self, op: Any, tensor: torch.Tensor, storage: torch.UntypedStorage, *, is_new: bool) -> None:
        identity = internals.storage_id(storage)
        # `total += loss` makes nothing, yet it is the line that lengthens the chain.
        if is_new or (self._tag_of(identity) is None and torch.is_grad_enabled() and internals.writes_in_place(op)):
            line = user_location(sys._getframe(1), self._waiting_frames)
            in_graph = torch.is_grad_enabled() and internals.in_backward()
            nbytes = storage.nbytes() * is_new
            self._tags[identity] = _Tag(weakref.ref(storage), line, nbytes, is_on_device(tensor), in_graph)

    def line_of(self, tensor: torch.Tensor) -> str | None:
        tags = (self._tag_of(internals.storage_id(storage)) for storage in storages_of(tensor))
        return next((tag.line for tag in tags if tag is not None), None)

    def host_bytes_alive(self) -> int:
        return sum(tag.nbytes for tag in self._living() if not tag.on_device)

    def survivors(self, *, on_device: bool) -> tuple[Counter[str | None], Counter[str | None]]:
        """The bytes still alive, by line: all of them, and those made by a backward pass that built a graph."""
        everything: Counter[str | None] = Counter()
        from_backward: Counter[str | None] = Counter()
        for tag in self._living():
            if tag.on_device == on_device and tag.nbytes:
                everything[tag.line] += tag.nbytes
                if tag.in_graph:
                    from_backward[tag.line] += tag.nbytes
        return everything, from_backward

    def _tag_of(self, identity: int) -> _Tag | None:
        tag = self._tags.get(identity)
        return tag if tag is not None and tag.alive() is not None else None

    def _living(self) -> list[_Tag]:
        return [tag for tag in list(self._tags.values()) if tag.alive() is not None]
