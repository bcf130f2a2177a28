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
_SPARE_NORMAL = 2  # its index in the state of a `random.Random`


class _Generator(NamedTuple):
    """The functions that read and set the state of one generator.

    Attributes:
        copy: Takes a copy of the state, in the cheapest way. It may be called before every batch.
        state_of: Turns such a copy into what `write` takes.
    """

    copy: Callable[[], Any]
    write: Callable[[Any], object]
    state_of: Callable[[Any], Any] = lambda copy: copy

    def read(self) -> Any:
        """Return the present state."""
        return self.state_of(self.copy())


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
            "python": _of_python(random.getstate.__self__),  # type: ignore[attr-defined]
            "numpy": _Generator(_NumpyReader().read, np.random.set_state),
            "torch": _of_torch_generator(torch.default_generator),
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
        self._all = dict(self._all)  # what `read_later` has returned keeps the earlier ones
        for name, owner in owners.items():
            self._all.update(_own_generators(name, owner, with_numbers=self._with_numbers))
        self._copiers = [generator.copy for generator in self._all.values()]

    def read(self) -> States:
        """Return the state of each generator."""
        return self.read_later()()

    def read_later(self) -> Callable[[], States]:
        """Return a function that gives the states as they are now. This is cheap enough to do before every batch."""
        return partial(_states_of, self._all, [copy() for copy in self._copiers])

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


def _states_of(generators: Mapping[str, _Generator], copies: list[Any]) -> States:
    pairs = zip(generators.items(), copies, strict=True)
    return {name: generator.state_of(copy) for (name, generator), copy in pairs}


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
        return _of_torch_generator(value)
    if kind is random.Random:
        return _of_python(value)
    if kind is np.random.RandomState:
        return _Generator(partial(value.get_state, legacy=False), value.set_state)
    if kind is np.random.Generator:
        return _of_attribute(value.bit_generator, "state")
    return None


def _memory_at(address: int, size: int) -> memoryview:
    """Return a view of memory, by which to see cheaply that a state has not changed. Keep its owner alive."""
    return memoryview((ctypes.c_char * size).from_address(address))


def _fields_of(native: object, kind: type) -> memoryview:
    """Return a view of the fields that a class written in C keeps within an object."""
    header = object.__basicsize__  # it holds the reference count, which changes
    return _memory_at(id(native) + header, kind.__basicsize__ - header)


class _PythonReader:
    """Reads a `random.Random`. `getstate` is slow, so its result is used again until the generator changes."""

    def __init__(self, source: random.Random) -> None:
        self._source: Any = source
        self._fields = _fields_of(source, random.Random.__bases__[0])
        self._seen = bytearray()
        self._state: Any = None

    def read(self) -> Any:
        if self._seen != self._fields or self._source.gauss_next != self._state[_SPARE_NORMAL]:
            self._seen[:] = self._fields
            self._state = self._source.getstate()
        return self._state


def _of_python(source: random.Random) -> _Generator:
    def write(state: Any) -> None:
        version, words, spare_normal = state
        source.setstate((version, tuple(words), spare_normal))  # JSON has made a list of the words.

    return _Generator(_PythonReader(source).read, write)


class _NumpyReader:
    """Reads NumPy's global generator. `get_state` is slow, so its result is used again until the generator changes."""

    def __init__(self) -> None:
        source = np.random.get_state.__self__  # type: ignore[attr-defined]
        # They hold the spare normal number, and the address of the bit generator, which has the rest of the state.
        self._fields = _fields_of(source, np.random.RandomState)
        self._seen_fields = bytearray()
        self._bit_generator: Any = None
        self._words: Any = None  # None, unless the bit generator is the usual one
        self._seen_words = bytearray()
        self._state: Any = None

    def read(self) -> Any:
        if self._seen_fields != self._fields:
            self._seen_fields[:] = self._fields
            self._find_words()
        elif self._seen_words == self._words:
            return self._state
        self._seen_words[:] = self._words or b""
        self._state = np.random.get_state(legacy=False)
        return self._state

    def _find_words(self) -> None:
        self._bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        is_usual = type(self._bit_generator) is np.random.MT19937
        self._words = _memory_at(self._bit_generator.ctypes.state_address, _MT19937_BYTES) if is_usual else None


def _of_torch_generator(source: torch.Generator) -> _Generator:
    as_tensor = _of_torch(source.get_state, source.set_state)
    if source.device.type != "cpu":
        return as_tensor
    # A clone takes a fraction of the time of a tensor.
    return as_tensor._replace(copy=source.clone_state, state_of=lambda clone: _as_bytes(clone.get_state()))


def _of_torch(read: Callable[[], torch.Tensor], write: Callable[[torch.Tensor], object]) -> _Generator:
    return _Generator(
        copy=lambda: _as_bytes(read()),
        write=lambda state: write(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def _as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _of_attribute(owner: object, name: str) -> _Generator:
    return _Generator(partial(getattr, owner, name), partial(object.__setattr__, owner, name))
