"""Carrying out a `Spill`: finding the holders, and having their buffers moved."""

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
from guardtrain.sensing import heap
from guardtrain.sensing.resources import host
from guardtrain.spill import layout
from guardtrain.spill.addresses import line_that_takes_an_address
from guardtrain.spill.disk import Disk, NoDisk, find_disk
from guardtrain.spill.mover import Mover
from guardtrain.spill.search import Search

_ENOUGH_SHARE = 1 / 2  # of what has grown: with less, the search goes further
_CANDIDATES = 8  # of the largest holders
_CANDIDATE_SHARE = 1 / 8  # of what has grown: a smaller holder is not what fills the memory


class Spiller:
    """Spills the holders of one run.

    Args:
        folder: The folder that the user has given, if any.
    """

    def __init__(self, program: Program, folder: str | None) -> None:
        self._program = program
        self._folder = folder
        self._disk: Disk | None = None

    def spill(self, action: Spill) -> SpillOutcome:
        """Move what can be moved. A disk that is missing, full or failing is told of in the outcome."""
        began = time.monotonic()
        try:
            layout.marks()
            self._disk = self._disk or find_disk(self._folder)
            address_line = line_that_takes_an_address()
            mover = Mover(self._disk, may_pack=address_line is None)
        except (layout.UnknownLayout, NoDisk, OSError) as error:
            return SpillOutcome(failure=str(error))
        paths: dict[str, HolderPath] = {}
        failure = None
        stayed = 0
        spare = 0
        try:
            with internals.without_torch_function(), collector_paused():
                stayed = self._move(action, mover, paths)
            spare = self._disk.spare()
        except NoDisk as error:
            failure = str(error)
        except OSError as error:
            failure = f"writing to {self._disk.folder} failed ({error.strerror})"
        if mover.moved:
            heap.give_back()
        return SpillOutcome(
            moved=tuple((paths[name], size) for name, size in mover.moved.most_common()),
            stayed=stayed,
            seconds=time.monotonic() - began,
            folder=self._disk.folder,
            disk_spare=spare,
            failure=failure,
            address_line=address_line,
        )

    def _move(self, action: Spill, mover: Mover, paths: dict[str, HolderPath]) -> int:
        """Move the named holders, and look further while that is too little. Return the bytes that have stayed."""
        exempt = self._program.training_state(is_routine=False).storages
        named = self._program.find(action.paths)
        search = Search(mover, *self._program.root_objects(), exempt)

        def move(holders: list[tuple[HolderPath, Any]], *, is_thorough: bool) -> None:
            for path, holder in holders:
                paths[path.short] = path
                search.spill(path.short, holder, is_thorough=is_thorough)
            search.finish()

        def is_enough() -> bool:
            return mover.moved.total() >= _ENOUGH_SHARE * action.grown

        move(named, is_thorough=False)
        if named and not is_enough():
            search.stayed = 0  # they are all met again
            move(named, is_thorough=True)
        if action.may_search and not is_enough():
            for path in self._candidates(action):
                move(self._program.find([path]), is_thorough=True)
                if is_enough():
                    break
        return search.stayed

    def _candidates(self, action: Spill) -> Iterator[HolderPath]:
        """Yield the largest holders but for the data, those first whose size is most like what has grown."""
        sizes = largest(self._program.census(), host.SPEC, _CANDIDATES)
        for path, size in sorted(sizes, key=lambda holder: abs(holder[1] - action.grown)):
            if path.root_kind != "data" and path not in action.paths and size >= _CANDIDATE_SHARE * action.grown:
                yield path
