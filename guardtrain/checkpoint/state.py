"""The guard's state in a checkpoint. docs/reference/formats.md describes the format."""

from dataclasses import dataclass, field
from typing import Any

from guardtrain.common.job_names import new_name
from guardtrain.policy.arrangement import Arrangement

STATE_FORMAT = 1


@dataclass(frozen=True)
class GuardState:
    """What a job carries across its restarts.

    Attributes:
        job: Its name.
        saved: The checkpoints that the guard wrote for it.
        compile_state: The rungs that it settled on, with what that depends on.
    """

    job: str = field(default_factory=new_name)
    saved: tuple[str, ...] = ()
    compile_state: dict[str, Any] | None = None

    def as_plain_data(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "job": self.job, "saved": list(self.saved), "verdict": self.compile_state}


def read_state(stored: object) -> GuardState:
    """Check what a checkpoint had.

    Raises:
        ValueError: Saying what it is or has that cannot be used.
    """
    if not isinstance(stored, dict):
        raise ValueError(f"is a {type(stored).__name__} and no dict")
    if stored.get("format") != STATE_FORMAT:
        raise ValueError(f"has the unknown format {stored.get('format')!r:.40}")
    job, saved, compile_state = stored.get("job") or GuardState().job, stored.get("saved", []), stored.get("verdict")
    is_valid = {
        "job": isinstance(job, str) and job.isalnum(),
        "saved": isinstance(saved, (list, tuple)) and all(isinstance(each, str) for each in saved),
        "verdict": compile_state is None or (isinstance(compile_state, dict) and _has_a_rung(compile_state)),
    }
    for key in (key for key in is_valid if not is_valid[key]):
        raise ValueError(f"has the malformed {key}={stored[key]!r:.80}")
    return GuardState(job, tuple(saved), compile_state)


def _has_a_rung(compile_state: dict[str, Any]) -> bool:
    rung, ladder = compile_state.get("rung"), compile_state.get("ladder")
    try:
        lowest = (
            Arrangement.from_plain_data(compile_state["arrangement"]).lowest.index
            if "arrangement" in compile_state
            else rung
        )
    except (KeyError, TypeError, AttributeError):
        return False
    return isinstance(rung, int) and isinstance(ladder, (list, tuple)) and 0 <= rung < len(ladder) and lowest == rung
