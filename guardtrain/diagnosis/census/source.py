"""Finding a holder in the user's source: the functions that use it, and how each of them spells it."""

import ast
from dataclasses import dataclass, replace

from guardtrain.diagnosis.census.functions import Function, functions_in_files_with
from guardtrain.diagnosis.census.holders import Holder
from guardtrain.diagnosis.census.user_source import Site

FILLERS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "put_nowait", "write"}
FILLERS |= {"heappush", "insort"}
_TAKE_IT_AS_AN_ARGUMENT = ("heappush", "heappop", "heappushpop", "heapreplace", "insort")
_LOOK_UPS = ("setdefault", "get")
_MODEL_NAMES = {"model", "module", "pl_module", "lightning_module"}


@dataclass(frozen=True)
class Use:
    """A function, and the expressions in it that are the holder.

    Attributes:
        is_sure: Whether they are known to be, and do not just have its name.
        entries: Variables that are given one of its entries, if it grows within those.
    """

    function: Function
    spellings: frozenset[str]
    is_sure: bool = True
    entries: frozenset[str] = frozenset()

    def method_called(self, node: ast.AST) -> str | None:
        """What the expression calls on the holder, as in ``x.pop()`` or ``heapq.heappop(x)``."""
        if not isinstance(node, ast.Call):
            return None
        if (name := _last_name(node.func)) in _TAKE_IT_AS_AN_ARGUMENT:
            return name if node.args and self.is_holder(node.args[0]) else None
        return name if isinstance(node.func, ast.Attribute) and self.is_holder(node.func.value) else None

    def is_holder(self, node: ast.AST) -> bool:
        """Whether the expression is the holder, or an entry of it."""
        while True:
            if isinstance(node, ast.Subscript):
                node = node.value
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _LOOK_UPS:
                node = node.func.value
            else:
                return isinstance(node, (ast.Name, ast.Attribute)) and ast.unparse(node) in self.spellings

    def filling_lines(self, *, is_metric: bool) -> list[int]:
        return [getattr(node, "lineno", 0) for node in self.function.nodes if self._fills(node, is_metric)]

    def _fills(self, node: ast.AST, is_metric: bool) -> bool:
        if isinstance(node, ast.Call):
            is_on_entry = isinstance(node.func, ast.Attribute) and self._is_in_entry(node.func)
            if self.method_called(node) in FILLERS or (is_on_entry and _last_name(node.func) in FILLERS):
                return True
            return is_metric and self.is_holder(node.func)
        if isinstance(node, ast.Raise):  # a kept exception's traceback gets longer
            return any(map(self.is_holder, ast.walk(node)))
        if isinstance(node, ast.AugAssign):
            return self.is_holder(node.target) or self._is_in_entry(node.target)
        if isinstance(node, ast.Assign):
            targets = [target for target in node.targets if self.is_holder(target)]
            feeds_itself = bool(targets) and any(map(self.is_holder, ast.walk(node.value)))
            stores = any(isinstance(target, ast.Subscript) for target in targets)
            return feeds_itself or stores or any(map(self._is_in_entry, node.targets))
        return False

    def _is_in_entry(self, node: ast.AST) -> bool:
        """Whether the expression is an item or an attribute of an entry, such as ``record["audio"]``."""
        while isinstance(node, (ast.Subscript, ast.Attribute)):
            node = node.value
            if getattr(node, "id", None) in self.entries or (isinstance(node, ast.Subscript) and self.is_holder(node)):
                return True
        return False


def uses_of(holder: Holder) -> list[Use]:
    """A name alone proves nothing: it has to be on the holder's owner, or in the holder's scope.

    If no such place fills the holder, it is filled through a parameter or an object that goes by another name. Then the
    functions that fill something of its name in that way count too.
    """
    sure, possible = [], []
    for function in functions_in_files_with(name := holder.path.names[-1]):
        mentions = [each for each in function.nodes if isinstance(each, (ast.Name, ast.Attribute))]
        mentions = [each for each in mentions if _last_name(each) == name]
        if spellings := {ast.unparse(each) for each in mentions if _is_surely(holder, each, function)}:
            use = Use(
                function,
                frozenset(spellings | _aliases(function, spellings) | _loop_variables(holder, function, spellings)),
            )
            sure.append(use if holder.added else replace(use, entries=_entry_variables(use)))
        elif spellings := {ast.unparse(each) for each in mentions if _is_possibly(each, function)}:
            possible.append(Use(function, frozenset(spellings), is_sure=False))
    if any(use.filling_lines(is_metric=holder.node.is_metric) for use in sure):
        return sure
    return [*sure, *(use for use in possible if use.filling_lines(is_metric=holder.node.is_metric))]


