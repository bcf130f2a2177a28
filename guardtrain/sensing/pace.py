"""A time budget for a reading whose cost depends on the process. The sensors have no other clock."""

from time import monotonic as now
from time import thread_time as cpu_time

__all__ = ["Pace", "cpu_time", "now"]

_DEAR_SECONDS = 0.03  # such a reading backs off sooner


class Pace:
    """Spaces the calls of a reading so that it takes a small share of the run's time.

    Args:
        share: The share of the time that the reading may take while it finds nothing new.
        busy_share: The share while its value moves.
    """

    def __init__(self, share: float, busy_share: float | None = None) -> None:
        self._slowest = 1 / share
        self._fastest = 1 / (busy_share or share)
        self._spacing = self._fastest
        self._began = 0.0
        self.due_at = 0.0
        self.is_early = False

    def begin(self) -> None:
        self.is_early = now() < self.due_at
        # CPU time, so that being descheduled in mid-reading does not blind the sensor for long.
        self._began = cpu_time()

    def end(self, *, moved: bool = False) -> None:
        if self.is_early and not moved:  # there was no time to move, so it is no sign of calm
            return
        cost = max(cpu_time() - self._began, 1e-5)
        if moved:
            self._spacing = max(self._spacing / 4, self._fastest)
        else:
            self._spacing = min(self._spacing * (8 if cost > _DEAR_SECONDS else 2), self._slowest)
        self.due_at = now() + cost * self._spacing
