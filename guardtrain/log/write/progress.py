"""Where a fit is: its phase, and the epochs and validation runs that the log has not been given yet."""

import time
from typing import Any

from guardtrain.common.liveness import PULSE_SECONDS

_PROMPT_CHANGES = 64  # after so many, only a phase that has lasted is worth a write of its own
_LASTING_SECONDS = 1.0
_LEAP_SHARE, _LEAST_LEAP_MIB = 0.02, 16


def next_leap(mib: float) -> float:
    """The new height that is written at once, since a kill may follow."""
    return mib + max(_LEAST_LEAP_MIB, _LEAP_SHARE * mib)


class Progress:
    """Many changes go into one record, so that a job of tiny epochs does not flood its log."""

    def __init__(self) -> None:
        self.validation_batches = 0
        self._phase: str | None = None
        self._epochs: list[int] = []
        self._validations: list[tuple[int, int]] = []
        self._has_changed = False
        self._changes, self._changed_at = 0, 0.0
        self._written_at, self._leap_at = time.monotonic(), 0.0

    def enter(self, phase: str, *, validates_after: int | None = None) -> bool:
        """Returns whether to write it now, so that a kill that follows is put in the right phase."""
        if validates_after is not None:
            self._validations.append((validates_after, self.validation_batches))
        self._phase, self._has_changed, self._changes = phase, True, self._changes + 1
        before, self._changed_at = self._changed_at, time.monotonic()
        return self._changes <= _PROMPT_CHANGES or self._changed_at - before > _LASTING_SECONDS

    def end_epoch(self, step: int) -> None:
        self._epochs.append(step)
        self._has_changed = True

    def take(self, *, writes_anyway: bool, used: float | None) -> dict[str, Any] | None:
        """The fields of a record, if there is news, or if the log has to show that the job is alive.

        Args:
            used: The host's memory, if no step has told of it for a while.
        """
        now = time.monotonic()
        if used is not None and used > self._leap_at:
            self._leap_at, self._has_changed = next_leap(used), True
        is_due = self._has_changed or (not writes_anyway and now - self._written_at >= PULSE_SECONDS)
        if is_due or writes_anyway:
            self._written_at = now
        if not is_due:
            return None
        fields: dict[str, Any] = {"phase": self._phase, "epochs": self._epochs, "validations": self._validations}
        self._epochs, self._validations, self._has_changed = [], [], False
        return fields if used is None else fields | {"used": round(used, 1)}
