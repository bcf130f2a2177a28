"""Getting each rank's curves, weighings and forecast to rank 0's log."""

import contextlib
import math
import time

from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.log.write.relayed_log import RelayedLog
from guardtrain.log.write.run_log import RunLog
from guardtrain.ranks.store import AgreementEnded
from guardtrain.ranks.voting import Ranks
from guardtrain.sensing.pacing import RecordSpacing

_RANKS_AT_FULL_DETAIL = 16  # more ranks send less often, so that neither the store nor the log gets more
_VALIDATION_SECONDS = 0.25  # between two looks of rank 0 into its inbox, while it validates


def sparseness_of(loop: TrainingLoop) -> int:
    """Return how many times fewer records this rank makes than it would alone."""
    return 1 if loop.keeps_log else math.ceil(loop.world_size / _RANKS_AT_FULL_DETAIL)


class Relay:
    """Now and then each rank leaves a parcel of its series in the inbox, and rank 0 logs the parcels that have come."""

    def __init__(self, loop: TrainingLoop, observer: Observer, ranks: Ranks, events: EventLog) -> None:
        self._rank = loop.rank
        self._observer = observer
        self._ranks = ranks
        self._events = events
        self._polls_a_turn = sparseness_of(loop)
        self._spacing = RecordSpacing(self._polls_a_turn)
        self._polls = 0
        self._next_look_at = 0.0
        self._has_told_of_validation = False

    def at_poll(self) -> None:
        """Send this rank's parcel if one is due, or on rank 0 log those of the others."""
        self._polls += 1
        series = self._events.series
        has_news = isinstance(series, RelayedLog) and series.has_records
        is_its_turn = (self._polls - self._rank) % self._polls_a_turn == 0
        is_routine = is_its_turn and (has_news or self._spacing.has_waited(self._observer.steps_run))
        if self._rank == 0 or is_routine or self._has_risen():
            self.exchange()

    def after_validation_batch(self) -> None:
        """Pass on a new height. A validation run has no polls, and the job may not outlive it."""
        if self._rank == 0 and time.monotonic() >= self._next_look_at:
            self._next_look_at = time.monotonic() + _VALIDATION_SECONDS
            self.exchange()
        elif self._rank != 0 and self._has_risen():
            self._has_told_of_validation = True
            self.exchange()

    def after_cycle(self) -> None:
        """Pass on that a validation run has ended, if rank 0 has been told that it is under way."""
        if self._has_told_of_validation:
            self._has_told_of_validation = False
            self.exchange()
        elif self._rank == 0:
            self.after_validation_batch()

    def exchange(self) -> None:
        """Send this rank's parcel now, or on rank 0 log those that have come."""
        inbox = self._ranks.inbox
        series = self._events.series
        if inbox is None:
            return
        with contextlib.suppress(AgreementEnded):
            if self._rank == 0:
                for parcel in inbox.take_parcels():
                    self._events.write(RunLog.add_to_series, self._events.step, "rank", **parcel)
            elif isinstance(series, RelayedLog):
                self._spacing.note_record(self._observer.steps_run, self._observer.levels_mib())
                inbox.leave_parcel(series.take_parcel(self._events.step))

    def _has_risen(self) -> bool:
        return self._spacing.has_risen(self._observer.levels_mib())
