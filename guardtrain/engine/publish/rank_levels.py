"""Getting each rank's curve to rank 0's log."""

import contextlib
import math

from guardtrain.common.sizes import MIB
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.log.format.stage_log import RankLevel
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.settings import HOST
from guardtrain.ranks.store import AgreementEnded
from guardtrain.ranks.voting import Ranks
from guardtrain.sensing.pacing import RecordSpacing

_RANKS_AT_FULL_DETAIL = 16  # more ranks send less often, so that neither the store nor the log gets more


class RankLevels:
    """At some polls each rank leaves a point in the inbox, and rank 0 logs the points that have come."""

    def __init__(self, loop: TrainingLoop, observer: Observer, ranks: Ranks, events: EventLog) -> None:
        self._rank = loop.rank
        self._observer = observer
        self._ranks = ranks
        self._events = events
        self._polls_a_turn = math.ceil(loop.world_size / _RANKS_AT_FULL_DETAIL)
        self._spacing = RecordSpacing(self._polls_a_turn)
        self._polls = 0

    def exchange(self, *, is_last: bool = False) -> None:
        """Leave this rank's point if one is due, or on rank 0 log the others' points. Call it at each poll."""
        inbox = self._ranks.inbox
        if inbox is None:
            return
        self._polls += 1
        with contextlib.suppress(AgreementEnded):
            if self._rank == 0:
                if levels := inbox.take_levels():
                    self._events.write(RunLog.add_to_series, self._events.step, "ranks", levels=levels)
            elif is_last or self._is_due():
                inbox.leave_level(self._take_point())

    def _is_due(self) -> bool:
        is_its_turn = (self._polls - self._rank) % self._polls_a_turn == 0
        is_routine = is_its_turn and self._spacing.has_waited(self._observer.steps_run)
        return is_routine or self._spacing.has_risen(self._observer.highest_mib)

    def _take_point(self) -> RankLevel:
        observer = self._observer
        host, device = observer.highest_mib
        self._spacing.note_record(observer.steps_run, observer.highest_mib)
        observer.forget_highest()
        host_limit = _limit_mib(observer.readers[HOST].limit)
        device_limit = 0
        if observer.device and observer.device_memory:
            device_limit = _limit_mib(observer.device_memory.limit - observer.device.other)
        return RankLevel(self._rank, self._events.step, host, host_limit, device, device_limit)


def _limit_mib(limit: float) -> int:
    """Return a limit in MiB, with 0 for none."""
    return round(limit / MIB) if math.isfinite(limit) else 0
