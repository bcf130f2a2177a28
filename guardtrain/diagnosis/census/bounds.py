"""Reading the user's source for a bound that it puts on a holder's length."""

import ast

from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.source import FILLERS, Use, uses_of


def find_bound(holder: Holder) -> int:
    """The length to which the code holds it, by checking ``len(holder)``, slicing it or wrapping an index; or 0."""
    bounds: list[int] = []
    numbers = holder.owner.numbers or {}
    for use in uses_of(holder):
        for node in use.function.nodes:
            if isinstance(node, (ast.If, ast.While)) and _is_trimmed(node, use):
                for test in (each for each in ast.walk(node.test) if isinstance(each, ast.Compare)):
                    sides = [test.left, *test.comparators]
                    if any(_is_length_of(side, use) for side in sides):
                        bounds += [_number(side, numbers, use) for side in sides]
            elif (bound := _slice_or_modulus(node, use)) is not None:
                bounds.append(_number(bound, numbers, use))
    return max(bounds, default=0)


def _is_trimmed(branch: ast.If | ast.While, use: Use) -> bool:
    """Whether the branch drops entries, or is all that lets one in."""
    for node in ast.walk(branch):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and use.is_holder(node.func.value):
            if node.func.attr in ("pop", "popleft", "popitem", "remove", "clear", *FILLERS):
                return True
        elif isinstance(node, (ast.Delete, ast.Assign)) and any(use.is_holder(each) for each in node.targets):
            return True
    return False


def _slice_or_modulus(node: ast.AST, use: Use) -> ast.AST | None:
    """The N of ``x = ...[-N:]``, ``x = ...[:N]``, ``del x[:-N]`` or ``x[i % N] = ...``."""
    if not isinstance(node, (ast.Assign, ast.Delete)) or not use.is_holder(target := node.targets[0]):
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


def _is_length_of(node: ast.AST, use: Use) -> bool:
    is_len = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "len"
    return is_len and any(use.is_holder(each) for each in getattr(node, "args", ()))


def _number(node: ast.AST, attributes: dict[str, int], use: Use) -> int:
    value = getattr(node, "value", None)
    if isinstance(node, ast.Attribute):
        value = attributes.get(node.attr)
    elif isinstance(node, ast.Name):
        value = use.function.module.get(node.id)
    return value if type(value) is int else 0
