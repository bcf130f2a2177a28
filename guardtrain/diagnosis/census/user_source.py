"""The text of the user's code, be it in a file, a zip or a notebook's cell."""

import linecache
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from guardtrain.common.user_code import format_location, is_user_file
from guardtrain.diagnosis.census import classes
from guardtrain.policy.findings import SourceLine

_LONGEST_LINE = 120


class Site(NamedTuple):
    """A line, as a frame tells it."""

    filename: str
    number: int
    function: str


def user_files() -> dict[str, dict[str, Any]]:
    """Each of the user's files, with its globals."""
    modules = [classes.module_globals(each) for key, each in list(sys.modules.items()) if classes.is_user_module(key)]
    files = {names["__file__"]: names for names in modules if names.get("__file__")}
    # A notebook has no file. A cell that has been run again is left out, since nothing is defined by it any more.
    for names in (each for each in modules if not each.get("__file__")):
        codes = [*_codes_of(list(names.values())), *(each.f_code for each in stack_of(sys._getframe()))]
        files |= {code.co_filename: names for code in codes if is_user_file(code.co_filename)} | files
    return files


def text_at(site: Site) -> str:
    return linecache.getline(site.filename, site.number, user_files().get(site.filename)).strip()


def source_line(site: Site | None) -> SourceLine | None:
    if site is None:
        return None
    path = site.filename if site.filename.startswith("<") else os.path.abspath(site.filename)
    shown = path.removeprefix(os.path.join(os.getcwd(), ""))
    place = f"Cell {cell}, line {site.number}" if (cell := _cell_name(path)) else f"{shown}:{site.number}"
    text = text_at(site)
    text = text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "..."
    return SourceLine(path, format_location(*site), f"{place} in {site.function}", text)


def package_of(filename: str) -> str | None:
    """The top-level package that a file was imported from."""
    modules = list(sys.modules.items())
    names = (name for name, module in modules if classes.module_globals(module).get("__file__") == filename)
    return next(names, "").partition(".")[0] or None


def stack_of(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _cell_name(filename: str) -> str | None:
    """As IPython's tracebacks have it: ``In[3]``."""
    shell: Any = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = shell.compile.format_code_name(filename) if shell and hasattr(shell.compile, "format_code_name") else None
    return str(name[1]) if name else None


def _codes_of(values: Iterable[Any]) -> Iterator[types.CodeType]:
    for value in values:
        is_class = issubclass(type(value), type) and classes.is_user_module(classes.class_module(value))
        for each in list(classes.class_attributes(value).values()) if is_class else [value]:
            if type(each) is types.FunctionType:
                yield each.__code__
