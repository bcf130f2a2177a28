"""Repeating a release for as long as it works."""

import time

from guardtrain.diagnosis.releases import Release
from guardtrain.sizes import MIB
from guardtrain.watching.gauge import Gauge
from guardtrain.watching.gauges import Gauges

_FAILURES_ALLOWED = 3
_SECONDS_BEFORE_SPARING = 5.0


class Releaser:
    """Applies a release whenever its gauge has gained some slack, which widens if releasing takes much time."""

    def __init__(self, release: Release, gauge: Gauge, gauges: Gauges, rate: float) -> None:
        self.release, self.gauge, self._gauges = release, gauge, gauges
        self._slack = min(16 * MIB, gauge.threshold / 2)
        self._rate = rate
        self._failures = self._steps_since = 0
        self._released_at, self._seconds_spent = time.monotonic(), 0.0
        release.apply(first=True)
        gauges.read()
        self._floor = gauge.level

    def keep_in_check(self) -> bool:
        """Returns whether the release still works."""
        gauge = self.gauge
        before = gauge.level
        self._floor = min(self._floor, before)
        self._steps_since += 1
        if self._steps_since == 1 and before - self._floor > 4 * self._rate:
            self._floor = before  # the pages that every step needs are back; trimming them again would only be slow
        if before - self._floor < self._slack:
            return True
        began = time.monotonic()
        self.release.apply()
        ended = time.monotonic()
        self._gauges.read()
        self._failures = 0 if before - gauge.level >= (before - self._floor) / 5 else self._failures + 1
        self._seconds_spent += ended - began
        if self._seconds_spent > _SECONDS_BEFORE_SPARING and ended - began > 0.01 * (ended - self._released_at):
            self._slack = max(self._slack, min(1.1 * self._slack, gauge.max_growth, (gauge.limit - gauge.level) / 4))
        self._floor, self._released_at, self._steps_since = gauge.level, ended, 0
        return self._failures < _FAILURES_ALLOWED
