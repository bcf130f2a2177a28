"""The bound on a holder: from its type, from the user's source, or from a library object's capacity."""

import ast
import math
import re
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch

from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census import objects
from guardtrain.diagnosis.census.classes import Layout
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.objects import Entries
from guardtrain.diagnosis.census.source import FILLERS, Use, is_filled_by_user
from guardtrain.diagnosis.census.values import Values, as_number, variables_beside

_EVICTORS = {"pop", "popleft", "popitem", "remove", "discard", "heappop", "heappushpop", "heapreplace"}
_CAPACITY = re.compile(
    r"(_\w+__|_*)(capacity|(max|buf|buffer|cache|queue|pool|history|window)_?(size|len|length|limit|bytes)"
    r"|max_(items|entries|workers|history|cache_size))"
)


def find_bound(holder: Holder, uses: list[Use], live: dict[int, Any], length: int, age: float = math.inf) -> float:
    """The length that the holder cannot pass, or 0 if none is in sight. One that it has passed is none.

    Args:
        age: For how many steps it has been filling.
    """
    changes = (node for use in uses for node in use.function.nodes if isinstance(node, ast.AugAssign))
    counters = {ast.unparse(each.target) for each in changes if isinstance(each.op, ast.Add)}
    evicting = {use.function.name for use in uses if any(_evicts(each, use) for each in use.function.nodes)}
    bounds: list[float | None] = []
    readers = [(use, Values(holder, live, use, length, counters)) for use in uses]
    for use, values in readers:
        bounds += (factor * length for factor in _growth_allowed(use, values, evicting, readers))
        bounds += (period * max(1, length / age) for period in _periods_of_clearing(use, values))
        bounds += (values.number(each) for node in use.function.nodes for each in _cuts(node, use, uses))
    enforced = [each for each in bounds if each is not None and each >= length]
    # A capacity that the user's code does not enforce is a well-known leak, so there a name is not enough.
    if not enforced and (evicting or (holder.trail and not (holder.owner.own_name or is_filled_by_user(uses)))):
        enforced = [each for each in _capacities(holder, live, length) if each >= length]
    return max(enforced, default=0)


def filled_share(container: Any) -> float | None:
    """How full a container is whose entries are bounded: each a ``deque(maxlen=...)``, or None until it is filled."""
    layout = Layout.of(type(container))
    if layout.container is None or (entries := Entries.of(container, layout)) is None:
        return None
    sample = [each[-1] for each in entries.sample(thresholds.CENSUS_SAMPLE)]
    if sample and all(type(each) is deque and each.maxlen for each in sample):
        return float(sum(map(len, sample)) / sum(each.maxlen for each in sample)) or None
    filled = sum(each is not None for each in sample)
    return filled / len(sample) if 0 < filled < len(sample) else None


def _growth_allowed(use: Use, values: Values, evicting: set[str], readers: list[tuple[Use, Values]]) -> Iterator[float]:
    """For each test that guards a change to the holder: by what factor it can grow until that test turns."""
    for branch in (each for each in use.function.nodes if isinstance(each, (ast.If, ast.While))):
        inside = list(ast.walk(branch))
        calls = {
            each.func.attr for each in inside if isinstance(each, ast.Call) and isinstance(each.func, ast.Attribute)
        }
        changes_it = bool(calls & evicting) or any(_evicts(each, use) or _changes(each, use) for each in inside)
        turns_away = isinstance(branch.body[-1], (ast.Return, ast.Continue))
        turns_away &= any(line > branch.lineno for line in use.filling_lines(is_metric=False))
        for test, reader in _comparisons(branch.test, values, readers):
            gap = ast.BinOp(test.left, ast.Sub(), test.comparators[0])
            now, doubled = reader.number(gap), reader.number(gap, growth=2)
            if (changes_it or turns_away) and now is not None and doubled is not None and doubled != now:
                yield round(1 - now / (doubled - now), 12)


def _comparisons(test: ast.AST, values: Values, readers: list[tuple[Use, Values]]) -> list[tuple[ast.Compare, Values]]:
    """Those in the test, and those that a function named in it returns, such as ``self.is_full()``."""
    names = {getattr(each, "attr", getattr(each, "id", None)) for each in ast.walk(test)}
    called = ((node, reader) for use, reader in readers if use.function.name in names for node in use.function.nodes)
    trees = [(test, values), *((node, reader) for node, reader in called if isinstance(node, ast.Return))]
    return [(each, reader) for tree, reader in trees for each in ast.walk(tree) if isinstance(each, ast.Compare)]


