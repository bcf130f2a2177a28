"""Carrying out a `Spill`: finding the holders, and having their buffers moved."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census.holders import largest
from guardtrain.diagnosis.census.walk import collector_paused
from guardtrain.diagnosis.program import Program
from guardtrain.policy.actions import Spill
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.observations import SpillOutcome
from guardtrain.sensing import heap, spilled
from guardtrain.sensing.resources import host
from guardtrain.spill import layout
from guardtrain.spill.addresses import line_that_takes_an_address
from guardtrain.spill.disk import NoDisk, find_disk
from guardtrain.spill.mover import Mover, SpillEnds
from guardtrain.spill.search import Search

_ENOUGH_SHARE = 1 / 2  # of what is expected: with less, the search goes further
_CANDIDATES = 8  # of the largest holders
_CANDIDATE_SHARE = 1 / 8  # of what has grown: a smaller holder is not what fills the memory


def spill(program: Program, action: Spill, folder: str | None) -> SpillOutcome:
    """Move what can be moved. A disk that is missing, full or failing is told of in the outcome.

    Args:
        folder: The folder that the user has given, if any.
    """
    began = time.monotonic()
    try:
        layout.marks()
        disk = find_disk(folder)
        address_line = line_that_takes_an_address()
        mover = Mover(disk, may_pack=address_line is None, room=action.room, only_if_small=action.only_if_small)
    except (layout.UnknownLayout, NoDisk, OSError) as error:
        return SpillOutcome(failure=str(error))
    holders = _Holders(program, action, mover)
    failure = None
    spare = 0
    try:
        with internals.without_torch_function(), collector_paused(), contextlib.suppress(SpillEnds):
            holders.move()
        spare = disk.spare()
    except NoDisk as error:
        failure = str(error)
    except OSError as error:
        failure = f"writing to {disk.folder} failed ({error.strerror})"
    if mover.moved:
        heap.give_back()
    return SpillOutcome(
        moved=tuple((holders.paths[name], size) for name, size in mover.moved.most_common()),
        stayed=holders.search.gathering.stayed,
        searched=tuple(holders.paths.values()),
        seconds=time.monotonic() - began,
        folder=disk.folder,
        disk_spare=spare,
        failure=failure,
        address_line=address_line,
    )


def spill_new(values: list[Any], folder: str | None) -> None:
    """Move tensors and arrays that have just been made, and that only this list has. What cannot move stays."""
    with contextlib.suppress(layout.UnknownLayout, NoDisk, OSError), collector_paused():
        layout.marks()
        search = Search(Mover(find_disk(folder), may_pack=True), roots=[], barred=[], exempt=set())
        search.spill(spilled.RESTORED, values, is_thorough=True)
        search.finish()
    heap.give_back()


class _Holders:
    """The holders of one spill.

    Attributes:
        paths: The path of each holder that has been searched, by its name.
    """

    def __init__(self, program: Program, action: Spill, mover: Mover) -> None:
        self._program = program
        self._action = action
        self._mover = mover
        self.paths: dict[str, HolderPath] = {}
        self.search = Search(mover, *program.root_objects(), program.training_state(is_routine=False).storages)

    def move(self) -> None:
        """Move what the named holders have, and look further for as long as that is too little."""
        named = self._program.find(self._action.paths)
        self._move(named, is_thorough=False)
        if named and not self._is_enough():
            self.search.gathering.stayed = 0  # they are all met again
            self._move(named, is_thorough=True)
        if self._action.may_search and not self._is_enough():
            for path in self._candidates():
                self._move(self._program.find([path]), is_thorough=True)
                if self._is_enough():
                    return

    def _move(self, holders: list[tuple[HolderPath, Any]], *, is_thorough: bool) -> None:
        for path, holder in holders:
            self.paths[path.short] = path
            self.search.spill(path.short, holder, is_thorough=is_thorough)
        self.search.finish()

    def _is_enough(self) -> bool:
        return self._mover.moved.total() >= _ENOUGH_SHARE * self._action.expected

    def _candidates(self) -> Iterator[HolderPath]:
        """Yield the largest holders but for the data, those first whose size is most like what has grown."""
        grown = self._action.grown
        sizes = largest(self._program.census(), host.SPEC, _CANDIDATES)
        for path, size in sorted(sizes, key=lambda holder: abs(holder[1] - grown)):
            if path.root_kind != "data" and path not in self._action.paths and size >= _CANDIDATE_SHARE * grown:
                yield path
