"""Reading and setting the random generators that decide a job's data and its dropout."""

import base64
import contextlib
import ctypes
import json
import random
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from guardtrain.resume.attempt import current

States = dict[str, Any]  # by the generator's name
Encoded = dict[str, str]

GLOBAL_GENERATORS = ("entropy", "python", "numpy", "torch")

_PARTS = ("sampler", "_sampler", "batch_sampler", "dataset", "collate_fn", "transform")
_COLLECTIONS = tuple(f"{name}s" for name in _PARTS)  # such as the `datasets` of a ConcatDataset
_COUNTER = re.compile(r"_?(epoch|current_epoch|seed)")  # as `set_epoch` leaves on a sampler
_MOST_ATTRIBUTES = 200
_MT19937_BYTES = 4 * (624 + 1)  # its words, and its place among them


class _Generator(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


class Generators:
    """The generators of Python, NumPy and torch, and any that an owner or one of its parts has as an attribute.

    The parts of a loader or a model are its samplers, datasets and transforms, and theirs in turn.

    Args:
        owners: By the names that their generators' names begin with.
        with_numbers: Whether every number among those attributes counts as one, since nothing else would keep it.
    """

    def __init__(
        self, owners: Mapping[str, object], device: torch.device | None = None, *, with_numbers: bool = False
    ) -> None:
        self._all = {
            "entropy": _Generator(current.entropy_state, current.set_entropy_state),
            "python": _of_python(random),
            "numpy": _Generator(_NumpyReader(), np.random.set_state),
            "torch": _of_torch(torch.get_rng_state, torch.set_rng_state),
        }
        module = getattr(torch, device.type, None) if device else None
        if module is not None and hasattr(module, "get_rng_state"):
            read, write = partial(module.get_rng_state, device), partial(module.set_rng_state, device=device)
            self._all["device"] = _of_torch(read, write)
        self._with_numbers = with_numbers
        self.look_in(owners)

    def look_in(self, owners: Mapping[str, object]) -> None:
        """Take the generators that the owners have now, in place of any earlier ones of those names."""
        for name, owner in owners.items():
            self._all.update(_own_generators(name, owner, self._with_numbers))

    def read(self) -> States:
        return {name: each.read() for name, each in self._all.items()}

    def write(self, states: States) -> None:
        """A generator that is not among `states` is left as it is."""
        for name in states.keys() & self._all.keys():
            self._all[name].write(states[name])

    @contextlib.contextmanager
    def kept(self, names: Collection[str] | None = None) -> Iterator[None]:
        """Undo what is drawn or set within. If `names` are given, only those generators are put back."""
        states = {name: state for name, state in self.read().items() if names is None or name in names}
        try:
            yield
        finally:
            self.write({name: state for name, state in states.items() if not self._is_unchanged(name, state)})

    def _is_unchanged(self, name: str, state: Any) -> bool:
        """Tell this of torch's generators, since any write to CUDA's makes cuDNN seed its RNN dropout anew."""
        return isinstance(state, bytes) and self._all[name].read() == state


def encode(states: States) -> Encoded:
    """Equal states give one object, which a checkpoint then has once."""
    texts = {name: json.dumps(state, default=_as_list).encode() for name, state in states.items()}
    return {name: sys.intern(base64.b64encode(zlib.compress(text)).decode()) for name, text in texts.items()}


def decode(encoded: Encoded) -> States:
    return {name: json.loads(zlib.decompress(base64.b64decode(text))) for name, text in encoded.items()}


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, bytes) else value.tolist()


def _own_generators(root: str, owner: object, with_numbers: bool) -> Iterator[tuple[str, _Generator]]:
    """Yield each generator of the owner and its parts once, with the path of attributes that leads to it."""
    seen = set[int]()
    for path, part in _parts(root, owner):
        is_module = issubclass(type(part), torch.nn.Module)
        for name, value in _attributes(part):
            is_counter = (
                type(value) in (int, float) if with_numbers else type(value) is int and _COUNTER.fullmatch(name)
            )
            if is_counter and not is_module:
                yield f"{path}.{name}", _of_attribute(part, name)
            elif id(value) not in seen and (generator := _as_generator(value)):
                seen.add(id(value))
                yield f"{path}.{name}", generator


def _parts(root: str, owner: object) -> Iterator[tuple[str, object]]:
    """Yield the owner and each of its parts once, with its path.

    A checkpoint knows a generator by its path. So a part that can be reached in several ways always gets the same one:
    the shortest along the attributes of `_PARTS`, if there is such a path.
    """
    named, others = deque([(root, owner)]), deque[tuple[str, object]]()
    seen = set[int]()
    while named or others:
        path, part = (named or others).popleft()
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield path, part
        for name, value in _attributes(part):
            if name in _PARTS:
                named.append((f"{path}.{name}", value))
            elif name in _COLLECTIONS:
                others.extend(_members(f"{path}.{name}", value))
            elif not issubclass(type(part), torch.nn.Module):  # a model may replace its data, which this would keep
                others.extend(_datasets_and_samplers(f"{path}.{name}", value))


def _datasets_and_samplers(path: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield the value if it is a dataset or a sampler, or its members if the first of them is one."""
    if issubclass(type(value), Dataset | Sampler):
        yield path, value
        return
    _, first = next(_members(path, value), (None, None))
    if issubclass(type(first), Dataset | Sampler):
        yield from _members(path, value)


def _members(path: str, value: Any) -> Iterator[tuple[str, object]]:
    """Yield the members of a list, a tuple or a dict. Any other iterable might be used up by that."""
    if type(value) in (list, tuple, dict):
        for at, member in enumerate(value.values() if type(value) is dict else value):
            yield f"{path}.{at}", member


def _attributes(owner: object) -> list[tuple[str, Any]]:
    attributes = {} if isinstance(owner, type) else getattr(owner, "__dict__", {})
    return list(islice(attributes.items(), _MOST_ATTRIBUTES))


def _as_generator(value: Any) -> _Generator | None:
    kind = type(value)
    if kind is torch.Generator:
        return _of_torch(value.get_state, value.set_state)
    if kind is random.Random:
        return _of_python(value)
    if kind is np.random.RandomState:
        return _of_numpy(value)
    if kind is np.random.Generator:
        return _of_attribute(value.bit_generator, "state")
    return None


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
