"""Tokens: short texts that are equal exactly if two fields are, in one process or in two.

A token begins with what it stands for:

    n     a number, in hexadecimal, which can be read back
    t     a digest of text, which cannot, since the text may be a secret
    @     the path of a node of the baseline, whose own fields have tokens of their own
    id@   the `id` of such a node
    b     the digest of a `Buffer`
    d     a digest of several values

None, True and False stand for themselves.
"""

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
from guardtrain.resume.state.buffers import AFTER_SAMPLE, Buffer
from guardtrain.resume.state.containers import MOST_ENTERED, Items
from guardtrain.resume.state.left_behind import LeftBehind
from guardtrain.resume.state.natives import Unsavable
from guardtrain.resume.state.nodes import Nodes, PickledState

NEW = "new"  # the token of a node that the baseline lacks. A field with it always counts as changed.
UNKNOWN = "unknown"  # the token of a value that cannot be read
_NUMBER = "n"
_TEXT = "t"
_CHUNK = 1_000  # So many members are pickled at once, since a pickler remembers all that it has been given.
_MOST_DEPTH = 20  # of composites within composites. An iterator may hold itself.

PathOf = Callable[[int], str | None]  # names a node of the baseline by its id


class Tokens:
    """Makes the token of any value."""

    def __init__(self, nodes: Nodes, path_of: PathOf) -> None:
        self._nodes = nodes
        self._path_of = path_of

    def of_fields(self, fields: Mapping[str, Any], *, is_entered: bool) -> dict[str, str]:
        """Return the token of each field. `is_entered` says whether the walk has visited the node's members too."""
        return {label: self._of_field(value, is_entered=is_entered) for label, value in fields.items()}

    def of_content(self, value: object) -> str:
        """Return a digest of all that is in a value, down to the nodes of the baseline."""
        return self._of_bulk([value])

    def _of_field(self, value: Any, *, is_entered: bool) -> str:
        kind = type(value)
        if kind is Buffer:
            return f"b{value.digest()}"
        if kind is PickledState or kind is tensors.OpaqueValues:
            return self._of_bulk([value])
        if kind is Unsavable and value.sign is None:
            return NEW
        if kind is not Items:
            return self._of_value(value, depth=0)
        is_unordered = value.base is set
        if is_entered:
            return self._of_members(value, depth=0, is_unordered=is_unordered)
        if is_unordered:
            # A sum does not depend on the order, and needs no list of all the tokens.
            total = sum(int(_digest(self._of_value(member, depth=0)), 16) for member in value)
            return f"d{total:x}"
        return self._of_bulk(value)

    def _of_value(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind is int and value > kinds.LEAST_ADDRESS and (path := self._path_of(value)):
            return f"id@{path}"
        if kind is int:
            return _NUMBER + hex(value)
        if kind is float:
            return _NUMBER + float.hex(value)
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
        components = kinds.components_of(value)
        if len(components) > MOST_ENTERED:
            return self._of_bulk(components)
        return self._of_members(components, depth + 1, is_unordered=issubclass(kind, frozenset))

    def _of_members(self, members: Iterable[Any], depth: int, *, is_unordered: bool) -> str:
        tokens = [self._of_value(member, depth) for member in members]
        if NEW in tokens:
            return NEW
        if is_unordered:
            tokens.sort()
        return "d" + _digest("\n".join(tokens))

    def _of_bulk(self, members: Iterable[Any]) -> str:
        """Return a digest of the members' pickle. For plain data, pickle is far faster than a loop in Python."""
        file = _Hashing()
        pickler = _DigestingPickler(file, self._nodes, self._path_of)
        rest = iter(members)
        try:
            while chunk := list(islice(rest, _CHUNK)):
                pickler.dump(chunk)
                pickler.clear_memo()
        except Exception:  # It is nested too deeply, or a library cannot give its state.
            return UNKNOWN
        return "d" + file.hash.hexdigest()


def is_same(one: str, other: str) -> bool:
    """Compare tokens of two processes, one of which may have read only a sample of a file."""
    if one.endswith(AFTER_SAMPLE) or other.endswith(AFTER_SAMPLE):
        return one.startswith(other) or other.startswith(one)
    return one == other


def is_text(token: str) -> bool:
    """Tell whether the token stands for text, a path, a date or the like."""
    return token.startswith(_TEXT)


def number_in(token: str) -> float | None:
    """Return the number or the flag that the token stands for, or None if it stands for anything else."""
    if token in (str(True), str(False)):
        return token == str(True)
    if token == NEW or not token.startswith(_NUMBER):
        return None
    with contextlib.suppress(ValueError):
        return int(token[1:], 16)
    return float.fromhex(token[1:])


def _text_of(scalar: Any) -> str:
    """Return the `repr` that the scalar's nearest library class gives, so that none of the user's code runs."""
    if issubclass(type(scalar), enum.Enum):
        return f"{type(scalar).__qualname__}.{scalar._name_}"
    base = next(base for base in type(scalar).__mro__ if not kinds.is_users(base))
    return str(base.__repr__(scalar))  # type: ignore[call-arg]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


class _Hashing:
    """A file that keeps only a hash of what is written to it."""

    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=8)

    def write(self, data: Any) -> None:
        self.hash.update(data)


class _DigestingPickler(pickle.Pickler):
    """A pickler that writes only what tells values apart. Its output is hashed, and never loaded."""

    def __init__(self, file: _Hashing, nodes: Nodes, path_of: PathOf) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._nodes = nodes
        self._path_of = path_of
        self._is_in_a_pickled_state = False

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        # The summary goes in as the state. That is written once the value is in the memo, so a cycle ends.
        return tuple, (), self._summary(value)

    def _summary(self, value: Any) -> Any:
        """Return simpler data that differs exactly if the value does."""
        kind = type(value)
        if kind is Buffer:
            return value.digest()
        if kind is Items:
            return list(value)
        if kind is PickledState:
            self._is_in_a_pickled_state = True  # Its owner expects all that is in it to be pickled.
            return [value.get()]
        if kind is tensors.OpaqueValues:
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
            return list(kinds.components_of(value))
        if issubclass(kind, torch.Tensor) and (data := tensors.data_of(value)) and not tensors.is_freed(*data):
            return _tensor_summary(*data)
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            return [value.shape, Buffer(value if tensors.is_contiguous(value) else value.copy()).digest()]
        if self._nodes.is_opaque(value) and self._is_in_a_pickled_state:
            return list(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[1:3])
        return self._nodes.read(value)


def _tensor_summary(storage: torch.UntypedStorage, layout: tensors.TensorLayout) -> list[object]:
    """Return a tensor's shape and a digest of its own values alone. It may be one of a million rows of its storage."""
    values = tensors.view_of(storage, layout).contiguous().view(-1).view(torch.uint8).clone()
    return [layout.shape, Buffer(values.untyped_storage()).digest()]
