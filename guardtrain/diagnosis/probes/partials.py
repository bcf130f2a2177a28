"""Naming the argument of a ``functools.partial`` on a holder's path, which shows it only as an index or a key."""

import functools
import types
from dataclasses import replace
from typing import Any

from guardtrain.common.cards import ordinal
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.policy.findings import Finding


def with_bound_argument(finding: Finding, holder: Holder, live: dict[int, Any]) -> Finding:
    """Add the detail `bound_argument`, if the holder is or lies in an argument that a partial has bound."""
    way = [*holder.trail, holder.node]
    for index in reversed(range(len(way))):
        partial = live.get(way[index].identity)
        argument = next((node for node in way[index + 1 :] if node.label), None)
        if type(partial) is not functools.partial or argument is None:
            continue
        if words := _describe(partial, argument.identity):
            return replace(finding, details={**finding.details, "bound_argument": f"{argument.label} is {words}"})
    return finding


def _describe(partial: "functools.partial[Any]", identity: int) -> str | None:
    """Say which argument an object is. It reads only plain functions, so that it runs none of the user's code."""
    is_method = type(partial.func) is types.MethodType
    function = partial.func.__func__ if is_method else partial.func  # type: ignore[attr-defined]
    parameters: tuple[str, ...] = ()
    title = "a function"
    if type(function) is types.FunctionType:
        code = function.__code__
        parameters = code.co_varnames[int(is_method) : code.co_argcount]
        title = f"{code.co_name}()"
    arguments = {id(value): f"the argument {name}" for name, value in partial.keywords.items()}
    for place, value in enumerate(partial.args):
        is_named = place < len(parameters)
        arguments[id(value)] = f"the argument {parameters[place]}" if is_named else f"the {ordinal(place + 1)} argument"
    if identity not in arguments:
        return None
    return f"{arguments[identity]} of {title}, which functools.partial has bound"
