"""Telling what kind of thing a value is. Only its class is asked, so none of the user's code runs.

- A *scalar*, such as a number, a text or a dtype, cannot change and holds no node.
- A *composite*, such as a tuple or a bound method, cannot change either, but its *components* may be nodes.
- *Machinery*, such as a thread, a socket or a progress bar, belongs to its process. Each process makes its own.
- A *native* object has state in an extension module, which its attributes do not show.
"""

import argparse
import ctypes
import datetime
import decimal
import enum
import fractions
import functools
import gc
import inspect
import itertools
import mmap
import pathlib
import re
import sys
import types
import uuid
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from guardtrain.common import user_code

LEAST_ADDRESS = 1 << 20  # A smaller integer is never taken for the `id` of an object.

TEXTS = (str, pathlib.PurePath, datetime.date, datetime.time, uuid.UUID)
_NUMBERS = (int, float, complex, decimal.Decimal, fractions.Fraction, datetime.timedelta, np.generic)
_OF_PYTHON = (types.NoneType, types.EllipsisType, bytes, range, slice, enum.Enum, re.Pattern)
_OF_ARRAYS = (np.dtype, np.ufunc, torch.dtype, torch.device, torch.layout, torch.memory_format)
_ANNOTATIONS = (types.UnionType, types.GenericAlias)
_SCALARS = TEXTS + _NUMBERS + _OF_PYTHON + _OF_ARRAYS + _ANNOTATIONS
_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
)
_COMPOSITES = (tuple, frozenset, types.MethodType, functools.partial, staticmethod, classmethod, property, weakref.ref)
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which each class that is written in Python has

# The classes of this package stand for the program's state. All of guardtrain's others are machinery.
_THIS_PACKAGE = f"{__package__}."

# Each process makes its own connections, threads, displays and logs, and no result depends on their state.
_MACHINERY = re.compile(
    r"(_?io|_?thread(ing)?|_?socket|_?ssl|_?sqlite3|logging|os|asyncio|concurrent|subprocess|tempfile|"
    r"multiprocessing(?!\.sharedctypes)|torch\.(distributed|_dynamo|_inductor|_ops|profiler|cuda|utils\.tensorboard)|"
    r"fsspec|filelock|psutil|requests|urllib3|botocore|sqlalchemy|ray|hydra|IPython|tqdm|rich|matplotlib|loguru|"
    r"tensorboardX?|wandb|mlflow|comet_ml|neptune|clearml|aim|_pytest|"
    rf"(?!{re.escape(_THIS_PACKAGE)})guardtrain)(\.|$)"
)

_adopted: set[str] = set()  # the files and folders of installed packages that count as the user's


def is_scalar(kind: type) -> bool:
    """Tell whether a value of this class cannot change, and holds no node."""
    return issubclass(kind, _SCALARS) or kind in _DESCRIPTORS or module_of(kind) == "typing"


def is_machinery(kind: type) -> bool:
    """Tell whether an object of this class belongs to its process, and cannot be taken to another."""
    if issubclass(kind, torch.nn.Module | torch.Tensor | torch.optim.Optimizer):
        return False
    if issubclass(kind, ctypes.CDLL | argparse.ArgumentParser | mmap.mmap | types.ModuleType | types.FrameType):
        return True
    return any(_MACHINERY.match(module_of(base)) for base in kind.__mro__)


def is_native(kind: type) -> bool:
    """Tell whether an extension module keeps state for such an object, which its attributes do not show."""
    return any(base is not object and has_own_struct(base) for base in kind.__mro__)


def is_iterator(kind: type) -> bool:
    """Tell whether the class is that of a generator or another native iterator. Files are not among them."""
    return hasattr(kind, "__next__") and is_native(kind) and not is_machinery(kind)


def is_composite(kind: type) -> bool:
    """Tell whether such a value is no more than its components. An iterator that has moved is another value."""
    is_proxy = kind in weakref.ProxyTypes
    return issubclass(kind, _COMPOSITES) or kind is types.BuiltinFunctionType or is_proxy or is_iterator(kind)


def components_of(value: Any) -> tuple[Any, ...]:
    """Return the values of which a composite consists."""
    kind = type(value)
    if issubclass(kind, tuple):
        return tuple(tuple.__iter__(value))
    if issubclass(kind, frozenset):
        return tuple(frozenset.__iter__(value))
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is types.BuiltinFunctionType:
        is_method = type(value.__self__) is not types.ModuleType
        return value.__name__, (value.__self__ if is_method else None)
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if issubclass(kind, staticmethod | classmethod):
        return (value.__func__,)
    if issubclass(kind, property):
        return value.fget, value.fset, value.fdel
    if issubclass(kind, weakref.ref):
        return (weakref.ref.__call__(value),)
    if kind in weakref.ProxyTypes:
        return (_referent_of(value),)
    return _components_of_iterator(value)


