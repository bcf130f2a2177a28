"""The value of an expression in the user's source, worked out from the objects without running any of their code."""

import ast
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from guardtrain.common.user_code import frame_variables
from guardtrain.diagnosis.census import classes, objects
from guardtrain.diagnosis.census.classes import Layout
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.objects import Entries
from guardtrain.diagnosis.census.source import Use
from guardtrain.diagnosis.census.user_source import stack_of

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.truediv,
    ast.Pow: operator.pow,
}
_MOST_STEPS = 12  # of one variable that is given by another


def as_number(value: object) -> float | None:
    return float(value) if type(value) in (int, float) or issubclass(type(value), np.integer) else None  # type: ignore[arg-type]


def length_of(value: object) -> int | None:
    layout = Layout.of(type(value))
    return entries.length if layout.container and (entries := Entries.of(value, layout)) else None


def member_of(value: Any, name: object) -> Any:
    """An attribute or a key. A property is taken to give the attribute of its name with an underscore."""
    if issubclass(type(value), types.ModuleType):
        return classes.module_globals(value).get(str(name))
    tables: list[Any] = [objects.members(value), *map(classes.class_attributes, classes.ancestors(type(value)))]
    found = [table[each] for each in (name, f"_{name}") for table in tables if each in table]
    found += [dict.get(value, name)] if issubclass(type(value), dict) else []
    return next((each for each in found if type(each) is not property), None)


def variables_beside(holder: Holder, live: dict[int, Any]) -> dict[str, Any]:
    """The variables of the generator, closure or running function that the holder is a variable of."""
    if holder.scope is None or not holder.scope.line:
        return {}
    if holder.trail:
        return objects.members(live.get(holder.owner.identity))
    frames = (frame for top in sys._current_frames().values() for frame in stack_of(top))
    own = (each for each in frames if (each.f_code.co_filename, each.f_code.co_firstlineno) == holder.scope)
    return {name: value for frame in own for name, value in frame_variables(frame)}


class Values:
    """Evaluates the expressions of one function.

    Args:
        length: The holder's length now.
        counters: The attributes and variables that the code adds to, which are taken to rise with that length.
    """

    def __init__(self, holder: Holder, live: dict[int, Any], use: Use, length: int, counters: set[str]) -> None:
        self._use, self._length, self._counters = use, length, counters
        self._owner, self._is_method = live.get(holder.owner.identity), use.function.is_method_of(holder.owner)
        self._variables = variables_beside(holder, live)

    def number(self, node: ast.AST | None, growth: float = 1.0) -> float | None:
        """Its value once the holder is `growth` times as long, or None if that cannot be told."""
        try:
            return as_number(self._value(node, growth, _MOST_STEPS))
        except (ArithmeticError, TypeError):
            return None

    def _value(self, node: ast.AST | None, growth: float, steps: int) -> Any:
        def value(inner: ast.AST | None) -> Any:
            return self._value(inner, growth, steps - 1) if steps else None

        match node:
            case ast.Constant(constant):
                return constant
            case ast.UnaryOp(ast.USub(), operand):
                return -as_number(value(operand))  # type: ignore[operator]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](as_number(value(left)), as_number(value(right)))
            case ast.Call(ast.Name("int" | "float" | "round"), [argument]):
                return value(argument)
            case ast.Call(ast.Name("len"), [argument]) | ast.Call(ast.Attribute(argument, "qsize"), []):
                # A list that is as long is filled beside it.
                is_holder = self._use.is_holder(argument) or (self._is_method and ast.unparse(argument) == "self")
                length = self._length if is_holder else length_of(value(argument))
                return length * growth if length == self._length else length
            case ast.Subscript(base, ast.Constant(key)):
                return member_of(value(base), key)
            case ast.Attribute(base, name):
                # An object that cannot be told, such as a parameter, is most likely the holder's owner.
                found = member_of(self._owner if (inner := value(base)) is None else inner, name)
            case ast.Name(name):
                found = self._variable(name, value)
            case _:
                return None
        is_counter = ast.unparse(node) in self._counters and as_number(found) is not None
        return found * growth if is_counter else found

    def _variable(self, name: str, value: Callable[[ast.AST], Any]) -> Any:
        function = self._use.function
        if name == "self":
            return self._owner if self._is_method else None
        assigned = [each for each in function.nodes if isinstance(each, ast.Assign)]
        given = [each.value for each in assigned if ast.unparse(each.targets[0]) == name]
        if len(given) == 1 == function.assignments()[name] and (found := value(given[0])) is not None:
            return found
        if name in self._variables:
            return self._variables[name]
        for arguments in (each for each in function.nodes if isinstance(each, ast.arguments)):
            positional = zip(reversed(arguments.args), reversed(arguments.defaults), strict=False)
            for parameter, default in (*positional, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)):
                if parameter.arg == name and default is not None:
                    return value(default)
        return function.module.get(name) if function.means_global(name) else None
