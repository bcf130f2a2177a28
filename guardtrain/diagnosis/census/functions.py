"""The user's source, parsed into functions."""

import ast
import linecache
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from guardtrain.diagnosis.census.nodes import Node
from guardtrain.diagnosis.census.user_source import user_files

SOURCE_LINES = 50_000  # about a second of parsing


@dataclass
class Function:
    """A function, or a file's top level.

    Attributes:
        module: The globals of its file.
        owner: The class that it is defined in.
        outermost: The lines of the top function around it, which share its variables.
        nodes: Its syntax, without that of the functions within it.
    """

    module: dict[str, Any]
    filename: str
    name: str = "<module>"
    owner: str = ""
    outermost: range = range(0)
    enclosing: "Function | None" = None
    nodes: list[ast.AST] = field(default_factory=list)

    def is_method_of(self, node: Node) -> bool:
        return (self.module.get("__name__"), self.owner) in node.classes

    def assignments(self) -> Counter[str]:
        stored = (each for each in self.nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
        return Counter(each.id for each in stored)

    def has_parameter(self, name: str) -> bool:
        return any(isinstance(each, ast.arg) and each.arg == name for each in self.nodes)

    def means_global(self, name: str) -> bool:
        if self.enclosing is None or any(isinstance(each, ast.Global) and name in each.names for each in self.nodes):
            return True
        return not (self.assignments()[name] or self.has_parameter(name)) and self.enclosing.means_global(name)


def functions_in_files_with(name: str) -> Iterator[Function]:
    """All those of each of the user's files that has the name."""
    budget = SOURCE_LINES
    for filename, module in user_files().items():
        lines = linecache.getlines(filename, module)  # through its loader, if it lies in a zip
        if budget > 0 and name in (text := "".join(lines)):
            budget -= len(lines)
            try:
                found = [top := Function(module, filename)]
                _gather(ast.parse(text), top, "", found)
            except (SyntaxError, ValueError, RecursionError):  # edited since it was imported
                continue
            yield from found


def _gather(parent: ast.AST, function: Function, owner: str, found: list[Function]) -> None:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.ClassDef):
            _gather(node, function, node.name, found)
        elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            function.nodes.append(node)
            _gather(node, function, owner, found)
        elif node.name != "__init__":
            first = min(each.lineno for each in (node, *node.decorator_list))
            outermost = function.outermost or range(first, (node.end_lineno or first) + 1)
            found.append(Function(function.module, function.filename, node.name, owner, outermost, function))
            _gather(node, found[-1], owner, found)
