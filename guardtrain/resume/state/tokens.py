"""Short texts that are equal exactly if two fields are, in one process or in two."""

import contextlib
import enum
import hashlib
import pickle
import types
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from guardtrain.resume.state import kinds, tensors
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import MOST_ENTERED, Items
from guardtrain.resume.state.left_behind import LeftBehind
from guardtrain.resume.state.natives import Mark
from guardtrain.resume.state.nodes import Nodes, PickledState

NEW = "new"  # of what the baseline does not have. It is equal to nothing
UNKNOWN = "unknown"  # of what cannot be read
_NUMBER = "n"
_TEXT = "t"
_CHUNK = 1_000
_MOST_DEPTH = 20
_LEAST_ADDRESS = 1 << 20

PathOf = Callable[[int], str | None]  # names a node of the baseline by its id


class Tokens:
    """Makes the token of any value. A number can be read back from its token, and text never can."""

    def __init__(self, nodes: Nodes, path_of: PathOf) -> None:
        self._nodes = nodes
        self._path_of = path_of

    def of_fields(self, fields: Mapping[str, Any], *, is_entered: bool) -> dict[str, str]:
        return {label: self._of_field(value, is_entered) for label, value in fields.items()}

    def of_content(self, value: object) -> str:
        """Return a digest of all that is in a value, down to the nodes of the baseline."""
        return self._of_bulk([value])

    def _of_field(self, value: Any, is_entered: bool) -> str:
        kind = type(value)
        if kind is Buffer:
            return f"b{value.digest()}"
        if kind is PickledState or kind is tensors.Whole:
            return self._of_bulk([value])
        if kind is Mark and value.value is None:
            return NEW
        if kind is not Items:
            return self._of_value(value, 0)
        is_unordered = value.base is set
        if is_entered:
            return self._of_parts(value, 0, is_unordered=is_unordered)
        if is_unordered:
            return f"d{sum(int(_digest(self._of_value(member, 0)), 16) for member in value):x}"
        return self._of_bulk(value)

    def _of_value(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind is int and value > _LEAST_ADDRESS and (path := self._path_of(value)):
            return f"id@{path}"
        if kind is int or kind is float:
            return _NUMBER + (hex(value) if kind is int else value.hex())
        if value is None or kind is bool:
            return str(value)
        if kind is LeftBehind or depth > _MOST_DEPTH:
            return NEW
        if issubclass(kind, kinds.TEXTS):
            return _TEXT + _digest(_text_of(value))
        if path := self._path_of(id(value)):
            return f"@{path}"
        if self._nodes.is_constant(value):
            return self._of_bulk([value])
        if not self._nodes.is_composite(value):
            return NEW
        parts = kinds.parts_of(value)
        if len(parts) > MOST_ENTERED:
            return self._of_bulk(parts)
        return self._of_parts(parts, depth + 1, is_unordered=issubclass(kind, frozenset))

    def _of_parts(self, parts: Iterable[Any], depth: int, *, is_unordered: bool) -> str:
        tokens = [self._of_value(part, depth) for part in parts]
        if NEW in tokens:
            return NEW
        return "d" + _digest("\n".join(sorted(tokens) if is_unordered else tokens))

    def _of_bulk(self, members: Iterable[Any]) -> str:
        """Let pickle go through them, which it does without a call of Python's for plain data."""
        file = _Hashing()
        pickler = _DigestingPickler(file, self._nodes, self._path_of)
        rest = iter(members)
        try:
            while chunk := list(islice(rest, _CHUNK)):
                pickler.dump(chunk)
                pickler.clear_memo()
        except Exception:  # it is nested too deeply, or a library cannot give its state
            return UNKNOWN
        return "d" + file.hash.hexdigest()


def is_same(one: str, other: str) -> bool:
    """Compare tokens of two processes, one of which may have read only a sample of a file."""
    if one.endswith("+") or other.endswith("+"):
        return one.startswith(other) or other.startswith(one)
    return one == other


def is_text(token: str) -> bool:
    return token.startswith(_TEXT)


def number_in(token: str) -> float | None:
    if token in (str(True), str(False)):
        return token == str(True)
    if token == NEW or not token.startswith(_NUMBER):
        return None
    with contextlib.suppress(ValueError):
        return int(token[1:], 16)
    return float.fromhex(token[1:])


def _text_of(scalar: Any) -> str:
    """Write it out as the nearest class of Python's or a library's does, so that none of the user's code runs."""
    if issubclass(type(scalar), enum.Enum):
        return f"{type(scalar).__qualname__}.{scalar._name_}"
    base = next(base for base in type(scalar).__mro__ if not kinds.is_users(base))
    return str(base.__repr__(scalar))  # type: ignore[call-arg]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


class _Hashing:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=8)

    def write(self, data: Any) -> None:
        self.hash.update(data)


class _DigestingPickler(pickle.Pickler):
    """Writes what tells values apart. Its output is never loaded."""

    def __init__(self, file: _Hashing, nodes: Nodes, path_of: PathOf) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._nodes = nodes
        self._path_of = path_of
        self._is_in_a_pickled_state = False

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        # As its state, which is written once the value is in the memo, so that a cycle ends.
        return tuple, (), self._summary(value)

    def _summary(self, value: Any) -> Any:
        kind = type(value)
        if kind is Buffer:
            return value.digest()
        if kind is Items:
            return list(value)
        if kind is PickledState:
            self._is_in_a_pickled_state = True  # so its owner expects all of it to be pickled
            return [value.get()]
        if kind is tensors.Whole:
            return value.as_bytes()
        if kind is LeftBehind:
            return NEW
        if path := self._path_of(id(value)):
            return path
        if issubclass(kind, type) or kind is types.FunctionType:
            return f"{kinds.module_of(value)}.{value.__qualname__}"
        if self._nodes.is_constant(value):
            return _text_of(value)
        if self._nodes.is_composite(value):
            return list(kinds.parts_of(value))
        if issubclass(kind, torch.Tensor) and (data := tensors.data_of(value)) and not tensors.is_freed(*data):
            # Its own values alone, since it may be one of a million rows of one storage.
            values = tensors.view_of(*data).contiguous().view(-1).view(torch.uint8).clone()
            return [data[1].shape, Buffer(values.untyped_storage()).digest()]
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            return [value.shape, Buffer(value if tensors.is_contiguous(value) else value.copy()).digest()]
        if self._nodes.is_opaque(value) and self._is_in_a_pickled_state:
            return list(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[1:3])
        return self._nodes.read(value)
