"""Where a fit is: its phase, and the epochs and validation runs that the log has not been given yet."""

import time
from typing import Any

from guardtrain.common.liveness import HEARTBEAT_SECONDS

_PROMPT_CHANGES = 64  # after so many changes of phase, only a phase that has lasted is worth a write of its own
_LASTING_SECONDS = 1.0
_LEAP_SHARE = 0.02
_LEAST_LEAP_MIB = 16


def next_leap(mib: float) -> float:
    """Return the level above this one that is written at once, since a kill may follow."""
    return mib + max(_LEAST_LEAP_MIB, _LEAP_SHARE * mib)


class ProgressRecords:
    """Gathers the changes of phase into the log's `progress` records, so that tiny epochs do not flood the log.

    Such a record is also the log's heartbeat, when nothing else has been written for a while.
    """

    def __init__(self) -> None:
        self.validation_batches = 0
        self._phase: str | None = None
        self._epochs: list[int] = []
        self._validations: list[tuple[int, int]] = []
        self._resting: tuple[int, dict[str, float]] | None = None
        self._has_changed = False
        self._changes = 0
        self._changed_at = 0.0
        self._written_at = time.monotonic()
        self._leap_at = 0.0

    def enter(self, phase: str, *, validates_after: int | None = None) -> bool:
        """Note a new phase. Return whether to write it now, so that a kill that follows is put in the right phase."""
        if validates_after is not None:
            self._validations.append((validates_after, self.validation_batches))
        now = time.monotonic()
        has_lasted = now - self._changed_at > _LASTING_SECONDS
        self._phase = phase
        self._has_changed = True
        self._changes += 1
        self._changed_at = now
        return self._changes <= _PROMPT_CHANGES or has_lasted

    def end_epoch(self, step: int) -> None:
        """Note the last step of an epoch."""
        self._epochs.append(step)
        self._has_changed = True

    def note_resting(self, step: int, levels: dict[str, float]) -> None:
        """Note the memory that an epoch's end or a validation run has left. Only the latest is written."""
        self._resting = (step, levels)
        self._has_changed = True

    def take(self, *, writes_anyway: bool, used: float | None) -> dict[str, Any] | None:
        """Return the fields of a record, if there is news, or if the log needs a heartbeat.

        Args:
            writes_anyway: Whether something else is about to be written, which is heartbeat enough.
            used: The host's memory, if no step has told of it for a while.
        """
        now = time.monotonic()
        if used is not None and used > self._leap_at:
            self._leap_at = next_leap(used)
            self._has_changed = True
        needs_heartbeat = not writes_anyway and now - self._written_at >= HEARTBEAT_SECONDS
        is_due = self._has_changed or needs_heartbeat
        if is_due or writes_anyway:
            self._written_at = now
        if not is_due:
            return None
        fields: dict[str, Any] = {"phase": self._phase, "epochs": self._epochs, "validations": self._validations}
        if used is not None:
            fields["used"] = round(used, 1)
        if self._resting is not None:
            fields["resting"] = self._resting
        self._resting = None
        self._epochs = []
        self._validations = []
        self._has_changed = False
        return fields
