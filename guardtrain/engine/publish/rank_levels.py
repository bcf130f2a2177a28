"""Getting each rank's curve to rank 0's log."""

import contextlib
import math

from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.levels import limits_mib
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.publish.spacing import Spacing
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.log.format.stage_log import RankLevel
from guardtrain.log.write.run_log import RunLog
from guardtrain.ranks.store import RanksApart
from guardtrain.ranks.voting import Ranks

_RANKS_AT_FULL_DETAIL = 16  # more of them send less often, so that neither the store nor the log gets more


class RankLevels:
    """At some meetings each rank leaves a point in the inbox, and rank 0 takes those that have come."""

    def __init__(self, loop: TrainingLoop, observer: Observer, ranks: Ranks, events: EventLog) -> None:
        self._rank, self._observer, self._ranks, self._events = loop.rank, observer, ranks, events
        self._every = math.ceil(loop.world_size / _RANKS_AT_FULL_DETAIL)
        self._spacing, self._polls = Spacing(self._every), 0

    def meet(self, *, is_last: bool = False) -> None:
        if (inbox := self._ranks.inbox) is None:
            return
        self._polls += 1
        with contextlib.suppress(RanksApart):
            if self._rank == 0:
                if levels := inbox.take_levels():
                    self._events.write(RunLog.add_to_series, self._events.step, "ranks", levels=levels)
            elif level := self._own(is_last):
                inbox.leave_level(level)

    def _own(self, is_last: bool) -> RankLevel | None:
        observer, spacing = self._observer, self._spacing
        steps, highest = observer.steps_run, observer.highest_mib
        is_routine = self._polls % self._every == self._rank % self._every and spacing.has_waited(steps)
        if not (is_last or is_routine or spacing.has_risen(highest)):
            return None
        spacing.note(steps, highest)
        observer.forget_highest()
        host_limit, device_limit = limits_mib(observer)
        return RankLevel(self._rank, self._events.step, highest[0], host_limit, highest[1], device_limit)
