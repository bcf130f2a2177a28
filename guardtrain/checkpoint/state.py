"""The guard's state in a checkpoint. docs/reference/formats.md describes the format."""

from dataclasses import dataclass, field
from typing import Any

from guardtrain.common.job_names import new_name
from guardtrain.policy.arrangement import Arrangement

STATE_FORMAT = 1


@dataclass(frozen=True)
class SavedState:
    """What a job carries across its restarts.

    Attributes:
        job: Its name.
        saved: The checkpoints that the guard wrote for it.
        verdict: The rungs that it settled on, with what that depends on.
    """

    job: str = field(default_factory=new_name)
    saved: tuple[str, ...] = ()
    verdict: dict[str, Any] | None = None

    def as_plain_data(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "job": self.job, "saved": list(self.saved), "verdict": self.verdict}


def read_state(stored: object) -> SavedState:
    """Check what a checkpoint had.

    Raises:
        ValueError: Saying what it is or has that cannot be used.
    """
    if not isinstance(stored, dict):
        raise ValueError(f"is a {type(stored).__name__} and no dict")
    if stored.get("format") != STATE_FORMAT:
        raise ValueError(f"has the unknown format {stored.get('format')!r:.40}")
    job, saved, verdict = stored.get("job") or SavedState().job, stored.get("saved", []), stored.get("verdict")
    is_valid = {
        "job": isinstance(job, str) and job.isalnum(),
        "saved": isinstance(saved, (list, tuple)) and all(isinstance(each, str) for each in saved),
        "verdict": verdict is None or (isinstance(verdict, dict) and _has_a_rung(verdict)),
    }
    for key in (key for key in is_valid if not is_valid[key]):
        raise ValueError(f"has the malformed {key}={stored[key]!r:.80}")
    return SavedState(job, tuple(saved), verdict)


def _has_a_rung(verdict: dict[str, Any]) -> bool:
    rung, ladder = verdict.get("rung"), verdict.get("ladder")
    try:
        lowest = Arrangement.from_plain_data(verdict["arrangement"]).lowest.index if "arrangement" in verdict else rung
    except (KeyError, TypeError, AttributeError):
        return False
    return isinstance(rung, int) and isinstance(ladder, (list, tuple)) and 0 <= rung < len(ladder) and lowest == rung
