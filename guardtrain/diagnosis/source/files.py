"""The text of the user's code, be it in a file, a zip or a notebook's cell."""

import linecache
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from guardtrain.common.frames import callers
from guardtrain.common.user_code import format_location, is_user_file, possible_user_modules
from guardtrain.diagnosis.census import classes
from guardtrain.policy.findings import SourceLine

_LONGEST_LINE = 120  # characters of code that a card shows


class Site(NamedTuple):
    """A line of code, as a frame tells it."""

    filename: str
    number: int
    function: str


def user_files() -> dict[str, dict[str, Any]]:
    """Return the globals of each of the user's files and notebook cells, by file name."""
    modules = [module for name, module in possible_user_modules() if classes.is_user_module(name)]
    namespaces = list(map(classes.module_globals, modules))
    files = {names["__file__"]: names for names in namespaces if names.get("__file__")}
    for names in namespaces:
        if not names.get("__file__"):
            for cell in _cells_of(names):
                files.setdefault(cell, names)
    return files


def text_at(site: Site) -> str:
    """Return the code on a line, without its indentation."""
    # Only a file in a zip needs its module's loader, which takes a search through all modules.
    names = None if os.path.isfile(site.filename) else user_files().get(site.filename)
    return linecache.getline(site.filename, site.number, names).strip()


def is_in_source(word: str) -> bool:
    """Tell whether any of the user's files has a word in its text."""
    files = user_files().items()
    return any(word in line for filename, names in files for line in linecache.getlines(filename, names))


def source_line(site: Site | None) -> SourceLine | None:
    """Return a line in the form that a finding has."""
    if site is None:
        return None
    path = site.filename if site.filename.startswith("<") else os.path.abspath(site.filename)
    if cell := _cell_name(path):
        place = f"Cell {cell}, line {site.number}"
    else:
        relative = path.removeprefix(os.path.join(os.getcwd(), ""))
        place = f"{relative}:{site.number}"
    text = text_at(site)
    if len(text) > _LONGEST_LINE:
        text = text[: _LONGEST_LINE - 3] + "..."
    return SourceLine(path=path, location=format_location(*site), title=f"{place} in {site.function}", text=text)


def package_of(filename: str) -> str | None:
    """Return the name of the top-level package that a file was imported from."""
    for name, module in list(sys.modules.items()):
        if classes.module_globals(module).get("__file__") == filename:
            return name.partition(".")[0] or None
    return None


def _cell_name(filename: str) -> str | None:
    """Return the name that IPython's tracebacks give a cell, such as ``In[3]``."""
    if "IPython" not in sys.modules:
        return None
    shell: Any = sys.modules["IPython"].get_ipython()
    if not shell or not hasattr(shell.compile, "format_code_name"):
        return None
    name = shell.compile.format_code_name(filename)
    return str(name[1]) if name else None


def _cells_of(names: dict[str, Any]) -> list[str]:
    """List the file names of a notebook's cells that are running, or that define one of its functions or classes.

    That leaves out a cell that has been run again since.
    """
    codes = list(_codes_of(list(names.values())))
    codes += [frame.f_code for frame in callers()]
    return [code.co_filename for code in codes if is_user_file(code.co_filename)]


def _codes_of(values: Iterable[Any]) -> Iterator[types.CodeType]:
    for value in values:
        candidates = [value]
        if issubclass(type(value), type) and classes.is_user_class(value):
            candidates = list(classes.class_attributes(value).values())
        for candidate in candidates:
            if type(candidate) is types.FunctionType:
                yield candidate.__code__
