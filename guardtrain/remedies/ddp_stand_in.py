"""Doing a rank's part in DDP's collectives for a batch that it has lost, so that no other rank waits."""

import contextlib
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from typing import Any

import torch

from guardtrain.patching.wrapping import wrap
from guardtrain.torch_internals import ddp as internals


class Phase(Enum):
    """Where in a batch its allocation has failed."""

    FORWARD = "forward"
    BACKWARD = "backward"
    AFTER = "a hook after backward"


class DdpStandIn:
    """It counts the collectives that a batch makes besides DDP's own, since it cannot stand in for those."""

    def __init__(self, ddp: Any, device: torch.device) -> None:
        self._ddp, self._device, self._parameters = ddp, device, internals.reduced_parameters(ddp)
        self._arrived: set[int] = set()  # the parameters whose gradients DDP has had in this batch
        self._handles = [
            internals.on_gradient(each, partial(_note, self._arrived, at)) for at, each in enumerate(self._parameters)
        ]
        self._unwrap = wrap(ddp, internals.FORWARD, self._forward)
        self._counted_from: int | None = None
        self._has_own_collectives: bool | None = None

    def remove(self) -> None:
        self._unwrap()
        for handle in self._handles:
            handle.remove()

    def begin_batch(self) -> None:
        self._arrived.clear()
        self._counted_from = None

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        before = internals.collectives_so_far()
        yield
        if self._counted_from is not None and self._ddp.require_backward_grad_sync:
            self._counted_from += internals.collectives_so_far() - before

    @property
    def obstacle(self) -> str | None:
        """Why it cannot stand in for the batch that has just failed."""
        if self._has_own_collectives is None:
            return "no batch has shown yet whether the other ranks would wait for this one"
        if self._has_own_collectives:
            return "other ranks would wait in the step's own collectives, such as self.log(sync_dist=True)"
        if self._counted_from is None:
            return "it failed within DDP's own exchange of buffers"
        return "the ranks are within a join()" if internals.is_joining(self._ddp) else None

    def stand_in(self, phase: Phase, loss: Any) -> bool:
        """Returns whether DDP is ready for another batch."""
        if phase is Phase.FORWARD:
            internals.end_forward(self._ddp)
        elif phase is Phase.BACKWARD and self._ddp.require_backward_grad_sync:
            missing = [each for at, each in enumerate(self._parameters) if at not in self._arrived]
            return internals.end_backward(self._ddp, loss, missing)
        return True

    def end_batch(self, *, has_failed: bool, is_spoilt: bool) -> bool:
        """Every rank calls it. Returns whether a part of some rank's gradient has got into this step's."""
        if not has_failed and self._counted_from is not None:
            self._has_own_collectives = self._has_own_collectives or internals.collectives_so_far() > self._counted_from
        if not self._ddp.require_backward_grad_sync or internals.is_joining(self._ddp):
            return False
        return internals.is_so_on_any_rank(self._ddp, is_spoilt, self._device)

    def _forward(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._counted_from = internals.collectives_so_far()
        return usual(*args, **kwargs)


def _note(arrived: set[int], parameter: int, *_: object) -> None:
    arrived.add(parameter)
