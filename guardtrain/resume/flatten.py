"""Flattening nested settings into named values that are the same in each process. None of the user's code is run."""

import argparse
import dataclasses
import datetime
import enum
import functools
import os
import sys
import types
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from guardtrain.resume.identity import hidden
from guardtrain.user_code import is_user_file

Leaf = tuple[str, object]

_DEPTH = 8
_LONGEST_NAMED = 256  # a longer container is one value
_LONGEST_NAMED_LIST = 16
_MOST_HASHED = 10_000
_LONGEST_TEXT = 100_000
_SHOWN_BY_STR = (os.PathLike, datetime.date, datetime.timedelta, complex, range, slice, torch.dtype)
_SHOWN_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)


def leaves(name: str, value: object, above: tuple[int, ...] = ()) -> Iterator[Leaf]:
    """Walk containers and objects that hold settings, and give each other value with its path."""
    parts = _parts_within(value, above)
    if not parts:
        yield name, value
    elif len(parts) > (_LONGEST_NAMED_LIST if isinstance(value, list | tuple) else _LONGEST_NAMED):
        yield name, digest_of(value)
    else:
        for key, part in parts:
            yield from leaves(name + key, part, (*above, id(value)))


def digest_of(value: object) -> str:
    """Digest a value with what is in it, up to a bound, since it may be a whole dataset."""
    return hidden(sorted(islice(_contents("", value, ()), _MOST_HASHED)))


def _contents(name: str, value: object, above: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    parts = _parts_within(value, above)
    yield name, str(len(value)) if parts and isinstance(value, dict | list | tuple) else as_text(value)
    for key, part in parts:
        yield from _contents(name + key, part, (*above, id(value)))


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


def _as_text(leaf: object) -> str:
    if isinstance(leaf, np.generic):
        leaf = leaf.item()
    if isinstance(leaf, enum.Enum):
        return hidden(leaf.name)
    if isinstance(leaf, int) and leaf.bit_length() > 64:
        return hidden(hex(leaf))
    if leaf is None or isinstance(leaf, int | float):
        return str(leaf)
    if isinstance(leaf, str | bytes):
        return hidden([len(leaf), leaf[: _LONGEST_TEXT if isinstance(leaf, str) else _LONGEST_NAMED]])
    if isinstance(leaf, _SHOWN_BY_STR):
        return hidden(str(leaf))
    if isinstance(leaf, types.FunctionType) and leaf.__name__ == "<lambda>":
        code = leaf.__code__
        return hidden([code.co_code, code.co_names, list(map(as_text, (*code.co_consts, *(leaf.__defaults__ or ()))))])
    if isinstance(leaf, _SHOWN_BY_NAME):
        return hidden(getattr(leaf, "__qualname__", None))
    if isinstance(leaf, torch.nn.Module):
        return hidden([_constructor_numbers(leaf), layers_digest(leaf)])
    if isinstance(leaf, set | frozenset):
        return hidden(sorted(map(as_text, leaf)) if len(leaf) <= _LONGEST_NAMED else len(leaf))
    return hidden(type(leaf).__qualname__)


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
    if isinstance(value, functools.partial):
        value = {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, dict):
        return [(_key_as_text(key), part) for key, part in islice(dict.items(value), _MOST_HASHED)]
    if isinstance(value, list | tuple):
        return [(f"[{at}]", part) for at, part in enumerate(islice(value, _MOST_HASHED))]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if _holds_settings(value):
        return [(f".{key}", part) for key, part in getattr(value, "__dict__", {}).items()]
    return []


def _holds_settings(value: object) -> bool:
    """Tell whether it is a namespace, or a plain object of one of the user's own classes."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return True
    if isinstance(value, type | enum.Enum | torch.nn.Module | Dataset | DataLoader):
        return False
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return module in ("__main__", "__mp_main__") or (isinstance(file, str) and is_user_file(file))


def _key_as_text(key: object) -> str:
    """Show a key only if it is a name. Any other may be a URL with a password in it."""
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{as_text(key)}]"
