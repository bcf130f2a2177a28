"""Reading the user's source for the line that fills a holder, and for a bound that the code puts on it."""

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from guardtrain.diagnosis import objects
from guardtrain.user_code import format_location

_FILLERS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "put_nowait", "write"}
_MOST_LINES = 50_000


@dataclass(frozen=True)
class _Mention:
    node: ast.AST
    filename: str
    owner: str
    function: str


def holder_name(path: str) -> str:
    """The last name in a path: ``outputs`` in ``model.outputs["loss"]``."""
    return re.sub(r'\["(?:[^"\\]|\\.)*"\]|\[[^\]]*\]', "", path).rpartition(".")[2]


def find_filling_line(path: str, owner: str, *, is_metric: bool = False) -> str | None:
    """The line that adds to the holder, if the source leaves no doubt."""
    name = holder_name(path)
    sites = _prefer(owner, [each for each in _statements(name) if _fills(each.node, name, is_metric)])
    if not sites or len({(each.filename, each.owner, each.function) for each in sites}) > 1:
        return None
    site = min(sites, key=lambda each: getattr(each.node, "lineno", 0))
    return format_location(site.filename, getattr(site.node, "lineno", 0), site.function)


def find_bound(path: str, owner: str, numbers: dict[str, int]) -> int:
    """The length to which the code holds it, by checking ``len(holder)``, slicing it or wrapping an index; or 0.

    Args:
        numbers: The owner's integer attributes.
    """
    name = holder_name(path)
    bounds: list[int] = []
    for mention in _prefer(owner, list(_statements(name))):
        node = mention.node
        if isinstance(node, (ast.If, ast.While)) and _is_trimmed(node, name):
            for test in (each for each in ast.walk(node.test) if isinstance(each, ast.Compare)):
                sides = [test.left, *test.comparators]
                if any(_is_length_of(side, name) for side in sides):
                    bounds += [_number(side, numbers, mention.filename) for side in sides]
        elif (bound := _slice_or_modulus(node, name)) is not None:
            bounds.append(_number(bound, numbers, mention.filename))
    return max(bounds, default=0)


def _prefer(owner: str, mentions: list[_Mention]) -> list[_Mention]:
    return [each for each in mentions if each.owner == owner] or mentions


def _user_modules() -> dict[str, dict[str, Any]]:
    """The globals of each of the user's files."""
    modules = [objects.module_globals(each) for key, each in list(sys.modules.items()) if objects.is_user_module(key)]
    return {names["__file__"]: names for names in modules if names.get("__file__")}


def _statements(name: str) -> Iterator[_Mention]:
    budget = _MOST_LINES
    for filename in _user_modules():
        lines = linecache.getlines(filename)
        if budget > 0 and name in (text := "".join(lines)):
            budget -= len(lines)
            try:
                yield from _walk(ast.parse(text), filename, "", "<module>")
            except (SyntaxError, ValueError, RecursionError):  # edited since it was imported
                continue


def _walk(parent: ast.AST, filename: str, owner: str, function: str) -> Iterator[_Mention]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.ClassDef):
            yield from _walk(node, filename, node.name, function)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            if node.name != "__init__":
                yield from _walk(node, filename, owner, node.name)
        else:
            yield _Mention(node, filename, owner, function)
            yield from _walk(node, filename, owner, function)


def _is_named(node: ast.AST, name: str) -> bool:
    """Whether the expression is the holder, or an entry of it."""
    while True:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "setdefault":
            node = node.func.value
        else:
            return name == (node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None))


def _fills(node: ast.AST, name: str, is_metric: bool) -> bool:
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in _FILLERS:
            return _is_named(node.func.value, name)
        return is_metric and _is_named(node.func, name)
    if isinstance(node, ast.AugAssign):
        return _is_named(node.target, name)
    if isinstance(node, ast.Assign):
        targets = [target for target in node.targets if _is_named(target, name)]
        feeds_itself = bool(targets) and any(_is_named(each, name) for each in ast.walk(node.value))
        return feeds_itself or any(isinstance(target, ast.Subscript) for target in targets)
    return False


def _is_trimmed(branch: ast.If | ast.While, name: str) -> bool:
    """Whether the branch drops entries, or is all that lets one in."""
    for node in ast.walk(branch):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _is_named(node.func.value, name):
            if node.func.attr in ("pop", "popleft", "popitem", "remove", "clear", *_FILLERS):
                return True
        elif isinstance(node, (ast.Delete, ast.Assign)) and any(_is_named(each, name) for each in node.targets):
            return True
    return False


def _slice_or_modulus(node: ast.AST, name: str) -> ast.AST | None:
    """The N of ``x = ...[-N:]``, ``x = ...[:N]``, ``del x[:-N]`` or ``x[i % N] = ...``."""
    if not isinstance(node, (ast.Assign, ast.Delete)) or not _is_named(target := node.targets[0], name):
        return None
    if isinstance(node, ast.Assign) and not isinstance(target, ast.Subscript):
        kept = node.value
        while isinstance(kept, ast.Call) and isinstance(kept.func, ast.Attribute):  # .detach(), .clone()
            kept = kept.func.value
        cut = kept.slice if isinstance(kept, ast.Subscript) else None
        return (_negated(cut.lower) if cut.lower else cut.upper) if isinstance(cut, ast.Slice) else None
    index = getattr(target, "slice", None)
    if isinstance(node, ast.Delete):
        return _negated(index.upper) if isinstance(index, ast.Slice) else None
    return index.right if isinstance(index, ast.BinOp) and isinstance(index.op, ast.Mod) else None


def _negated(node: ast.AST | None) -> ast.AST | None:
    return node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) else None


def _is_length_of(node: ast.AST, name: str) -> bool:
    is_len = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "len"
    return is_len and any(_is_named(each, name) for each in getattr(node, "args", ()))


def _number(node: ast.AST, attributes: dict[str, int], filename: str) -> int:
    value = getattr(node, "value", None)
    if isinstance(node, ast.Attribute):
        value = attributes.get(node.attr)
    elif isinstance(node, ast.Name):
        value = _user_modules()[filename].get(node.id)
    return value if type(value) is int else 0
