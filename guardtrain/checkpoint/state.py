"""The guard's state in a checkpoint. docs/reference/formats.md describes the format."""

from dataclasses import dataclass, field
from typing import Any

from guardtrain.common.job_names import new_name
from guardtrain.policy.arrangement import Arrangement

STATE_FORMAT = 1
COMPILE_STATE_KEY = "verdict"  # under which `compile_state` is stored. No other callback's state has this key


@dataclass(frozen=True)
class GuardState:
    """What a job carries across its restarts.

    Attributes:
        job: The job's name.
        saved: The checkpoints that the guard wrote for the job.
        compile_state: The rungs that the job has settled on, with the versions that they depend on.
        attempt: The name, in the log, of the stage that this is the state of.
    """

    job: str = field(default_factory=new_name)
    saved: tuple[str, ...] = ()
    compile_state: dict[str, Any] | None = None
    attempt: str | None = None

    def as_plain_data(self) -> dict[str, Any]:
        """Return the state as a checkpoint keeps it."""
        return {
            "format": STATE_FORMAT,
            "job": self.job,
            "attempt": self.attempt,
            "saved": list(self.saved),
            COMPILE_STATE_KEY: self.compile_state,
        }


def read_state(stored: object) -> GuardState:
    """Check the guard's state as a checkpoint had it, and return it.

    Raises:
        ValueError: If it cannot be used. The message follows the words "the checkpoint's guard state".
    """
    if not isinstance(stored, dict):
        raise ValueError(f"is a {type(stored).__name__} and not a dict")
    if stored.get("format") != STATE_FORMAT:
        raise ValueError(f"has the unknown format {stored.get('format')!r:.40}")
    job = stored.get("job") or new_name()
    if not (isinstance(job, str) and job.isalnum()):
        raise _malformed("job", job)
    saved = stored.get("saved", [])
    if not (isinstance(saved, (list, tuple)) and all(isinstance(path, str) for path in saved)):
        raise _malformed("saved", saved)
    compile_state = stored.get(COMPILE_STATE_KEY)
    if compile_state is not None and not _is_compile_state(compile_state):
        raise _malformed(COMPILE_STATE_KEY, compile_state)
    attempt = stored.get("attempt")
    if not isinstance(attempt, str | None):
        raise _malformed("attempt", attempt)
    return GuardState(job, tuple(saved), compile_state, attempt)


def _malformed(key: str, value: object) -> ValueError:
    return ValueError(f"has the malformed {key}={value!r:.80}")


def _is_compile_state(stored: object) -> bool:
    """Tell whether a stored value names a rung of its own ladder, which is the lowest of any arrangement in it."""
    match stored:
        case {"rung": int(rung), "ladder": [*ladder], **others} if 0 <= rung < len(ladder):
            return "arrangement" not in others or _lowest_rung(others["arrangement"]) == rung
    return False


def _lowest_rung(arrangement: object) -> int | None:
    try:
        return Arrangement.from_plain_data(arrangement).lowest.index
    except (KeyError, TypeError, AttributeError):
        return None