def _referent_of(proxy: Any) -> Any:
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None


def module_of(value: Any) -> str:
    """Name the module that defines a class or a function."""
    name = getattr(value, "__module__", None)
    return name if type(name) is str else ""


def is_importable(value: Any) -> bool:
    """Tell whether another process finds this class or function by its name."""
    found: Any = sys.modules.get(module_of(value))
    for name in value.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if type(found) is staticmethod:
        found = found.__func__
    return found is value


def adopt(values: Iterable[object]) -> None:
    """Count the packages that define these objects as the user's, though they are installed.

    `user_code.adopt` keeps a list of its own, which a diagnosis may extend at any time. This list must not change in
    mid-fit, or from one start to the next.
    """
    _adopted.update(user_code.homes_of(module_of(type(value)) for value in values))


def is_users_file(filename: str) -> bool:
    """Tell whether a source file is outside all libraries, or in a package that has been adopted."""
    return user_code.is_outside_libraries(filename) or filename.startswith(tuple(_adopted))


def is_users_module(name: str) -> bool:
    """Tell whether the user has written the imported module with this name."""
    filename = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return name == "__main__" or (type(filename) is str and is_users_file(filename))


def is_users(value: Any) -> bool:
    """Tell whether the user has written this class or function."""
    if type(value) is types.FunctionType:
        return is_users_file(value.__code__.co_filename) or value.__globals__.get("__name__") == "__main__"
    return is_users_module(module_of(value))


def names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the globals and attributes that the code names, with those of the functions within it."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from names_in(constant)


@functools.lru_cache(maxsize=256)
def names_in_library_code(kind: type) -> frozenset[str]:
    """Return every name that the class and its ancestors define or use, leaving out the classes of the user's."""
    names: set[str] = set()
    for base in kind.__mro__:
        if is_users(base):
            continue
        names.update(vars(base))
        for function in _functions_of(base):
            names.update(names_in(function.__code__))
    return frozenset(names)


def _functions_of(kind: type) -> Iterator[types.FunctionType]:
    """Yield the functions behind a class's own methods and properties, without their decorators."""
    for member in vars(kind).values():
        candidates = components_of(member) if isinstance(member, property) else (member,)
        for candidate in filter(callable, candidates):
            function = inspect.unwrap(candidate)
            if type(function) is types.FunctionType:
                yield function


def is_guards(value: Any) -> bool:
    """Tell whether the value is one of the stand-ins or hooks that the guard puts on the user's objects."""
    kind = type(value)
    if kind is types.MethodType or kind is functools.partial:
        return is_guards(components_of(value)[0])
    home = module_of(value if kind is types.FunctionType else kind)
    return home.startswith("guardtrain.") and not home.startswith(_THIS_PACKAGE)


def has_own_struct(kind: type) -> bool:
    """Tell whether the class adds native fields to those of its bases."""
    if not kind.__flags__ & _HEAP_TYPE:
        return kind.__basicsize__ > object.__basicsize__
    is_written_in_python = "__slots__" in vars(kind) or "__dict__" in vars(kind) or "__weakref__" in vars(kind)
    return not is_written_in_python and kind.__basicsize__ > max(base.__basicsize__ for base in kind.__bases__)


def _components_of_iterator(iterator: Any) -> tuple[Any, ...]:
    if type(iterator) is types.GeneratorType:
        return _components_of_generator(iterator) if iterator.gi_frame else ()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of itertools, from Python 3.12
            return tuple(iterator.__reduce__()[1:3])  # its arguments and its state
    except Exception:  # It cannot be pickled.
        return tuple(gc.get_referents(iterator))


def _components_of_generator(generator: Any) -> tuple[Any, ...]:
    """Return a generator's place in its code, its variables, and its loops' iterators, which only `gc` shows."""
    frame = generator.gi_frame
    if sys.version_info < (3, 11):
        shared = (frame.f_globals, frame.f_builtins, frame.f_code, frame.f_locals)
        own = [held for held in gc.get_referents(frame) if not any(held is other for other in shared)]
        return frame.f_lasti, *own
    # Before its function come its names, and a copy of its variables if anybody has asked for one.
    from_function = itertools.dropwhile(lambda held: type(held) is not types.FunctionType, gc.get_referents(generator))
    own = [held for held in from_function if type(held) is not types.CodeType]
    return frame.f_lasti, *own
