"""Telling from a checkpoint's files how far it has come and whether it is whole. Nothing in them is executed."""

import contextlib
import pickle
import posixpath
import re
import zipfile
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from guardtrain.checkpoint import archive
from guardtrain.checkpoint.inert import is_cut, load_inert
from guardtrain.common.file_tree import list_files

OWN_NAME = re.compile(r"guard-step=(\d+)-[0-9a-f]{8}\.ckpt")
UNFINISHED = ".unfinished"
_SHARD_INDEX, _BESIDE_SHARDS, _SHARD = ".metadata", "meta.pt", ".distcp"
_DEEPSPEED_TAG, _DEEPSPEED_STATE = "latest", "model_states.pt"  # the tag names a subfolder, and is written last


class Progress(NamedTuple):
    """`is_global` if the step is the checkpoint's own `global_step`, and not just in the guard's name for it."""

    step: int
    is_global: bool


class Checkpoint(NamedTuple):
    """A file or a folder on an fsspec file system. `records` are the files that may have its step."""

    system: Any
    path: str
    records: tuple[str, ...]

    def progress(self) -> Progress | None:
        """None if it cannot be resumed from."""
        own, by_name = OWN_NAME.fullmatch(posixpath.basename(self.path)), None
        for record in self.records:
            with contextlib.suppress(*archive.DAMAGE):
                if (step := _step_in(self.system, record)) is not None:
                    return Progress(step, True)
                by_name = Progress(int(own[1]), False) if own else None
        return by_name

    def job(self) -> str | None:
        """The name that the guard's state in it has."""
        return self.guard_state().get("job")

    def guard_state(self) -> dict[str, Any]:
        """Empty if it has none."""
        with contextlib.suppress(*archive.DAMAGE):
            match load_inert(_read_pickle(self.system, self.records[0])):
                case {"callbacks": dict(states)}:
                    guards = (each for each in states.values() if isinstance(each, dict) and "verdict" in each)
                    return next(guards, {})
        return {}


def missing_part(system: Any, path: str) -> str | None:
    """The name of a file that a sharded checkpoint lacks, or has cut short. It is slow with many shards."""
    sizes = list_files(system, path)
    indexes = [each for each in sizes if each.endswith(_SHARD_INDEX)]  # one a rank, if torch used no collectives
    if {posixpath.dirname(each) for each in sizes if each.endswith(_SHARD)} - set(map(posixpath.dirname, indexes)):
        return _SHARD_INDEX
    for index in indexes:
        pickled, folder = system.cat_file(index), posixpath.dirname(index)
        contents = load_inert(pickled)
        if contents is None and pickled.startswith(pickle.PROTO) and is_cut(pickled):
            return posixpath.basename(index)
        for name, end in _shard_ends(contents):
            if sizes.get(f"{folder}/{name}", -1) < end:
                return name
    if f"{path}/{_DEEPSPEED_TAG}" not in sizes:
        return None
    of_deepspeed = (each for each in sizes if each.endswith((_DEEPSPEED_STATE, "optim_states.pt")))
    return next((posixpath.basename(each) for each in of_deepspeed if not is_whole_archive(system, each)), None)


def is_whole_archive(system: Any, path: str) -> bool:
    """Whether it is one file in torch's format, with its end."""
    if not system.isfile(path):
        return False
    with system.open(path) as file:
        return zipfile.is_zipfile(file)


def checkpoints_among(system: Any, files: Collection[str]) -> Iterator[Checkpoint]:
    """Those that are not marked unfinished."""
    known: dict[str, list[str]] = {}  # of layouts that are known
    others: dict[str, list[str]] = {}
    for file in sorted(files):
        folder, name = posixpath.split(file)
        above, subfolder = posixpath.split(folder)
        if name == _BESIDE_SHARDS and f"{folder}/{_SHARD_INDEX}" in files:
            known[folder] = [file]
        elif name.endswith(_DEEPSPEED_STATE) and subfolder == "checkpoint" and f"{above}/{_DEEPSPEED_TAG}" in files:
            known.setdefault(above, [file])
        elif OWN_NAME.fullmatch(subfolder):
            others.setdefault(folder, []).extend([] if name.endswith(_SHARD) else [file])
        elif file.endswith(".ckpt"):
            known[file] = [file]
    for path, records in (others | known).items():
        if records and path + UNFINISHED not in files:
            yield Checkpoint(system, path, tuple(records))


def _shard_ends(index: Any) -> list[tuple[str, int]]:
    """Empty for an index of a shape that is not known."""
    try:
        parts = (each.state for each in index.state["storage_data"].values())
        return [(each["relative_path"], each["offset"] + each["length"]) for each in parts]
    except (AttributeError, KeyError, TypeError):
        return []


def _read_pickle(system: Any, path: str) -> bytes:
    """Read the pickle of a file in torch's format. A plain loop may save in any other, which gives that of None."""
    with system.open(path) as file:
        if not file.read(1):
            raise EOFError
        pickled = archive.pickle_in(archive.open_archive(file)) if archive.begins_like_one(file) else None
    return pickle.dumps(None) if pickled is None else pickled


def _step_in(system: Any, path: str) -> int | None:
    """Read the `global_step` at the top of a checkpoint. Return None if it has none, or has only weights."""
    pickled = _read_pickle(system, path)
    contents = load_inert(pickled)
    if contents is None and is_cut(pickled):
        raise EOFError
    if not isinstance(contents, dict):
        return None
    has_weights_only = "pytorch-lightning_version" in contents and "lr_schedulers" not in contents
    step = contents.get("global_step")
    return step if type(step) is int and not has_weights_only else None
