"""Taking all of one rank's loaders and generators to a stored position. `loader` has how one loader gets there."""

import traceback
from collections.abc import Callable
from dataclasses import replace

from guardtrain.common.faults import Faults, Feature
from guardtrain.resume import refusals
from guardtrain.resume.identity import ChangedValue, in_words
from guardtrain.resume.position.follower import DataFollower
from guardtrain.resume.position.generators import States, decode
from guardtrain.resume.position.loader import ReplayOutcome, TrackedLoader
from guardtrain.resume.position.stored import Position, StoredPass
from guardtrain.resume.refusals import DataProblem, JobRefused

MayReadOn = Callable[[int, int], bool]  # is given the batches that have been read, and those to go
_BATCHES = "the number of batches"
_SIZE_NAMES = ("the dataset's length", _BATCHES, "the stream's num_workers")  # as in `TrackedLoader.size`


class DataReplay:
    """Moves one rank's data to a position, and says what keeps it from there. The caller decides what follows.

    Attributes:
        stored: This rank's part of the position. If it has none, another's tells a DistributedSampler's order too.
        is_own: Whether `stored` is this rank's.
    """

    def __init__(self, data: DataFollower, position: Position, rank: int, world_size: int, faults: Faults) -> None:
        self._data = data
        self._position = position
        self._world_size = world_size
        self._faults = faults
        self._salt = 1 + position.place.steps
        own = position.ranks[rank] if len(position.ranks) == world_size else None
        self.stored = own or next(filter(None, position.ranks))
        self.is_own = own is not None

    def prepare_loading(self) -> None:
        """Have loaders that are yet to be made be made under the generators' states of the first time."""
        if self.is_own and not self._data.loaders:
            self._data.at_loading = self._faults.isolate(Feature.POSITION, decode, self.stored.at_loading) or {}

    def leave_loaders_to_themselves(self) -> None:
        """Stop following the loaders that were left to their own state at the save."""
        for tracker, size in zip(list(self._data.loaders), self.stored.sizes, strict=False):
            if tracker is not None and size is None:
                self._data.leave_to_itself(tracker)

    def world_size_problem(self, outcome: str) -> DataProblem | None:
        """Return the problem, with that outcome, if the world size has changed since the save."""
        before = len(self._position.ranks)
        if before == self._world_size:
            return None
        return refusals.world_size_changed(before, self._world_size, outcome)

    def changed_sizes(self) -> str | None:
        """Name the sizes of the datasets and loaders that have changed since the save, if any have."""
        sizes = self._data.sizes
        stored = self.stored.sizes
        if not sizes or not stored or not self.is_own:
            return None
        if len(sizes) != len(stored):
            return str(ChangedValue("the number of loaders", str(len(stored)), str(len(sizes))))
        changes = []
        for index, (before, now) in enumerate(zip(stored, sizes, strict=True)):
            if before is not None and now is not None:
                changes += _changed_sizes(before, now, f" of loader {index}" if len(sizes) > 1 else "")
        return in_words(changes) or None

    @property
    def has_all_passes(self) -> bool:
        """Tell whether the position has a pass for each followed loader."""
        passes = [stored for _, stored in self._passes()]
        return bool(passes) and all(stored is not None for stored in passes)

    def pass_over(self) -> None:
        """Take the loaders past an epoch that had no batch left."""
        if len(self._data.loaders) != len(self.stored.passes):
            return
        for tracker, stored in self._passes():
            if stored is not None:
                self._faults.isolate(Feature.POSITION, tracker.go_past, self._for_this_rank(stored), self._salt)

    def replay(self, may_read_on: MayReadOn, before_last_fetch: States | None) -> list[ReplayOutcome]:
        """Replay each followed loader's pass, and return how each has gone."""
        return [
            self._replay_pass(tracker, stored, may_read_on, before_last_fetch)
            for tracker, stored in self._passes()
            if stored is not None
        ]

    def prepare_fetch(self) -> list[bool]:
        """Set the generators for the fetch that follows a replay. Return which loaders have run out in this epoch."""
        stored = self.stored
        self._data.left_out = self._position.place.batches - stored.taken
        self._data.generators.write(decode(stored.at_prefetch or stored.states))
        return [stored_pass is not None and stored_pass.is_repeat for stored_pass in stored.passes]

    def restore_generators(self) -> None:
        """Give the generators their saved states, if those are this rank's."""
        if self.is_own:
            self._data.generators.write(decode(self.stored.states))

    def has_other_split(self) -> bool:
        """Tell whether other samples have been picked for training than before the save."""
        return self.is_own and self.stored.selection != self._data.selection()

    def generators_problem(self) -> DataProblem | None:
        """Return what keeps the generators of any rank from the states that they had at the place."""
        if problem := self.world_size_problem(refusals.NO_GENERATORS):
            return problem
        for rank, stored in enumerate(self._position.ranks):
            if stored is None:
                return refusals.rank_took_no_part(rank)
        return None if self.stored.is_exact else refusals.SAVED_IN_STEP

    def _passes(self) -> list[tuple[TrackedLoader, StoredPass | None]]:
        pairs = zip(self._data.loaders, self.stored.passes, strict=False)
        return [(tracker, stored) for tracker, stored in pairs if tracker is not None]

    def _replay_pass(
        self, tracker: TrackedLoader, stored: StoredPass, may_read_on: MayReadOn, before_last_fetch: States | None
    ) -> ReplayOutcome:
        """Replay one pass. An error from the user's data goes through, as it would have when the batch first came."""
        try:
            own = self._for_this_rank(stored)
            return tracker.go_to(own, self.stored.taken, self._salt, may_read_on, before_last_fetch)
        except Exception as error:
            if isinstance(error, JobRefused) or not _is_raised_by_the_guard(error):
                raise
            self._faults.fail(Feature.POSITION, error)
            return "ends"

    def _for_this_rank(self, stored: StoredPass) -> StoredPass:
        return stored if self.is_own else replace(stored, workers=None)


def _changed_sizes(before: list[int | None], now: list[int | None], which: str) -> list[ChangedValue]:
    """List the differences in one loader's `TrackedLoader.size`. `which` names the loader, if there are several."""
    if len(before) != len(now):
        return [ChangedValue(f"the type{which or ' of the loader'}")]
    names = _SIZE_NAMES if len(now) > 1 else (_BATCHES,)
    sizes = zip(names, before, now, strict=True)
    return [ChangedValue(name + which, _size_text(old), _size_text(new)) for name, old, new in sizes if old != new]


def _size_text(size: int | None) -> str:
    return "unknown" if size is None else str(size)


def _is_raised_by_the_guard(error: Exception) -> bool:
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return str(modules[-1]).startswith("guardtrain.")
