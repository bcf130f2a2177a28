"""Writing the body of a state file, and reading it back."""

import contextlib
import math
import pickle
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from guardtrain.common.file_tree import is_local, locate
from guardtrain.resume import state_files
from guardtrain.resume.state.baseline import Change, StartTokens
from guardtrain.resume.state.data_file import Spill
from guardtrain.resume.state.left_behind import Refuse
from guardtrain.resume.state.nodes import Nodes
from guardtrain.resume.state.pickling import Pickler, Sources, Targets, Unpickler

_OFFSET = struct.Struct("<Q")


class Facts(NamedTuple):
    """What a new process has to know before it changes anything. It is plain data.

    Attributes:
        start: The tokens of what the fit has not changed.
        names: The text that names the job's files and folders, with the one that it names, by its token.
        script_names: Such text in the script's own variables, by their function and name.
        files, loggers: The states of the script's files and of the Trainer's loggers.
        spill_above: If the file has more bytes of tensors and arrays, they are spilled as they are loaded.
    """

    start: StartTokens
    names: dict[str, tuple[Any, str]]
    script_names: dict[str, tuple[Any, str]]
    files: Any
    loggers: Any
    spill_above: float = math.inf


class Snapshot(NamedTuple):
    """The state of one rank's program.

    Attributes:
        changes: What takes a new process from its start to that state.
        undone_validation: What takes it back to before the validation run that was under way.
        at_pass_start: What takes the data back to how it was as the loaders began their current pass.
        loop: The framework's own state.
    """

    changes: list[Change]
    undone_validation: list[Change]
    at_pass_start: list[Change]
    loop: dict[str, Any]


def write(path: str, world_size: int, facts: Facts, snapshot: Snapshot, nodes: Nodes, sources: Sources) -> None:
    """Write a state file, with next to no memory. Raise `CannotSave` or pickle's own error if a value cannot be saved.

    The body has the bytes of tensors and arrays, then the pickles of the facts and the snapshot, then their offset.
    """
    with state_files.writing(path, world_size) as file, tempfile.TemporaryFile() as pickles:
        pickle.dump(facts._asdict(), pickles)
        pickler = Pickler(pickles, file, nodes, sources)
        changes = [(node, pickler.fields_to_save(node, fields)) for node, fields in snapshot.changes]
        undone = list(map(tuple, snapshot.undone_validation))
        at_pass_start = list(map(tuple, snapshot.at_pass_start))
        pickler.dump((changes, undone, at_pass_start, snapshot.loop))
        offset = file.tell()
        pickles.seek(0)
        shutil.copyfileobj(pickles, file)
        file.write(_OFFSET.pack(offset))


class SnapshotReader:
    """Reads a state file that is known to be this job's, since it is a pickle."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._data = np.asarray(np.memmap(file, np.uint8, "r"))
        end = state_files.body_end(len(self._data))
        (offset,) = _OFFSET.unpack(self._data[end - _OFFSET.size : end].tobytes())
        self._data = self._data[:offset]
        file.seek(offset)
        self.facts = Facts(**pickle.load(file))

    def load(
        self, nodes: Nodes, by_path: Mapping[str, Any], checkpoint: Any, refuse: Refuse, spill: Spill | None = None
    ) -> Snapshot:
        """Load the snapshot, whose references lead to the objects `by_path` and to the checkpoint's tensors."""
        is_too_big = len(self._data) > self.facts.spill_above
        targets = Targets(by_path, checkpoint, self._data, refuse, spill if is_too_big else None)
        changes, undone, at_pass_start, loop = Unpickler(self._file, nodes, targets).load()
        return Snapshot(_as_changes(changes), _as_changes(undone), _as_changes(at_pass_start), loop)


def _as_changes(pairs: list[tuple[Any, Any]]) -> list[Change]:
    return [Change(node, fields) for node, fields in pairs]


@contextlib.contextmanager
def reading(path: str) -> Iterator[SnapshotReader]:
    """Yield a reader of a state file. The file is mapped, so that its bytes take no memory before they are copied."""
    system, inner = locate(path)
    if is_local(system):
        with open(inner, "rb") as file:
            yield SnapshotReader(file)
        return
    with system.open(inner) as remote, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(remote, copy)
        copy.flush()
        yield SnapshotReader(copy)
