"""Where a census starts: the user's variables, and libraries' globals."""

import dis
import enum
import functools
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from guardtrain.common import user_code
from guardtrain.common.user_code import frame_variables, is_user_file
from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.census import classes, objects
from guardtrain.diagnosis.census.nodes import Root, Scope
from guardtrain.diagnosis.census.user_source import stack_of

# Compilers' caches are judged by a trial in eager, and the rest are the interpreter's or large and static.
_UNSEARCHED = {"torch", "triton", "sympy", "mpmath", "networkx", "guardtrain", "sys", "builtins", "typing", "linecache"}
_UNSEARCHED |= {"importlib", "_frozen_importlib", "encodings", "google", "tensorboard", "memray"}
_UNSEARCHED |= {"torchgen", "pynvml", "pygments", "pyparsing", "matplotlib", "psutil", "ipaddress", "packaging"}
_UNSEARCHED |= {"lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "numpy"}
_SEARCHED_WITHIN_THOSE = ("torch.nn.modules.", "torch.optim.", "torch.utils.checkpoint", "matplotlib._pylab_helpers")


def adopt_code_of(values: list[Any]) -> None:
    """Whatever defines these, or the datasets within them, is the user's code."""
    for value in values:
        if issubclass(type(value), (torch.utils.data.Dataset, torch.utils.data.DataLoader)):
            inner = objects.members(value)
            several = inner["datasets"] if type(inner.get("datasets")) is list else []
            parts = [inner.get("dataset"), *several[: thresholds.CENSUS_SAMPLE]]
            values += [each for each in parts if each is not None and not any(each is known for known in values)]
    functions = [each.__module__ for each in values if type(each) is types.FunctionType]
    user_code.adopt(
        {*functions, *(classes.class_module(kind) for each in values for kind in classes.ancestors(type(each)))}
    )


def variables_of(kind: type, *, is_routine: bool) -> list[Any]:
    variables = [*user_globals(list(sys.modules.items())), *user_locals(is_routine=is_routine)]
    return [each.value for each in variables if issubclass(type(each.value), kind)]


def user_globals(modules: list[tuple[str, Any]]) -> list[Root]:
    roots: list[Root] = []
    for name, module in modules:
        if classes.is_user_module(name):
            names = classes.module_globals(module)
            is_script = name in ("__main__", "__mp_main__")
            prefix = (f"{Path(names['__file__']).stem}." if names.get("__file__") else "") if is_script else f"{name}."
            scope = Scope(names.get("__file__") or "")
            roots += [Root("global", prefix + key, value, scope) for key, value in _public(names)]
    return roots


def library_globals(modules: list[tuple[str, Any]]) -> list[Root]:
    roots: list[Root] = []
    kinds: dict[int, bool] = {}

    def may_fill(value: object) -> bool:
        if (answer := kinds.get(id(kind := type(value)))) is None:
            answer = kinds[id(kind)] = _may_fill(kind)
        return answer

    for name, module in modules:
        if name.partition(".")[0] in _UNSEARCHED and not name.startswith(_SEARCHED_WITHIN_THOSE):
            continue
        for key, value in _public(classes.module_globals(module)):
            if issubclass(type(value), type):
                if classes.class_module(value) == name and not issubclass(value, enum.Enum):
                    members = _public(classes.class_attributes(value).copy())
                    roots += [
                        Root("library", f"{name}.{key}.{member}", each) for member, each in members if may_fill(each)
                    ]
            elif may_fill(value):
                roots.append(Root("library", f"{name}.{key}", value))
    return roots


def _public(names: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in list(names.items()) if type(key) is str and not key.startswith("__")]


def _may_fill(kind: type) -> bool:
    if issubclass(kind, (list, dict, set, bytearray)):
        return True
    is_static = classes.class_module(kind).partition(".")[0] in ("builtins", "typing", "re", "numpy", "torch")
    return not (is_static or issubclass(kind, enum.Enum))


def user_locals(*, is_routine: bool) -> Iterator[Root]:
    """A routine look leaves out a function that calls `locals`, since reading its variables updates that dict."""
    for top in sys._current_frames().values():
        for frame in stack_of(top):
            code = frame.f_code
            is_spared = is_routine and "locals" in code.co_names and _calls_locals(code)
            if code.co_name != "<module>" and not is_spared and is_user_file(code.co_filename):
                scope = Scope(code.co_filename, code.co_firstlineno)
                for name, each in frame_variables(frame):
                    yield Root("local", f"{code.co_name}.{name}", each, scope)


@functools.lru_cache(maxsize=64)
def _calls_locals(code: types.CodeType) -> bool:
    return any((each.opname, each.argval) == ("LOAD_GLOBAL", "locals") for each in dis.get_instructions(code))


def user_frames() -> list[types.FrameType]:
    return [frame for frame in stack_of(sys._getframe()) if is_user_file(frame.f_code.co_filename)]