def is_filled_by_user(uses: list[Use]) -> bool:
    return any(use.is_sure and use.filling_lines(is_metric=False) for use in uses)


def filling_sites(holder: Holder, uses: list[Use]) -> list[Site]:
    """Each line that adds to the holder."""
    lines = [(use.function, line) for use in uses for line in use.filling_lines(is_metric=holder.node.is_metric)]
    return [Site(function.filename, line, function.name) for function, line in lines]


def only_site(holder: Holder, uses: list[Use]) -> Site | None:
    """The line that adds to the holder, if the source leaves no doubt."""
    filling = [use for use in uses if use.filling_lines(is_metric=holder.node.is_metric)]
    filling = [use for use in filling if use.function.is_method_of(holder.owner)] or filling
    return min(filling_sites(holder, filling)) if len(filling) == 1 else None


def only_mention(name: str) -> Site | None:
    """The one line that uses a function of this name, if there is just one."""
    nodes = ((function, node) for function in functions_in_files_with(name) for node in function.nodes)
    sites = {
        Site(function.filename, node.lineno, function.name)
        for function, node in nodes
        if isinstance(node, (ast.Name, ast.Attribute)) and _last_name(node) == name
    }
    return sites.pop() if len(sites) == 1 else None


def _is_surely(holder: Holder, node: ast.Name | ast.Attribute, function: Function) -> bool:
    scope, names = holder.scope, holder.path.names
    is_global = scope is not None and not scope.line
    is_its_file = scope is not None and scope.filename in (function.filename, function.module.get("__file__", ""))
    if isinstance(node, ast.Name):
        if function.means_global(node.id):
            return (is_global and is_its_file) or id(function.module.get(node.id)) == holder.node.identity
        return scope is not None and is_its_file and scope.line in function.outermost
    if _is_on_self(node, function):
        return function.is_method_of(holder.owner)
    is_on_model = holder.path.root_kind == "model" and len(names) == 2
    owner_names = {
        *names[-2:-1],
        *(name for _, name in holder.owner.classes[:1]),
        *(_MODEL_NAMES if is_on_model else ()),
    }
    return (scope is None or is_global) and _last_name(node.value) in owner_names


def _is_possibly(node: ast.Name | ast.Attribute, function: Function) -> bool:
    if isinstance(node, ast.Name):
        return function.has_parameter(node.id) and not function.assignments()[node.id]
    return not _is_on_self(node, function)


def _is_on_self(node: ast.Attribute, function: Function) -> bool:
    return bool(function.owner) and isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def _aliases(function: Function, spellings: set[str]) -> set[str]:
    """Variables that are given the holder, and nothing else."""
    assigned, counts = (each for each in function.nodes if isinstance(each, ast.Assign)), function.assignments()
    targets = (target for each in assigned if ast.unparse(each.value) in spellings for target in each.targets)
    return {target.id for target in targets if isinstance(target, ast.Name) and counts[target.id] == 1}


def _loop_variables(holder: Holder, function: Function, spellings: set[str]) -> set[str]:
    """Those that take the holder in turn, as one of several: ``for each in (a, b)``, or ``in table.values()``."""
    names, is_entry = set(), holder.path.parts[-1].startswith("[")
    for loop in (each for each in function.nodes if isinstance(each, ast.For)):
        source, target = ast.unparse(loop.iter), getattr(loop.target, "elts", [loop.target])[-1]
        is_listed = any(ast.unparse(each) in spellings for each in getattr(loop.iter, "elts", ()))
        if is_listed or (is_entry and source.removesuffix(".values()").removesuffix(".items()") in spellings):
            names.add(ast.unparse(target))
    return names


def _entry_variables(use: Use) -> frozenset[str]:
    assigned = [each for each in use.function.nodes if isinstance(each, ast.Assign) and use.is_holder(each.value)]
    names = {target.id for each in assigned for target in each.targets if isinstance(target, ast.Name)}
    return frozenset(names - use.spellings)


def _last_name(node: ast.AST) -> str | None:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)
