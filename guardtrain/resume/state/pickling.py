"""Writing changes as a pickle, with the bytes of tensors and arrays beside it, and reading them back.

The pickle differs from an ordinary one in four ways:

- A node of the baseline is written as its path, and loaded as the new process's node with that path.
- Bytes go to the data file and are written as an offset, unless the checkpoint has them already.
- A node that the fit has made is rebuilt empty and then given its fields, so that none of its class's code runs. Only
  a class with native state or its own way of pickling is asked to reduce itself.
- What cannot be saved, and the older members of a leak, are loaded as `LeftBehind`.
"""

import io
import logging
import pickle
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from guardtrain.resume.state import containers, kinds, reducing, tensors
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import Fields, Items
from guardtrain.resume.state.data_file import DataReader, DataWriter, Spill
from guardtrain.resume.state.leaks import Leak
from guardtrain.resume.state.left_behind import LeftBehind, Refuse, reason_of
from guardtrain.resume.state.natives import UNSAVABLE
from guardtrain.resume.state.nodes import CLASS, Nodes, PickledState
from guardtrain.resume.state.reducing import Reduced
from guardtrain.resume.state.walk import Walk, readable

Key = tuple[Any, ...]  # the keys and indexes that lead to a tensor in a checkpoint

# A class with one of these methods has its own way of pickling.
_OWN_WAYS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_MACHINERY_THAT_PICKLES = (logging.Logger, io.StringIO, io.BytesIO)
_GRAPH = "a backward pass goes through a graph from before the restart, which is not saved. Detach what you keep."


class CannotSave(Exception):
    """The program has state that cannot be saved, and that a resumed fit would need."""


class Sources(NamedTuple):
    """What a pickle may refer to, in place of having a copy.

    Attributes:
        walk: The program as it is now.
        paths: The paths of the baseline's nodes, by their ids.
        in_checkpoint: Where the checkpoint has a storage, by its id.
        leaks: The containers whose older members are left behind.
        replayed: The ids of iterators that a replay of the data makes again.
    """

    walk: Walk
    paths: Mapping[int, str]
    in_checkpoint: Mapping[int, Key]
    leaks: Collection[Leak] = ()
    replayed: Collection[int] = ()


class Targets(NamedTuple):
    """What the references in a pickle lead to, in the process that loads it.

    Attributes:
        nodes: The nodes of its baseline, by their paths.
        data: All that the `Pickler` wrote to its data file.
        spill: What its tensors and arrays are given to, if they would not fit in memory.
    """

    nodes: Mapping[str, Any]
    checkpoint: Any
    data: np.ndarray
    refuse: Refuse
    spill: Spill | None = None


class _Call:
    """A value that is pickled as a call, and loaded as its result. Its arguments are those of a `__reduce__`."""

    def __init__(self, *reduced: Any) -> None:
        self.reduced = reduced


