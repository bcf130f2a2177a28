"""Having all ranks resume from one checkpoint.

Rank 0 chooses, and an all-reduce through the job's store gives its answer to the others. A second one compares the
steps that the ranks are about to load, since a path may name another file on each node. The store is used in place of
a collective, so that a rank without a guard holds up nobody for long.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from guardtrain.checkpoint import find
from guardtrain.ranks.polls import Polls, first_of, wait_for
from guardtrain.ranks.store import AgreementEnded, JobStore


class _RankStart(NamedTuple):
    """The checkpoint that one rank is about to load, and its step if that can be read."""

    rank: int
    path: str | None
    step: int | None

    def __str__(self) -> str:
        if self.path is None:
            return f"rank {self.rank} from no checkpoint"
        if self.step is None:
            return f"rank {self.rank} from {self.path}"
        return f"rank {self.rank} from step {self.step:,} ({self.path})"


class RankAgreement:
    """One rank's side of the two all-reduces with which a fit starts.

    Args:
        tell: Shows a notice.

    Attributes:
        has_met_all_ranks: Whether every rank is known to have a guard that takes part.
    """

    def __init__(self, rank: int, world_size: int, tell: Callable[[str], None]) -> None:
        self._rank = rank
        self._world_size = world_size
        self._tell = tell
        self._store = JobStore()
        self._polls: Polls | None = None
        self.has_met_all_ranks = world_size == 1

    def join(self) -> None:
        """Begin this rank's heartbeat. Call it early, since one rank may take much longer to build a large model."""
        if self._world_size == 1:
            return
        with contextlib.suppress(AgreementEnded):
            self._polls = Polls(self._store, self._rank, self._world_size)
            self._store.heartbeat = self._polls.heartbeat

    def answer_of_rank_zero(self, answer: Callable[[], Any], given: object) -> Any:
        """Return what `answer` gives on rank 0. If the ranks cannot reach each other, each calls it for itself."""
        own = answer() if self._rank == 0 else None
        if self._polls is not None:
            try:
                return wait_for(self._polls.all_reduce("fit", own, first_of))
            except AgreementEnded as apart:
                self._polls = None
                self._note_apart(apart, given)
        return own or answer()

    def compare(self, path: object, *, reads_step: bool) -> str | None:
        """Describe the first two ranks that would start from different steps, or return None if all agree."""
        if self._polls is None:
            return None
        step = None
        if path and reads_step:
            with contextlib.suppress(Exception):  # whoever loads it is about to say what is wrong with it
                step = find.step_of(str(path))
        own = [self._rank, str(path) if path else None, step]
        try:
            difference: str | None = wait_for(self._polls.all_reduce("resume", own, _first_difference))
        except AgreementEnded as apart:
            self._note_apart(apart, path)
            return None
        self.has_met_all_ranks = True
        self._store.heartbeat = None
        with contextlib.suppress(AgreementEnded):
            wait_for(self._polls.leave())
        return difference

    def close(self) -> None:
        """Let go of the store."""
        self._store.close()

    def _note_apart(self, apart: AgreementEnded, path: object) -> None:
        if path:
            self._tell(f"the guard cannot check that all ranks resume from this step, since {apart}.")


def _first_difference(posted: list[Any]) -> str | None:
    starts = [_RankStart(*start) for start in posted]
    for start in starts:
        if (start.path is None) != (starts[0].path is None):
            return f"{starts[0]}, and {start}"
    known = [start for start in starts if start.step is not None]
    for start in known:
        if start.step != known[0].step:
            return f"{known[0]}, and {start}"
    return None
