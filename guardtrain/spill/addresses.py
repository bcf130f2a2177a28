"""Telling whether the user's code takes the addresses of tensors or arrays, which no count of references shows."""

import ast
import functools
import linecache
from collections.abc import Iterator

from guardtrain.diagnosis.source.files import user_files

_GIVE_AN_ADDRESS = {"data_ptr", "const_data_ptr", "ctypes", "__array_interface__"}


def line_that_takes_an_address() -> str | None:
    """Return the first place in the user's code that may keep an address as a number, if there is one."""
    for filename, names in user_files().items():
        source = "".join(linecache.getlines(filename, names))
        if any(name in source for name in _GIVE_AN_ADDRESS) and (line := _first_line_in(source)):
            return f"{filename}:{line}"
    return None


@functools.lru_cache(maxsize=64)
def _first_line_in(source: str) -> int | None:
    try:
        return min(_lines_in(ast.parse(source)), default=None)
    except SyntaxError:  # it has been edited since it was imported
        return 1


def _lines_in(tree: ast.AST) -> Iterator[int]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Attribute) and node.attr in _GIVE_AN_ADDRESS:
            yield node.lineno
        if not isinstance(node, ast.Compare):  # an address that is only compared is not kept
            pending.extend(ast.iter_child_nodes(node))
