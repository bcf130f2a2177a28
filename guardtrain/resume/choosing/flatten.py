"""Flattening nested settings into named values that are the same in each process. None of the user's code is run."""

import argparse
import dataclasses
import datetime
import enum
import functools
import pathlib
import sys
import types
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from guardtrain.common.user_code import is_user_file
from guardtrain.resume.identity import hidden

Leaf = tuple[str, object]

_DEPTH = 8  # what is nested deeper counts by its class
_LONGEST_NAMED = 256  # a longer container is one value
_LONGEST_NAMED_LIST = 16  # a longer list or tuple is one value
_MOST_HASHED = 10_000  # of a container's values, since it may be a whole dataset
_LONGEST_TEXT = 100_000  # of a longer text, the length and this many characters count
_SHOWN_BY_STR = (pathlib.PurePath, datetime.date, datetime.timedelta, complex, range, slice, torch.dtype)
_SHOWN_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)


def leaves(name: str, value: object, above: tuple[int, ...] = ()) -> Iterator[Leaf]:
    """Walk containers and objects that hold settings, and yield each other value with its path."""
    parts = _parts_within(value, above)
    longest = _LONGEST_NAMED_LIST if issubclass(type(value), list | tuple) else _LONGEST_NAMED
    if not parts:
        yield name, value
    elif len(parts) > longest:
        yield name, digest_of(value)
    else:
        for key, part in parts:
            yield from leaves(name + key, part, (*above, id(value)))


def digest_of(value: object) -> str:
    """Digest a value with what is in it, up to a bound, since it may be a whole dataset."""
    return hidden(sorted(islice(_contents("", value, ()), _MOST_HASHED)))


def _contents(name: str, value: object, above: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    parts = _parts_within(value, above)
    yield name, _length_or_class(value) if parts else as_text(value)
    for key, part in parts:
        yield from _contents(name + key, part, (*above, id(value)))


def _length_or_class(container: Any) -> str:
    base = next((base for base in (dict, list, tuple) if issubclass(type(container), base)), None)
    return as_text(container) if base is None else str(base.__len__(container))


def _parts_within(value: object, above: tuple[int, ...]) -> list[Leaf]:
    if len(above) >= _DEPTH or id(value) in above:
        return []
    try:
        return _parts_of(value)
    except Exception:  # it then counts by its class
        return []


def as_text(leaf: object) -> str:
    """Show a number as it is, and anything else as a digest. An object of an unknown kind counts by its class."""
    try:
        return _as_text(leaf)
    except Exception:  # a script may hold anything, such as a proxy or a range that is too long to print
        return hidden(type(leaf).__qualname__)


def _as_text(leaf: Any) -> str:
    """Show a value by the methods of its base classes alone, since a subclass's own may do anything."""
    kind = type(leaf)
    if issubclass(kind, np.generic):
        return _as_text(np.generic.item(leaf)) if kind.__module__ == "numpy" else hidden(kind.__qualname__)
    if issubclass(kind, enum.Enum):
        return hidden(leaf.name)
    if leaf is None or kind is bool:
        return str(leaf)
    if issubclass(kind, int):
        return int.__repr__(leaf) if int.bit_length(leaf) <= 64 else hidden(int.__format__(leaf, "x"))
    if issubclass(kind, float):
        return float.__repr__(leaf)
    if issubclass(kind, str):
        return hidden([str.__len__(leaf), str.__getitem__(leaf, slice(_LONGEST_TEXT))])
    if kind is bytes:
        return hidden([len(leaf), leaf[:_LONGEST_NAMED]])
    if issubclass(kind, _SHOWN_BY_STR):
        return hidden(str(leaf))
    if kind is types.FunctionType and leaf.__name__ == "<lambda>":
        code = leaf.__code__
        constants = code.co_consts + (leaf.__defaults__ or ())
        return hidden([code.co_code, code.co_names, list(map(as_text, constants))])
    if issubclass(kind, _SHOWN_BY_NAME):
        return hidden(getattr(leaf, "__qualname__", None))
    if issubclass(kind, torch.nn.Module):
        return hidden([_constructor_numbers(leaf), layers_digest(leaf)])
    if kind is set or kind is frozenset:
        return hidden(sorted(map(as_text, leaf)) if len(leaf) <= _LONGEST_NAMED else len(leaf))
    return hidden(kind.__qualname__)


def layers_digest(model: torch.nn.Module) -> str:
    """Digest the layers' names, classes and settings, and the parameters' shapes."""
    layers = [
        (name, type(layer).__qualname__, _constructor_numbers(layer) if name else None)
        for name, layer in model.named_modules()
    ]
    parameters = (parameter for parameter in model.parameters() if not torch.nn.parameter.is_lazy(parameter))
    return hidden([layers, [tuple(parameter.shape) for parameter in parameters]])


def _constructor_numbers(layer: torch.nn.Module) -> list[tuple[str, str]]:
    """List the numbers that a layer has kept of its constructor's arguments, such as a dropout's `p`."""
    arguments = _argument_names(type(layer))
    kept = ((name, value) for name, value in vars(layer).items() if name in arguments)
    return [(name, as_text(value)) for name, value in kept if isinstance(value, int | float)]


def _argument_names(kind: type) -> set[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    codes = (constructor.__code__ for constructor in constructors if isinstance(constructor, types.FunctionType))
    return {name for code in codes for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}


def _parts_of(value: Any) -> list[Leaf]:
    if type(value).__module__.startswith("omegaconf.") and sys.modules["omegaconf"].OmegaConf.is_config(value):
        value = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)  # resolving would run code
    if type(value) is functools.partial:
        value = {"func": value.func, "args": value.args, **value.keywords}
    kind = type(value)
    if issubclass(kind, dict):
        return [(_key_as_text(key), part) for key, part in islice(dict.items(value), _MOST_HASHED)]
    if issubclass(kind, list | tuple):
        items = list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
        return [(f"[{at}]", part) for at, part in enumerate(islice(items, _MOST_HASHED))]
    if dataclasses.is_dataclass(kind):
        return [(f".{field.name}", object.__getattribute__(value, field.name)) for field in dataclasses.fields(kind)]
    if _holds_settings(kind):
        return [(f".{key}", part) for key, part in object.__getattribute__(value, "__dict__").items()]
    return []


def _holds_settings(kind: type) -> bool:
    """Tell whether the class is a namespace, or one of the user's own plain classes."""
    if issubclass(kind, argparse.Namespace | types.SimpleNamespace):
        return True
    if issubclass(kind, type | enum.Enum | torch.nn.Module) or any(base is Dataset for base in kind.__mro__):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ in ("__main__", "__mp_main__") or (isinstance(file, str) and is_user_file(file))


def _key_as_text(key: object) -> str:
    """Show a key only if it is a name. Any other may be a URL with a password in it."""
    return f".{key}" if type(key) is str and key.isidentifier() else f"[{as_text(key)}]"
