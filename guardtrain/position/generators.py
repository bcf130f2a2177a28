"""Reading and setting the random generators that decide a job's data and its dropout."""

import base64
import contextlib
import ctypes
import json
import random
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

States = dict[str, Any]  # by the generator's name
Encoded = dict[str, str]

_PARTS = ("sampler", "_sampler", "batch_sampler", "dataset", "collate_fn", "transform")
_COUNTER = re.compile(r"_?(epoch|current_epoch|seed)")  # as `set_epoch` leaves on a sampler
_MOST_ATTRIBUTES, _DEPTH = 200, 4
_MT19937_BYTES = 4 * (624 + 1)  # its words, and its place among them


class _Generator(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


class Generators:
    """Those of Python, NumPy and torch, and any that a loader, its sampler, its dataset or the model has as its own.

    Args:
        owners: By the names that their generators' names begin with.
    """

    def __init__(self, owners: Mapping[str, object], device: torch.device | None = None) -> None:
        self._all = {
            "python": _of_python(random),
            "numpy": _Generator(_NumpyReader(), np.random.set_state),
            "torch": _of_torch(torch.get_rng_state, torch.set_rng_state),
        }
        module = getattr(torch, device.type, None) if device else None
        if module is not None and hasattr(module, "get_rng_state"):
            read, write = partial(module.get_rng_state, device), partial(module.set_rng_state, device=device)
            self._all["device"] = _of_torch(read, write)
        for name, owner in owners.items():
            self._all.update(_own_generators(name, owner, _DEPTH))

    def read(self) -> States:
        return {name: each.read() for name, each in self._all.items()}

    def write(self, states: States) -> None:
        """A generator that is not among `states` is left as it is."""
        for name in states.keys() & self._all.keys():
            self._all[name].write(states[name])

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """What is drawn or set within is undone."""
        states = self.read()
        try:
            yield
        finally:
            self.write(states)


def encode(states: States) -> Encoded:
    """Equal states give one object, which a checkpoint then has once."""
    texts = {name: json.dumps(state, default=_as_list).encode() for name, state in states.items()}
    return {name: sys.intern(base64.b64encode(zlib.compress(text)).decode()) for name, text in texts.items()}


def decode(encoded: Encoded) -> States:
    return {name: json.loads(zlib.decompress(base64.b64decode(text))) for name, text in encoded.items()}


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, bytes) else value.tolist()


def _own_generators(path: str, owner: object, depth: int) -> Iterator[tuple[str, _Generator]]:
    is_module = issubclass(type(owner), torch.nn.Module)
    attributes = getattr(owner, "__dict__", {}) if not isinstance(owner, type) else {}
    for name, value in islice(attributes.items(), _MOST_ATTRIBUTES):
        kind, at = type(value), f"{path}.{name}"
        if kind is torch.Generator:
            yield at, _of_torch(value.get_state, value.set_state)
        elif kind is random.Random:
            yield at, _of_python(value)
        elif kind is np.random.RandomState:
            yield at, _of_numpy(value)
        elif kind is np.random.Generator:
            yield at, _of_attribute(value.bit_generator, "state")
        elif kind is int and not is_module and _COUNTER.fullmatch(name):
            yield at, _of_attribute(owner, name)
        elif name in _PARTS and depth:
            yield from _own_generators(at, value, depth - 1)


def _of_python(source: Any) -> _Generator:
    return _Generator(source.getstate, lambda state: source.setstate((state[0], tuple(state[1]), state[2])))


def _of_numpy(source: Any) -> _Generator:
    return _Generator(partial(source.get_state, legacy=False), source.set_state)


class _NumpyReader:
    """Of the global generator. Its `get_state` is slow, so is not called again while nothing has been drawn."""

    def __init__(self) -> None:
        self._words: bytes | None = None
        self._state: Any = None

    def __call__(self) -> Any:
        source = np.random.get_bit_generator()  # type: ignore[attr-defined]
        is_usual = type(source) is np.random.MT19937
        words = ctypes.string_at(source.ctypes.state_address, _MT19937_BYTES) if is_usual else None
        if words is None or words != self._words or self._state["has_gauss"]:  # a spare normal goes with no trace
            self._words, self._state = words, np.random.get_state(legacy=False)
        return self._state


def _of_torch(read: Callable[[], torch.Tensor], write: Callable[[torch.Tensor], object]) -> _Generator:
    return _Generator(
        lambda: read().numpy().tobytes(), lambda state: write(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    )


def _of_attribute(owner: object, name: str) -> _Generator:
    return _Generator(partial(getattr, owner, name), partial(object.__setattr__, owner, name))
