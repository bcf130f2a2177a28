"""Telling from a checkpoint's files how far it has come and whether it is whole. Nothing in them is executed.

Four layouts are read:

- one file that ends in ``.ckpt``;
- a folder of torch.distributed.checkpoint, with shards, their index, and Lightning's state beside them;
- a folder of DeepSpeed's, whose tag names a subfolder and is written last;
- a folder that the guard has named, with whatever a plain loop has saved in it.
"""

import contextlib
import pickle
import posixpath
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from guardtrain.checkpoint import archive
from guardtrain.checkpoint.state import COMPILE_STATE_KEY
from guardtrain.common.file_tree import list_files

OWN_NAME = re.compile(r"guard-step=(\d+)-[0-9a-f]{8}\.ckpt")
UNFINISHED = ".unfinished"  # a checkpoint is being written while a file has its name and this suffix
SHARD = ".distcp"
_SHARD_INDEX = ".metadata"
_BESIDE_SHARDS = "meta.pt"
_DEEPSPEED_TAG = "latest"
_DEEPSPEED_MODEL = "model_states.pt"
_DEEPSPEED_OPTIMIZER = "optim_states.pt"


class SavedStep(NamedTuple):
    """How far a checkpoint has come.

    Attributes:
        is_global: Whether the step is the checkpoint's own `global_step`, and not just in the guard's name for it.
    """

    step: int
    is_global: bool


class StoredCheckpoint(NamedTuple):
    """A checkpoint on an fsspec file system, which is a file or a folder.

    Attributes:
        state_files: The files that may have the checkpoint's step and the guard's state.
    """

    system: Any
    path: str
    state_files: tuple[str, ...]

    def saved_step(self) -> SavedStep | None:
        """Read how far the checkpoint has come. Return None if it cannot be resumed from."""
        is_readable = False
        for file in self.state_files:
            with contextlib.suppress(*archive.DAMAGE):
                step = _global_step_in(archive.read_contents(self.system, file))
                if step is not None:
                    return SavedStep(step, is_global=True)
                is_readable = True
        own_name = OWN_NAME.fullmatch(posixpath.basename(self.path))
        if is_readable and own_name:
            return SavedStep(int(own_name[1]), is_global=False)
        return None

    def job(self) -> str | None:
        """Read the name of the job that wrote the checkpoint, if that job had a guard."""
        return self.guard_state().get("job")

    def guard_state(self) -> dict[str, Any]:
        """Read the guard's state in the checkpoint, which is empty if it has none."""
        with contextlib.suppress(*archive.DAMAGE):
            match archive.read_contents(self.system, self.state_files[0]):
                case {"callbacks": dict(states)}:
                    for state in states.values():
                        if isinstance(state, dict) and COMPILE_STATE_KEY in state:
                            return state
        return {}

    def has_all_files(self) -> bool:
        """Tell whether no file of a sharded checkpoint is missing or cut short."""
        is_one_file = self.state_files == (self.path,)
        return is_one_file or missing_file(self.system, self.path) is None


def checkpoints_among(system: Any, files: Collection[str]) -> Iterator[StoredCheckpoint]:
    """Yield the checkpoints that these files make up, except those that are marked as unfinished."""
    known: dict[str, list[str]] = {}  # the state files of each checkpoint whose layout is known
    others: dict[str, list[str]] = {}  # the files of each other folder that the guard has named
    for file in sorted(files):
        folder, name = posixpath.split(file)
        above, subfolder = posixpath.split(folder)
        if name == _BESIDE_SHARDS and f"{folder}/{_SHARD_INDEX}" in files:
            known[folder] = [file]
        elif name.endswith(_DEEPSPEED_MODEL) and subfolder == "checkpoint" and f"{above}/{_DEEPSPEED_TAG}" in files:
            known.setdefault(above, [file])
        elif OWN_NAME.fullmatch(subfolder):
            if not name.endswith(SHARD):
                others.setdefault(folder, []).append(file)
        elif file.endswith(".ckpt"):
            known[file] = [file]
    for path, state_files in (others | known).items():
        if path + UNFINISHED not in files:
            yield StoredCheckpoint(system, path, tuple(state_files))


def missing_file(system: Any, path: str) -> str | None:
    """Return the name of a file that a sharded checkpoint lacks, or has cut short. It is slow with many shards."""
    sizes = list_files(system, path)
    missing = _missing_shard(system, sizes)
    if missing is None and f"{path}/{_DEEPSPEED_TAG}" in sizes:
        return _cut_deepspeed_file(system, sizes)
    return missing


def _missing_shard(system: Any, sizes: dict[str, int]) -> str | None:
    indexes = [file for file in sizes if file.endswith(_SHARD_INDEX)]  # one a rank, if torch used no collectives
    folders_with_shards = {posixpath.dirname(file) for file in sizes if file.endswith(SHARD)}
    if folders_with_shards - set(map(posixpath.dirname, indexes)):
        return _SHARD_INDEX
    for index in indexes:
        folder, index_name = posixpath.split(index)
        pickled = system.cat_file(index)
        contents = archive.load_inert(pickled)
        if contents is None and pickled.startswith(pickle.PROTO) and archive.is_cut(pickled):
            return index_name
        for name, end in _shard_ends(contents):
            if sizes.get(f"{folder}/{name}", -1) < end:
                return name
    return None


def _shard_ends(index: Any) -> list[tuple[str, int]]:
    """List each tensor's file, and where in it the tensor ends. An index of an unknown shape gives nothing."""
    try:
        places = (place.state for place in index.state["storage_data"].values())
        return [(place["relative_path"], place["offset"] + place["length"]) for place in places]
    except (AttributeError, KeyError, TypeError):
        return []


def _cut_deepspeed_file(system: Any, files: Collection[str]) -> str | None:
    for file in files:
        if file.endswith((_DEEPSPEED_MODEL, _DEEPSPEED_OPTIMIZER)) and not archive.is_whole(system, file):
            return posixpath.basename(file)
    return None


def _global_step_in(contents: object) -> int | None:
    """Return the `global_step` at the top of a checkpoint, or None if it has none, or has only weights."""
    if not isinstance(contents, dict):
        return None
    has_weights_only = "pytorch-lightning_version" in contents and "lr_schedulers" not in contents
    step = contents.get("global_step")
    return step if type(step) is int and not has_weights_only else None
