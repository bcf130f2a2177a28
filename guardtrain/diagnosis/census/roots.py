"""Where a census starts: the user's variables, and those of libraries."""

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
from guardtrain.common.frames import callers, frame_variables, frames_of_all_threads
from guardtrain.common.user_code import is_user_file
from guardtrain.diagnosis.census import classes, objects
from guardtrain.diagnosis.census.nodes import Root, VariableScope

_MOST_DATASETS = 96  # of a ConcatDataset, which may have thousands that are all of a few classes

# Compilers' caches are judged by a trial in eager, and the rest are the interpreter's or large and static.
_UNSEARCHED = {"torch", "triton", "sympy", "mpmath", "networkx", "guardtrain", "sys", "builtins", "typing", "linecache"}
_UNSEARCHED |= {"importlib", "_frozen_importlib", "encodings", "google", "tensorboard", "memray"}
_UNSEARCHED |= {"torchgen", "pynvml", "pygments", "pyparsing", "matplotlib", "psutil", "ipaddress", "packaging"}
_UNSEARCHED |= {"lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "numpy"}
_SEARCHED_WITHIN_THOSE = ("torch.nn.modules.", "torch.optim.", "torch.utils.checkpoint", "matplotlib._pylab_helpers")


def user_frames() -> list[types.FrameType]:
    """List the frames of the user's code on this thread's stack, innermost first."""
    return [frame for frame in callers() if is_user_file(frame.f_code.co_filename)]


def adopt_code_of(values: list[Any]) -> None:
    """Count the modules that define these objects, or the datasets within them, as the user's code."""
    found = list(values)
    for value in found:  # the list gets longer meanwhile
        found += [dataset for dataset in _datasets_in(value) if not any(dataset is known for known in found)]
    modules = {value.__module__ for value in found if type(value) is types.FunctionType}
    modules.update(classes.class_module(base) for value in found for base in classes.ancestors(type(value)))
    user_code.adopt(modules)


def _datasets_in(value: Any) -> list[Any]:
    if not issubclass(type(value), (torch.utils.data.Dataset, torch.utils.data.DataLoader)):
        return []
    members = objects.members(value)
    datasets = [members.get("dataset")]
    if type(members.get("datasets")) is list:
        datasets += members["datasets"][:_MOST_DATASETS]
    return [dataset for dataset in datasets if dataset is not None]


def variables_of(kind: type, *, is_routine: bool) -> list[Any]:
    """List the instances of a class that the user's variables have. `is_routine` is passed on to `user_locals`."""
    return [root.value for root in user_variables(is_routine=is_routine) if issubclass(type(root.value), kind)]


def user_variables(*, is_routine: bool) -> list[Root]:
    """List the user's globals, and then their locals. `is_routine` is passed on to `user_locals`."""
    return [*user_globals(), *user_locals(is_routine=is_routine)]


def user_globals() -> list[Root]:
    """List the globals of the user's modules."""
    roots: list[Root] = []
    for name, module in user_code.possible_user_modules():
        if classes.is_user_module(name):
            names = classes.module_globals(module)
            scope = VariableScope(names.get("__file__") or "")
            prefix = _prefix(name, scope.filename)
            roots += [Root("global", prefix + key, value, scope) for key, value in _public(names)]
    return roots


def _prefix(module_name: str, filename: str) -> str:
    """Return what comes before a global's name in a path. A script goes by its file, and a notebook has none."""
    if module_name not in ("__main__", "__mp_main__"):
        return f"{module_name}."
    return f"{Path(filename).stem}." if filename else ""


def user_locals(*, is_routine: bool) -> Iterator[Root]:
    """Yield the variables of the user's running functions, on all threads.

    Args:
        is_routine: Whether the job may well be healthy. Then a function that calls `locals` is left out, since reading
            its variables updates that dict.
    """
    # The first name for an object is kept. A caller's lasts longer than a callee's, or than another thread's.
    for frame in frames_of_all_threads():
        code = frame.f_code
        if code.co_name == "<module>" or not is_user_file(code.co_filename):
            continue
        if is_routine and "locals" in code.co_names and _calls_locals(code):
            continue
        scope = VariableScope(code.co_filename, code.co_firstlineno)
        for name, value in frame_variables(frame):
            yield Root("local", f"{code.co_name}.{name}", value, scope)


def library_locals() -> tuple[list[Root], list[Root]]:
    """List what the libraries' functions have that the user's code has called on this thread, outermost first.

    One of them may run the loop, as `transformers.Trainer.train` does.

    Returns:
        The objects whose methods are running, each by its class's name, and then the other variables.
    """
    owners = []
    others = []
    frames = callers()
    outermost = next(reversed(user_frames()), frames[-1])
    for frame in reversed(frames[: frames.index(outermost)]):
        code = frame.f_code
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_plumbing = package in _UNSEARCHED or package in sys.stdlib_module_names
        if is_plumbing or code.co_name == "<module>" or is_user_file(code.co_filename) or _calls_locals(code):
            continue
        scope = VariableScope(code.co_filename, code.co_firstlineno)
        for name, value in frame_variables(frame):
            if name == "self":
                owners.append(Root("trainer", classes.class_name(type(value)), value))
            else:
                others.append(Root("trainer", f"{code.co_name}.{name}", value, scope))
    return owners, others


def loop_variables() -> set[str]:
    """Return the labels of the user's locals that a ``for`` sets. Each is one of many, which goes by a better name."""
    return {f"{frame.f_code.co_name}.{name}" for frame in user_frames() for name in _set_by_loops(frame.f_code)}


@functools.lru_cache(maxsize=64)
def _set_by_loops(code: types.CodeType) -> list[str]:
    names: list[str] = []
    is_target = False
    for op in dis.get_instructions(code):
        if is_target and op.opname.startswith("STORE_"):
            names += op.argval if isinstance(op.argval, tuple) else [op.argval]
        elif op.opname != "UNPACK_SEQUENCE":
            is_target = op.opname == "FOR_ITER"
    return names


@functools.lru_cache(maxsize=64)
def _calls_locals(code: types.CodeType) -> bool:
    return any(op.opname == "LOAD_GLOBAL" and op.argval == "locals" for op in dis.get_instructions(code))


def library_globals(modules: list[tuple[str, Any]]) -> list[Root]:
    """List the globals and class attributes of libraries in which something could pile up."""
    roots: list[Root] = []
    may_fill: dict[int, bool] = {}  # by the id of a class, since a metaclass may override hashing
    for name, module in modules:
        if name.partition(".")[0] in _UNSEARCHED and not name.startswith(_SEARCHED_WITHIN_THOSE):
            continue
        for key, value in _globals_and_class_attributes(name, module):
            kind = type(value)
            if id(kind) not in may_fill:
                may_fill[id(kind)] = _may_fill(kind)
            if may_fill[id(kind)]:
                roots.append(Root("library", f"{name}.{key}", value))
    return roots


def _globals_and_class_attributes(module_name: str, module: Any) -> Iterator[tuple[str, Any]]:
    for key, value in _public(classes.module_globals(module)):
        if not issubclass(type(value), type):
            yield key, value
        elif classes.class_module(value) == module_name and not issubclass(value, enum.Enum):
            for name, member in _public(classes.class_attributes(value).copy()):
                yield f"{key}.{name}", member


def _public(names: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in list(names.items()) if type(key) is str and not key.startswith("__")]


def _may_fill(kind: type) -> bool:
    if issubclass(kind, (list, dict, set, bytearray)):
        return True
    is_static = classes.class_module(kind).partition(".")[0] in ("builtins", "typing", "re", "numpy", "torch")
    return not (is_static or issubclass(kind, enum.Enum))
