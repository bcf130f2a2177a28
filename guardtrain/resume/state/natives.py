"""The fields of objects whose state lies in native code, as far as that can be read."""

import array
import ctypes
import functools
import io
import pickle
import random
import re
import threading
import types
from typing import Any, NamedTuple

import numpy as np
import torch

from guardtrain.resume.state import kinds
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import Fields
from guardtrain.resume.state.tensors import BYTES

RANDOM_STATE = "<random state>"
POSITION = "<position>"  # in a file
UNSAVABLE = "<unsavable>"
_TEXT = "<text>"  # of a file in memory

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
CTYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
LABELS = (RANDOM_STATE, POSITION, UNSAVABLE, _TEXT, BYTES)
_POINTER_CODES = frozenset("PXOzZ&")  # in a buffer's format. An address means nothing in another process.
# A function that names one of these is taken to draw random numbers.
_DRAWS = re.compile("^(rand|default_rng$|rng$|(normal|uniform|shuffle|choice|permutation|multinomial|bernoulli)_?$)")
_HASHES = ("_hashlib", "_blake2", "_sha1", "_sha2", "_sha256", "_sha512", "_sha3", "_md5", "xxhash")


class Unsavable(NamedTuple):
    """The field of an object whose state cannot be saved. A save is refused if that state has changed.

    Attributes:
        sign: A value that changes with the state. With None, the state always counts as changed.
    """

    sign: object


def read(node: Any) -> Fields:
    """Return the fields of a native object. One of an unknown kind has none."""
    kind = type(node)
    if issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom):
        return {RANDOM_STATE: pickle.dumps(_random_state(node))}
    if issubclass(kind, bytearray | array.array):
        return {BYTES: Buffer(node)}
    if issubclass(kind, CTYPES) and not _POINTER_CODES & set(memoryview(node).format):
        return {BYTES: Buffer(node)}
    if kind is io.StringIO or kind is io.BytesIO:
        return {} if node.closed else {_TEXT: node.getvalue(), POSITION: node.tell()}
    if io.IOBase in kind.__mro__ or kind.__module__ == "_io":
        return _read_file(node)
    if kind.__module__ in _HASHES and hasattr(node, "hexdigest") and node.digest_size:
        return {UNSAVABLE: Unsavable(node.hexdigest())}
    if kind is threading.Event:
        return {"._flag": node.is_set()}
    if kind is functools._lru_cache_wrapper and _draws_at_random(node.__wrapped__):
        return {UNSAVABLE: Unsavable(node.cache_info().misses)}
    if kind.__module__ == "sqlite3" and kind.__name__ == "Connection":
        return _read_database(node)
    return {}


def write(node: Any, label: str, value: Any) -> None:
    """Set one of the fields that `read` gives."""
    if label == RANDOM_STATE:
        _set_random_state(node, pickle.loads(value))
    elif label == POSITION and type(value) is int:
        node.seek(value)
    elif label == _TEXT and type(value) in (str, bytes):
        position = node.tell()
        node.seek(0)
        node.truncate()
        node.write(value)
        node.seek(position)
    elif label == BYTES:
        _write_bytes(node, value)


def _draws_at_random(function: Any) -> bool:
    """Tell whether a cached function may give another value when a restart has it compute one again."""
    is_users = type(function) is types.FunctionType and kinds.is_users(function)
    return is_users and any(map(_DRAWS.search, kinds.names_in(function.__code__)))


def _read_file(file: Any) -> Fields:
    """Return the position in a file that is only read. One that is written is left to the file journal."""
    try:
        is_only_read = file.readable() and not file.writable()
        if not is_only_read or not file.seekable() or getattr(file, "name", "") == "<stdin>":
            return {}
    except (OSError, ValueError, AttributeError):  # It is closed, or is no file after all.
        return {}
    try:
        return {POSITION: file.tell()}
    except OSError:  # Text that is read with `next` has no position.
        return {UNSAVABLE: Unsavable(None)}


def _read_database(connection: Any) -> Fields:
    """Return the count of changes to a database in memory. One on a disk is left to the file journal."""
    try:
        is_in_memory = not connection.execute("pragma database_list").fetchone()[2]
        return {UNSAVABLE: Unsavable(connection.total_changes)} if is_in_memory else {}
    except Exception:  # It is closed, or is another thread's.
        return {}


def _write_bytes(node: Any, buffer: Buffer) -> None:
    if isinstance(node, bytearray):
        node[:] = b"".join(chunk.data for chunk in buffer.chunks())
    elif isinstance(node, array.array):
        node[:] = array.array(node.typecode, b"".join(chunk.data for chunk in buffer.chunks()))
    else:
        buffer.copy_into(node)


def _random_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _set_random_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state
