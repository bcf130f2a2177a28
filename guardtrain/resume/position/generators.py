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
Encoded = dict[str, str]  # the same states as compressed text, which `weights_only` can load

GLOBAL_GENERATORS = ("entropy", "python", "numpy", "torch")

# The attributes in which a loader, a dataset or a model has its components.
_COMPONENTS = ("sampler", "_sampler", "batch_sampler", "dataset", "collate_fn", "transform")
_COLLECTIONS = tuple(f"{name}s" for name in _COMPONENTS)  # such as the `datasets` of a ConcatDataset
_COUNTER = re.compile(r"_?(epoch|current_epoch|seed)")  # as `set_epoch` leaves on a sampler
_MOST_ATTRIBUTES = 200  # An object with more of them is a table of data.
_MT19937_BYTES = 4 * (624 + 1)  # its words, and its place among them


class _Generator(NamedTuple):
    """The functions that read and set the state of one generator."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


class Generators:
    """The generators of Python, NumPy and torch, and any that an owner or its components have as an attribute.

    The components of a loader or a model are its samplers, datasets and transforms, and theirs in turn. A generator is
    named by its path, such as ``loader0.dataset.rng``. An epoch or a seed among those attributes counts as a generator.

    Args:
        owners: The loaders and models to look in, by the names with which their paths begin.
        device: The device whose default generator is included.
        with_numbers: Whether every number among the attributes counts too. In a worker, nothing else would keep it.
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
            read = partial(module.get_rng_state, device)
            write = partial(module.set_rng_state, device=device)
            self._all["device"] = _of_torch(read, write)
        self._with_numbers = with_numbers
        self.look_in(owners)

    def look_in(self, owners: Mapping[str, object]) -> None:
        """Take the generators that the owners have now, in place of any earlier ones of those names."""
        for name, owner in owners.items():
            self._all.update(_own_generators(name, owner, with_numbers=self._with_numbers))

    def read(self) -> States:
        """Return the state of each generator."""
        return {name: generator.read() for name, generator in self._all.items()}

    def write(self, states: States) -> None:
        """Set the generators that `states` names, and leave the others as they are."""
        for name in states.keys() & self._all.keys():
            self._all[name].write(states[name])

    @contextlib.contextmanager
    def kept(self, names: Collection[str] | None = None) -> Iterator[None]:
        """Undo what is drawn or set within this context. If `names` are given, put back only those generators."""
        states = {name: state for name, state in self.read().items() if names is None or name in names}
        try:
            yield
        finally:
            self.write({name: state for name, state in states.items() if not self._is_unchanged(name, state)})

    def _is_unchanged(self, name: str, state: Any) -> bool:
        """Tell whether a generator of torch's still has this state. A write to CUDA's reseeds cuDNN's RNN dropout."""
        return isinstance(state, bytes) and self._all[name].read() == state


def encode(states: States) -> Encoded:
    """Turn each state into compressed text. Equal states give one object, which a checkpoint then stores once."""
    texts = {name: json.dumps(state, default=_as_list).encode() for name, state in states.items()}
    return {name: sys.intern(base64.b64encode(zlib.compress(text)).decode()) for name, text in texts.items()}


def decode(encoded: Encoded) -> States:
    """Turn the result of `encode` into states that `Generators.write` takes."""
    return {name: json.loads(zlib.decompress(base64.b64decode(text))) for name, text in encoded.items()}


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, bytes) else value.tolist()


def _own_generators(root: str, owner: object, *, with_numbers: bool) -> Iterator[tuple[str, _Generator]]:
    """Yield each generator of the owner and its components once, with the path of attributes that leads to it."""
    seen = set[int]()
    for path, component in _components(root, owner):
        is_module = issubclass(type(component), torch.nn.Module)
        for name, value in _attributes(component):
            if not is_module and _is_counter(name, value, with_numbers=with_numbers):
                yield f"{path}.{name}", _of_attribute(component, name)
            elif id(value) not in seen and (generator := _as_generator(value)):
                seen.add(id(value))
                yield f"{path}.{name}", generator


def _is_counter(name: str, value: object, *, with_numbers: bool) -> bool:
    if with_numbers:
        return type(value) in (int, float)
    return type(value) is int and _COUNTER.fullmatch(name) is not None


def _components(root: str, owner: object) -> Iterator[tuple[str, object]]:
    """Yield the owner and each of its components once, with its path.

    A checkpoint knows a generator by its path. So a component that can be reached in several ways always gets the same
    path: the shortest along the attributes of `_COMPONENTS`, if there is such a path.
    """
    named = deque([(root, owner)])
    others = deque[tuple[str, object]]()
    seen = set[int]()
    while named or others:
        path, component = named.popleft() if named else others.popleft()
        if id(component) in seen:
            continue
        seen.add(id(component))
        yield path, component
        for name, value in _attributes(component):
            if name in _COMPONENTS:
                named.append((f"{path}.{name}", value))
            elif name in _COLLECTIONS:
                others.extend(_members(f"{path}.{name}", value))
            elif not issubclass(type(component), torch.nn.Module):  # This would keep data that a model replaces.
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
        members = value.values() if type(value) is dict else value
        for index, member in enumerate(members):
            yield f"{path}.{index}", member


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
        return _Generator(partial(value.get_state, legacy=False), value.set_state)
    if kind is np.random.Generator:
        return _of_attribute(value.bit_generator, "state")
    return None


def _of_python(source: Any) -> _Generator:
    def write(state: Any) -> None:
        version, words, spare_normal = state
        source.setstate((version, tuple(words), spare_normal))  # JSON has made a list of the words.

    return _Generator(source.getstate, write)


class _NumpyReader:
    """Reads NumPy's global generator. `get_state` is slow, so its result is used again until something is drawn."""

    def __init__(self) -> None:
        self._words: bytes | None = None
        self._state: Any = None

    def __call__(self) -> Any:
        source = np.random.get_bit_generator()  # type: ignore[attr-defined]
        is_usual = type(source) is np.random.MT19937
        words = ctypes.string_at(source.ctypes.state_address, _MT19937_BYTES) if is_usual else None
        # Drawing a spare normal number changes none of the words.
        if words is None or words != self._words or self._state["has_gauss"]:
            self._state = np.random.get_state(legacy=False)
            self._words = words
        return self._state


def _of_torch(read: Callable[[], torch.Tensor], write: Callable[[torch.Tensor], object]) -> _Generator:
    return _Generator(
        read=lambda: read().numpy().tobytes(),
        write=lambda state: write(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def _of_attribute(owner: object, name: str) -> _Generator:
    return _Generator(partial(getattr, owner, name), partial(object.__setattr__, owner, name))
