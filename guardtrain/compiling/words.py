"""The words for rungs, for compiled submodules and for the time of a step."""

from collections.abc import Iterable

from guardtrain.policy.arrangement import NamedRung
from guardtrain.policy.observations import StepTime

_PARTS_LISTED = 4


def describe_step_time(time: StepTime) -> str:
    text = f"{time.seconds:,.2f} s" if time.seconds >= 1 else f"{round(time.seconds * 1e3, 2):g} ms"
    return "at most " * time.is_upper_bound + text


def describe_rungs(rungs: Iterable[NamedRung]) -> str:
    return " and ".join(map(_describe_rung, rungs))


def describe_parts(names: Iterable[str]) -> str:
    paths = [f"model.{name}" if name else "model.forward" for name in names]
    more = f" and {len(paths) - _PARTS_LISTED} more" * (len(paths) > _PARTS_LISTED)
    return ", ".join(paths[:_PARTS_LISTED]) + more


def _describe_rung(rung: NamedRung) -> str:
    text = repr(rung.label) + " with dynamic shapes" * rung.placement.is_dynamic
    text += " without CUDA graphs" * rung.placement.lacks_cuda_graphs
    return f"{text} for {describe_parts(rung.parts)}" if rung.parts else text
