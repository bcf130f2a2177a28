"""The words for rungs, for compiled submodules and for the time of a step."""

from collections.abc import Iterable

from guardtrain.common.cards import USERS_SETTINGS
from guardtrain.compiling.rungs import USER
from guardtrain.policy.arrangement import NamedRung
from guardtrain.policy.observations import StepTime

_PARTS_LISTED = 4


def describe_step_time(time: StepTime) -> str:
    """Return text such as "1.25 s" or "at most 40 ms"."""
    text = f"{time.seconds:,.2f} s" if time.seconds >= 1 else f"{round(time.seconds * 1e3, 2):g} ms"
    return f"at most {text}" if time.is_upper_bound else text


def describe_rungs(rungs: Iterable[NamedRung]) -> str:
    """Return text such as "'inductor' with dynamic shapes and 'eager' for model.decoder"."""
    return " and ".join(map(_describe_rung, rungs))


def describe_label(label: str) -> str:
    """Return a rung's label as the user would pass it, or words for the one label that nobody can pass."""
    return USERS_SETTINGS if label == USER.label else repr(label)


def describe_parts(names: Iterable[str]) -> str:
    """Name the first few parts by their paths, and count the rest."""
    paths = [f"model.{name or 'forward'}" for name in names]
    text = ", ".join(paths[:_PARTS_LISTED])
    if len(paths) > _PARTS_LISTED:
        text += f" and {len(paths) - _PARTS_LISTED} more"
    return text


def _describe_rung(rung: NamedRung) -> str:
    text = describe_label(rung.label)
    if rung.placement.is_dynamic:
        text += " with dynamic shapes"
    if rung.placement.lacks_cuda_graphs:
        text += " without CUDA graphs"
    if rung.parts:
        text += f" for {describe_parts(rung.parts)}"
    return text
