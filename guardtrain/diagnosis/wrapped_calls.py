"""Naming a value that forces recompiles as the user's code names it, where dynamo has compiled a wrapper.

Dynamo names a value by the variables of the frame that it compiles. That frame is often a wrapper that passes
``*args`` on: the guard's trampoline, torch's own around a built-in module or a partial, or a decorator. Its
``args[0]`` is in no code that the user wrote. So the call within the wrapper is looked up as the wrapper is compiled.
"""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
import types
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.common.cards import ordinal

_VALUE = re.compile(r"(?P<variable>\w+)(?:\[(?P<index>\d+)\]|\['(?P<key>\w+)'\])?(?P<rest>.*)")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Callee(NamedTuple):
    """The function that a wrapper calls. It refers to none of the program's objects.

    Attributes:
        variable: The wrapper's variable that has the function, or the module.
        title: The function's name on a card, such as ``Net.forward()``.
        parameters: The names that the wrapper's ``*args`` have in the function.
        is_module: Whether the variable has a module, which the function knows as ``self``.
    """

    variable: str
    title: str
    parameters: tuple[str, ...]
    is_module: bool


class WrappedCalls:
    """The functions that the wrappers called, in the compilations that were noted."""

    def __init__(self) -> None:
        self._callees: defaultdict[int, Counter[Callee]] = defaultdict(Counter)  # by the id of the wrapper's code

    def note(self, code: types.CodeType, variables: Mapping[str, Any]) -> None:
        """Look into a frame that is about to be compiled."""
        if not code.co_flags & inspect.CO_VARARGS:
            return
        # A name is not worth failing the user's compilation, and a source or a signature may be out of reach.
        with contextlib.suppress(Exception):
            if callee := _callee_of(code, variables):
                self._callees[id(code)][callee] += 1

    def name(self, value: str, code: types.CodeType) -> str:
        """Return the user's name for a value of that code's frame, or else words for it, or else the value."""
        match = _VALUE.fullmatch(value)
        if match is None or not code.co_flags & inspect.CO_VARARGS:
            return value
        callees = self._callees[id(code)]  # torch has one wrapper for all that it wraps
        callee = max(callees, key=lambda callee: callees[callee], default=None)
        where = f" in {callee.title}" if callee else ""
        variable, rest = match["variable"], match["rest"]
        _, positional, keywords = inspect.getargs(code)
        if variable == keywords and match["key"]:
            return f"{match['key']}{rest}{where}"
        if variable == positional and match["index"]:
            return _name_argument(int(match["index"]), rest, callee)
        if callee and callee.is_module and variable == callee.variable:
            return f"self{value.removeprefix(variable)}{where}"
        if callee and value == callee.variable:
            return callee.title
        return value


def _name_argument(index: int, rest: str, callee: Callee | None) -> str:
    if callee and index < len(callee.parameters):
        return f"{callee.parameters[index]}{rest} in {callee.title}"
    words = f"the {ordinal(index + 1)} argument"
    if callee:
        words += f" of {callee.title}"
    return f"{rest} of {words}" if rest else words


def _callee_of(code: types.CodeType, variables: Mapping[str, Any]) -> Callee | None:
    """Find the call to which the code passes its ``*args``."""
    starred = f"*{inspect.getargs(code).varargs}"
    for call in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))):
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.func.id not in variables:
            continue
        arguments = [ast.unparse(argument) for argument in call.args]
        if starred in arguments:
            return _describe(call.func.id, variables[call.func.id], skipped=arguments.index(starred))
    return None


def _describe(variable: str, called: Any, *, skipped: int) -> Callee:
    """Describe what a variable calls. The wrapper gives it `skipped` arguments of its own before ``*args``."""
    is_module = isinstance(called, nn.Module)
    module = called if is_module else getattr(called, "__self__", None)
    if isinstance(module, nn.Module) and (is_module or called == internals.plain_call(module)):
        function = module.forward
        name = f"{type(module).__name__}.forward"
    else:
        function = called
        name = (called.func if isinstance(called, functools.partial) else called).__qualname__
    parameters = [each.name for each in inspect.signature(function).parameters.values() if each.kind in _POSITIONAL]
    return Callee(variable, f"{name.rpartition('<locals>.')[2]}()", tuple(parameters[skipped:]), is_module)
