"""Telling from a checkpoint's files how far it has come and whether it is whole. Nothing in them is executed."""

import io
import pickle
import pickletools
import posixpath
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

OWN_NAME = re.compile(r"guard-step=(\d+)-[0-9a-f]{8}\.ckpt")
UNFINISHED = ".unfinished"
_SHARD_INDEX, _BESIDE_SHARDS, _SHARD = ".metadata", "meta.pt", ".distcp"
_DEEPSPEED_TAG, _DEEPSPEED_STATE = "latest", "model_states.pt"  # the tag names a subfolder, and is written last
_CUT_SHORT = (OSError, zipfile.BadZipFile, ValueError, EOFError)

Sizes = Mapping[str, int]  # of files, by their paths


class Progress(NamedTuple):
    """`is_global` if the step is the checkpoint's own `global_step`, and not just in the guard's name for it."""

    step: int
    is_global: bool


class Checkpoint(NamedTuple):
    """A file or a folder on an fsspec file system. `record` is the file that has its step."""

    system: Any
    path: str
    record: str

    def progress(self) -> Progress | None:
        """None if it cannot be resumed from."""
        own = OWN_NAME.fullmatch(posixpath.basename(self.path))
        try:
            pickled = _read_pickle(self.system, self.record)
            step = _scan_for_step(pickled)
        except _CUT_SHORT:
            return None
        return Progress(step, True) if step is not None else Progress(int(own[1]), False) if own else None

    def job(self) -> str | None:
        """The name that the guard's state in it has."""
        contents = _load_inert(_read_pickle(self.system, self.record))
        states = contents.get("callbacks", {}).values() if isinstance(contents, dict) else ()
        return next(
            (each["job"] for each in states if isinstance(each, dict) and {"job", "verdict"} <= set(each)), None
        )

    def missing_part(self) -> str | None:
        """A file of a sharded one that is not there, or is cut short. It is slow with many shards."""
        if self.record == self.path:
            return None
        sizes = list_files(self.system, self.path)
        if (index := f"{self.path}/{_SHARD_INDEX}") in sizes:
            places = getattr(_load_inert(self.system.cat_file(index)), "state", {}).get("storage_data") or {}
            parts = (each.state for each in places.values())
            ends = ((each["relative_path"], each["offset"] + each["length"]) for each in parts)
            return next((name for name, end in ends if sizes.get(f"{self.path}/{name}", -1) < end), None)
        if any(name.endswith(_SHARD) for name in sizes):
            return _SHARD_INDEX
        of_deepspeed = (name for name in sizes if name.endswith("_states.pt"))
        return next((posixpath.basename(name) for name in of_deepspeed if not _is_whole(self.system, name)), None)


def list_files(system: Any, root: str) -> dict[str, int]:
    return {path: about["size"] for path, about in system.find(root, detail=True).items()}


def checkpoints_among(system: Any, files: Sizes) -> Iterator[Checkpoint]:
    """Those that are not marked unfinished."""
    records: dict[str, str] = {}
    for file in sorted(files):
        folder, name = posixpath.split(file)
        above = posixpath.dirname(folder)
        if name == _BESIDE_SHARDS and f"{folder}/{_SHARD_INDEX}" in files:
            records[folder] = file
        elif name.endswith(_DEEPSPEED_STATE) and f"{above}/{_DEEPSPEED_TAG}" in files:
            if posixpath.basename(folder) == "checkpoint":  # Lightning's tag
                records.setdefault(above, file)
        elif OWN_NAME.fullmatch(posixpath.basename(folder)):
            if files[file]:
                records.setdefault(folder, file)
        elif file.endswith(".ckpt"):
            records[file] = file
    return (Checkpoint(system, path, record) for path, record in records.items() if path + UNFINISHED not in files)


def _is_whole(system: Any, path: str) -> bool:
    with system.open(path) as file:
        return zipfile.is_zipfile(file)


def _read_pickle(system: Any, path: str) -> bytes:
    """That of a file in torch's format. A plain loop's `save` may write anything else, which gives that of None."""
    with system.open(path) as file:
        if not (start := file.read(2)):
            raise EOFError
        if start == b"PK":
            with zipfile.ZipFile(file) as archive:
                for name in archive.namelist():
                    if name.endswith("data.pkl"):
                        return archive.read(name)
    return pickle.dumps(None)


def _scan_for_step(pickled: bytes) -> int | None:
    """Lightning's `global_step`, read from the pickle's opcodes, if the checkpoint can be resumed from."""
    step, key, has_weights_only = None, None, False
    for opcode, argument, _ in pickletools.genops(pickled):
        if "PUT" in opcode.name or opcode.name == "MEMOIZE":
            continue
        if step is None and key == "global_step" and isinstance(argument, int):
            step = argument
        if argument == "pytorch-lightning_version":
            has_weights_only = True
        elif argument == "lr_schedulers" and step is not None:
            return step
        key = argument
    return None if has_weights_only else step


class _Inert:
    """Stands in for each class and function that a pickle names."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    __setitem__ = append = extend = __init__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})

    def persistent_load(self, key: object) -> None:
        return None


def _load_inert(pickled: bytes) -> object:
    try:
        return _InertUnpickler(io.BytesIO(pickled)).load()
    except Exception:  # a pickle may fail in any way
        return None
