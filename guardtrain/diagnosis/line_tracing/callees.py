"""Seeing which library a line calls into."""

import builtins
import ctypes
import re
import types
from typing import Any

from guardtrain.diagnosis.census import classes
from guardtrain.diagnosis.census.user_source import Site, text_at
from guardtrain.diagnosis.census.values import member_of
from guardtrain.diagnosis.line_tracing.watch import Stretch

_CALL = re.compile(r"(?<![\w.)\]])([A-Za-z_][\w.]*)[(\[]")
_ALLOCATE_NOTHING = {"", "builtins", "os", "posix", "random", "time", "math", "collections", "itertools", "typing"}


class CalleeLookout:
    """`libraries` is None until the line has run. A native stack would tell more, but costs 370 MiB to read."""

    def __init__(self, site: Site) -> None:
        self._site, self._calls = site, _CALL.findall(text_at(site))
        self.libraries: list[str] | None = None

    def __call__(self, stretch: Stretch) -> None:
        if self.libraries is None and stretch.frame is not None and stretch.site == self._site:
            names = {**vars(builtins), **stretch.frame.f_globals, **stretch.frame.f_locals}
            self.libraries = list(dict.fromkeys(filter(None, (_library_of(each, names) for each in self._calls))))


def _library_of(call: str, names: dict[str, Any]) -> str | None:
    """That of the last object on the way to the callee that is a library's."""
    first, *rest = call.split(".")
    chain = [names.get(first)]
    for name in rest:
        chain.append(member_of(chain[-1], name))
    for value in reversed(chain):
        kind = type(value)
        if issubclass(kind, ctypes.CDLL):
            return str(vars(value).get("_name") or "the C library")
        if issubclass(kind, types.ModuleType):
            home = classes.module_globals(value).get("__name__")
        elif kind in (types.FunctionType, types.BuiltinFunctionType):
            home = value.__module__
        else:
            home = classes.class_module(value if issubclass(kind, type) else kind)
        package = str(home or "").partition(".")[0].lstrip("_")
        if package not in (*_ALLOCATE_NOTHING, "ctypes", "cython") and not classes.is_user_module(str(home)):
            return package
    return None
