"""Reading what `torch.save` writes, which is a zip archive around a pickle, without importing or calling anything."""

import io
import pickle
import pickletools
import zipfile
import zlib
from typing import IO, Any

from guardtrain.common.sizes import MIB

DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)  # what a damaged file may raise


def begins_like_one(file: IO[bytes]) -> bool:
    """Tell whether a file starts as a zip archive does."""
    file.seek(0)
    return file.read(2) == b"PK"


def is_whole(system: Any, path: str) -> bool:
    """Tell whether a path on an fsspec file system is one archive, with its end."""
    if not system.isfile(path):
        return False
    with system.open(path) as file:
        return zipfile.is_zipfile(file)


def open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    """Open an archive such that reading an entry checks its checksum, if torch has stored any."""
    archive = zipfile.ZipFile(file)
    if not any(entry.CRC for entry in archive.infolist()):
        # `torch.serialization.set_crc32_options(False)` writes zeros. zipfile checks no entry that lacks a checksum.
        for entry in archive.infolist():
            del entry.CRC
    return archive


def pickle_in(archive: zipfile.ZipFile) -> bytes | None:
    """Return the pickle, which has everything but the tensors' values. An archive that is not torch's has none."""
    name = next((name for name in archive.namelist() if name.endswith("data.pkl")), None)
    return None if name is None else archive.read(name)


def read_through(archive: zipfile.ZipFile) -> None:
    """Read each entry with next to no memory, and raise one of `DAMAGE` if it differs from its checksum."""
    for entry in archive.infolist():
        with archive.open(entry) as content:
            while content.read(MIB):
                pass


def read_contents(system: Any, path: str) -> object:
    """Return what a file in torch's format holds, as `load_inert` does. A file in any other format gives None.

    Raises:
        EOFError: Or another of `DAMAGE`, if the file is empty, cut short or damaged.
    """
    with system.open(path) as file:
        if not file.read(1):
            raise EOFError
        pickled = pickle_in(open_archive(file)) if begins_like_one(file) else None
    if pickled is None:
        return None
    contents = load_inert(pickled)
    if contents is None and is_cut(pickled):
        raise EOFError
    return contents


def load_inert(pickled: bytes) -> object:
    """Return a pickle's content, with an `Inert` for each object. Return None if it cannot be read."""
    try:
        content = _InertUnpickler(io.BytesIO(pickled)).load()
    except Exception:  # a pickle may fail in any way
        return None
    if isinstance(content, Inert) and content.items:
        return content.items
    return content


def is_cut(pickled: bytes) -> bool:
    """Tell whether the pickle ends too soon, or has bytes that belong to none."""
    try:
        for _ in pickletools.genops(pickled):
            pass
    except ValueError:
        return True
    return False


class Inert:
    """Stands in for an object of any class that a pickle names.

    Attributes:
        state: What the object's `__setstate__` would have got.
        items: What was stored in it by key, as in an `OrderedDict`.
    """

    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: object, **keywords: object) -> "Inert":
        inert = super().__new__(cls)
        inert.state = None
        inert.items = {}
        return inert

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def extend(self, values: object) -> None:
        """Drop what is added to a subclass of `list` or `set`."""

    append = extend
    add = extend


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and leaves out the tensors' values."""

    def find_class(self, module: str, name: str) -> Any:
        # A nested class or a class method is pickled as a call of `getattr`, and its result is called in turn.
        return _inert_attribute if name == "getattr" else _inert_class(name)

    def persistent_load(self, key: object) -> None:
        return None


def _inert_class(name: str) -> type:
    return type(name, (Inert,), {})


def _inert_attribute(owner: object, name: str) -> type:
    return _inert_class(name)
