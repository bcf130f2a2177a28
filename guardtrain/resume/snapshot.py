"""Writing the body of a state file, and reading it back."""

import contextlib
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
from guardtrain.resume.state.left_behind import Refuse
from guardtrain.resume.state.nodes import Nodes
from guardtrain.resume.state.pickling import Pickler, Sources, Targets, Unpickler

_OFFSET = struct.Struct("<Q")


class Facts(NamedTuple):
    """What a new process has to know before it changes anything. It is plain data.

    Attributes:
        start: The tokens of what the fit has not changed.
        names: The text that names the job's files and folders, with the one that it names, by its token.
        script_names: The same for the script's own variables, by their function and name.
        files, loggers: The states of the script's files and of the Trainer's loggers.
    """

    start: StartTokens
    names: dict[str, tuple[Any, str]]
    script_names: dict[str, tuple[Any, str]]
    files: Any
    loggers: Any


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
    """Write it with next to no memory. Raise `CannotSave` or pickle's own error if some of it cannot be saved."""
    with state_files.writing(path, world_size) as file, tempfile.TemporaryFile() as pickles:
        pickle.dump(facts._asdict(), pickles)
        pickler = Pickler(pickles, file, nodes, sources)
        changes = [(node, pickler.fields_to_save(node, fields)) for node, fields in snapshot.changes]
        undone, at_pass_start = (list(map(tuple, part)) for part in snapshot[1:3])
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
        file.seek(*_OFFSET.unpack(self._data[end - _OFFSET.size : end].tobytes()))
        self.facts = Facts(**pickle.load(file))

    def load(self, nodes: Nodes, by_path: Mapping[str, Any], checkpoint: Any, refuse: Refuse) -> Snapshot:
        *parts, loop = Unpickler(self._file, nodes, Targets(by_path, checkpoint, self._data, refuse)).load()
        changes, undone, at_pass_start = ([Change(*change) for change in part] for part in parts)
        return Snapshot(changes, undone, at_pass_start, loop)


@contextlib.contextmanager
def reading(path: str) -> Iterator[SnapshotReader]:
    """Map the file, so that its bytes take no memory before they are copied to their places."""
    system, inner = locate(path)
    if is_local(system):
        with open(inner, "rb") as file:
            yield SnapshotReader(file)
        return
    with system.open(inner) as remote, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(remote, copy)
        copy.flush()
        yield SnapshotReader(copy)