def _periods_of_clearing(use: Use, values: Values) -> Iterator[float]:
    """The N of ``if step % N == 0: x.clear()``, or ``x = []``."""
    for branch in (each for each in use.function.nodes if isinstance(each, ast.If)):
        inside = [each for statement in branch.body for each in ast.walk(statement)]
        emptied = (each for each in inside if isinstance(each, ast.Assign) and ast.unparse(each.value) in ("[]", "{}"))
        is_cleared = any(use.method_called(each) == "clear" for each in inside)
        if is_cleared or any(use.is_holder(each.targets[0]) for each in emptied):
            cycles = (each for each in ast.walk(branch.test) if isinstance(each, ast.BinOp))
            yield from filter(None, (values.number(each.right) for each in cycles if isinstance(each.op, ast.Mod)))


def _evicts(node: ast.AST, use: Use) -> bool:
    if isinstance(node, ast.Delete):
        return any(map(use.is_holder, node.targets))
    return use.method_called(node) in _EVICTORS


def _changes(node: ast.AST, use: Use) -> bool:
    if isinstance(node, ast.Assign):
        targets = (inner for each in node.targets for inner in getattr(each, "elts", [each]))
        return any(map(use.is_holder, targets))
    return use.method_called(node) in ("clear", *FILLERS)


def _cuts(node: ast.AST, use: Use, uses: list[Use]) -> Iterator[ast.AST | None]:
    """The N of ``x = ...[-N:]``, ``x = nlargest(N, ...)``, ``del x[:-N]``, ``x[i % N] = ...`` or ``x.pop(i - N)``."""
    if isinstance(node, ast.Call) and use.method_called(node) == "pop":
        yield from map(_lag, node.args[:1])
    if not isinstance(node, (ast.Assign, ast.Delete)) or not use.is_holder(target := node.targets[0]):
        return
    index = getattr(target, "slice", None)
    if isinstance(node, ast.Delete):
        if isinstance(index, ast.Slice) and index.upper:
            yield ast.UnaryOp(ast.USub(), index.upper)
        else:
            yield _lag(index)
    elif index is None or isinstance(index, ast.Slice):
        kept = node.value
        if isinstance(kept, ast.Call) and kept.args and ast.unparse(kept.func).endswith(("nlargest", "nsmallest")):
            yield kept.args[0]
        while isinstance(kept, ast.Call) and isinstance(kept.func, ast.Attribute):  # .detach(), .clone()
            kept = kept.func.value
        # The whole is cut, or the old part is before the new is joined to it.
        for each in (kept, *(each for each in ast.walk(node.value) if use.is_holder(each))):
            if isinstance(each, ast.Subscript) and isinstance(cut := each.slice, ast.Slice):
                yield ast.UnaryOp(ast.USub(), cut.lower) if cut.lower else cut.upper
    else:
        assigned = (each for other in uses for each in other.function.nodes if isinstance(each, ast.Assign))
        forms = [index, *(each.value for each in assigned if ast.unparse(each.targets[0]) == ast.unparse(index))]
        yield from (each.right for each in forms if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mod))


def _lag(key: ast.AST | None) -> ast.AST | None:
    return key.right if isinstance(key, ast.BinOp) and isinstance(key.op, ast.Sub) else None


def _capacities(holder: Holder, live: dict[int, Any], length: int) -> list[float]:
    """As lengths. One is in bytes if a counter beside it has about the holder's bytes."""
    if any(each.length is None for each in takewhile(lambda each: each is not holder.owner, reversed(holder.trail))):
        return []  # it lies within a C object, which its owner's settings say nothing of
    owner = live.get(holder.owner.identity)
    beside = variables_beside(holder, live) or objects.members(owner)
    if issubclass(type(owner), torch.optim.Optimizer) and type(beside.get("defaults")) is dict:
        beside = beside["defaults"]
    numbers = {name: number for name, value in beside.items() if (number := as_number(value))}
    capacities = [number for name, number in numbers.items() if _CAPACITY.fullmatch(name)]
    held = max(1, holder.node.total.host + holder.node.total.device)
    counters = (each for each in numbers.values() if each not in capacities)
    used = next((each for each in counters if thresholds.STEADY_SHARE < each / held < 1 / thresholds.STEADY_SHARE), 0)
    return [length * each / used if 0 < used <= each else each for each in capacities]