class Pickler(pickle.Pickler):
    """Pickles objects of the running program. The bytes of tensors and arrays go straight to `data`."""

    def __init__(self, file: IO[bytes], data: IO[bytes], nodes: Nodes, sources: Sources) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._data = DataWriter(data, lambda key: key in sources.in_checkpoint or key in sources.paths)
        self._nodes = nodes
        self._sources = sources
        self._leaks = {id(leak.container): leak for leak in sources.leaks}
        self._substitutes: dict[int, _Call] = {}  # for leaks, by id, so that each is loaded as one object

    def persistent_id(self, value: Any) -> Any:
        """Return a path for a node of the baseline, an offset for bytes, and a `_Call` for what is rewritten."""
        kind = type(value)
        if kind is str or kind is float:
            return None
        if kind is int:  # A dict may have the ids of objects for its keys.
            visit = self._sources.walk.visits.get(value) if value > kinds.LEAST_ADDRESS else None
            return None if visit is None else _Call(_address_of, (visit.node,))
        if kind is Buffer:
            return self._write(value)
        path = self._sources.paths.get(id(value))
        if path is not None:
            return path
        if kind is torch.Tensor or kind is np.ndarray:
            return self._data.add_plain(value)
        if (kind is list or kind is dict) and id(value) in self._leaks:  # These never reach `reducer_override`.
            if id(value) not in self._substitutes:
                self._substitutes[id(value)] = _Call(*self._by_fields(value, (kind, ())))
            return self._substitutes[id(value)]
        return None

    def reducer_override(self, value: Any) -> Any:
        """Return how to rebuild the value, as `__reduce__` would, or `NotImplemented` to leave that to pickle."""
        kind = type(value)
        if kind is _Call:
            return value.reduced
        if kind is LeftBehind:
            return _stand_in, (reason_of(value),)
        if kind is Items:
            members = _Call(list, (), None, self._members(value))  # Pickle takes them from the iterator in batches.
            return Items, (members,)
        if kind is PickledState:
            return _loaded_state, (value.get(),)
        if kind is torch.UntypedStorage:
            return reducing.reduce_storage(value)
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(value)
        if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject:
            return reducing.reduce_array(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        if self._nodes.is_constant(value):
            return NotImplemented
        if kind is types.CellType:
            return self._by_fields(value, (reducing.make_cell, ()))
        try:
            return reducing.reduce_other(value) or self._reduce_object(value)
        except RecursionError:
            raise
        except Exception:  # Its class refuses to be pickled.
            return self._leave_behind(value)

    def _write(self, buffer: Buffer) -> Any:
        key = self._sources.in_checkpoint.get(id(buffer.owner))
        if key is not None:
            return _Call(_in_checkpoint, (key, buffer.size))
        return self._data.add_bytes(buffer)

    def _members(self, items: Items) -> Iterator[Any]:
        """Return an iterator over a container's members, with one stand-in for all those that are left behind."""
        leak = self._leaks.get(id(items.container))
        if leak is None:
            return iter(items)
        stand_in = _Call(_stand_in, (leak.reason,))
        if not issubclass(items.base, dict):
            return (stand_in if index < leak.left else member for index, member in enumerate(items))
        values_left = range(1, 2 * leak.left, 2)  # Keys and values take turns, and all keys stay.
        return (stand_in if index in values_left else member for index, member in enumerate(items))

    def fields_to_save(self, node: Any, fields: Fields) -> Fields:
        """Return the fields as they are to be pickled. A leak gets one for all its members, of which some stay behind.

        Raises:
            CannotSave: If native state has changed that cannot be read.
        """
        if UNSAVABLE in fields and id(node) not in self._sources.replayed:
            raise CannotSave(f"{self._describe(node)} has changed, and cannot be saved. Keep plain data in its place.")
        if id(node) not in self._leaks:
            return fields
        others = {label: value for label, value in fields.items() if not containers.is_content(label)}
        return {**others, containers.ITEMS: Items(node)}

    def _by_fields(self, node: Any, empty: Reduced, without: Collection[str] = ()) -> Reduced:
        """Reduce a node to the call `empty`, which makes it without content, and the fields that it then gets."""
        fields = self.fields_to_save(node, self._nodes.read(node))
        kept = {label: value for label, value in fields.items() if label != CLASS and label not in without}
        return _with_fields(empty, kept)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Reduced:
        fields = self._nodes.read(tensor)
        data = fields.get(tensors.DATA)
        if data is None:  # Its values are the framework's to save.
            return self._leave_behind(tensor)
        if _is_only_values(fields):
            return tensors.view_of, data
        empty = (reducing.make_tensor, (data, type(tensor)))
        if tensors.GRADIENT not in fields:  # It is no leaf.
            return reducing.without_graph, (_Call(*empty), _Call(_stand_in, (_GRAPH,)))
        return self._by_fields(tensor, empty, without=[tensors.DATA])

    def _reduce_definition(self, value: Any) -> Any:
        """Reduce a function or a class. Only one that another process cannot import is written out."""
        if kinds.is_importable(value) or self._nodes.is_constant(value):
            return NotImplemented
        if type(value) is types.FunctionType:
            return self._by_fields(value, reducing.reduce_function(value))
        if kinds.is_native(value) and not any(map(kinds.is_native, value.__bases__)):
            return NotImplemented  # It is an extension's class, which pickle may know better.
        members = vars(value).items()
        attributes = {f".{name}": member for name, member in members if not name.startswith(("__", "_abc"))}
        methods = {f".{name}": member for name, member in members if type(member) is types.FunctionType}
        return _with_fields(reducing.reduce_class(value), attributes | methods)

    def _reduce_object(self, value: Any) -> Any:
        kind = type(value)
        if self._nodes.is_machinery(value) and not issubclass(kind, _MACHINERY_THAT_PICKLES):
            return self._leave_behind(value)
        if kind is deque:
            return self._by_fields(value, (deque, ((), value.maxlen)))
        base = containers.base_of(kind)
        if base is not deque and not self._nodes.is_composite(value) and _has_only_fields(kind):
            return self._by_fields(value, (reducing.make_instance, (kind, _native_base(kind))))
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    def _describe(self, value: Any) -> str:
        """Name a value for a message, by its path if it has one."""
        walk = self._sources.walk
        path = None
        if id(value) in walk.visits:
            path = walk.visits[id(value)].path
        elif id(value) in walk.iterators:
            _, path = walk.iterators[id(value)]
        name = type(value).__name__
        return f"{readable(path)} (a {name})" if path else f"a {name}"

    def _leave_behind(self, value: Any) -> Reduced:
        """Reduce a value to a stand-in. Raise `CannotSave` for an iterator, which the fit is sure to use again."""
        what = self._describe(value)
        is_iterator = hasattr(type(value), "__next__") and not self._nodes.is_machinery(value)
        if is_iterator and id(value) not in self._sources.replayed:
            advice = "Keep an index in its place, or give its loader to the Trainer"
            raise CannotSave(f"{what} is partly consumed, and cannot be saved. {advice}.")
        return _stand_in, (f"{what} is used, but it could not be saved. Create it where it is used.",)


class Unpickler(pickle.Unpickler):
    """Loads what a `Pickler` wrote. A node that this process lacks is loaded as a stand-in."""

    def __init__(self, file: IO[bytes], nodes: Nodes, targets: Targets) -> None:
        super().__init__(file)
        self._targets = targets
        self._data = DataReader(targets.data, targets.spill)
        self._with_context: dict[str, Callable[..., Any]] = {
            _stand_in.__name__: partial(LeftBehind, refuse=targets.refuse),
            _in_checkpoint.__name__: partial(_from_checkpoint, targets.checkpoint),
            _write_fields.__name__: nodes.write,
        }

    def find_class(self, module: str, name: str) -> Any:
        """Return what a name in the pickle means. For a placeholder, that is a function with this load's context."""
        if module == __name__ and name in self._with_context:
            return self._with_context[name]
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        """Resolve what `Pickler.persistent_id` returned. A `_Call` has been made by now, so this gets its result."""
        if type(reference) is _Address:
            return int(reference)
        if type(reference) is int:
            return self._data.read(reference)
        if type(reference) is not str:
            return reference
        if reference in self._targets.nodes:
            return self._targets.nodes[reference]
        return LeftBehind(f"{readable(reference)} is used, but the script no longer makes it.", self._targets.refuse)


def _from_checkpoint(checkpoint: Any, key: Key, size: int) -> Buffer:
    found = checkpoint
    for step in key:
        found = found[step]
    if found.nbytes != size or found.untyped_storage().nbytes() != size:
        raise ValueError(f"the checkpoint's {key} differs from what the fit saved")
    return Buffer(found.untyped_storage())


class _Address(int):
    """The id of a node, which is not to be taken for an offset."""


def _address_of(node: object) -> _Address:
    return _Address(id(node))


def _with_fields(empty: Reduced, fields: Fields) -> Reduced:
    """Extend a reduction such that the object gets these fields once it has been made."""
    make, arguments = empty
    return make, arguments, fields or None, None, None, _write_fields


def _is_only_values(fields: Fields) -> bool:
    """Tell whether a tensor with these fields is no more than a view of a storage."""
    if fields.keys() != {CLASS, tensors.DATA, tensors.REQUIRES_GRAD, tensors.GRADIENT}:
        return False
    is_in_autograd = fields[tensors.REQUIRES_GRAD] or fields[tensors.GRADIENT] is not None
    return fields[CLASS] is torch.Tensor and tensors.storage_in(fields) is not None and not is_in_autograd


def _has_only_fields(kind: type) -> bool:
    """Tell whether an object of this class can be rebuilt from its fields alone."""
    base = _native_base(kind)
    if base is not object and containers.base_of(base) is None:
        return False
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer | torch.utils.data.DataLoader):
        return True  # Their own pickles leave some attributes out.
    own = (ancestor for ancestor in kind.__mro__ if ancestor not in base.__mro__)
    return not any(name in vars(ancestor) for ancestor in own for name in _OWN_WAYS)


def _native_base(kind: type) -> type:
    return next((base for base in kind.__mro__ if kinds.has_own_struct(base)), object)


def _loaded_state(state: Any) -> PickledState:
    return PickledState(lambda: state)


# These are placeholders. A pickle names them, and `Unpickler.find_class` gives the real functions.


def _stand_in(reason: str) -> Any:
    """Make a `LeftBehind` that refuses with this reason."""


def _in_checkpoint(key: Key, size: int) -> Any:
    """Return the bytes of a tensor in the checkpoint."""


def _write_fields(node: object, fields: Fields) -> None:
    """Write the fields into the node."""
