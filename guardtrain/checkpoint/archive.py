"""Reading the zip archive that `torch.save` writes, and checking it against its own checksums."""

import zipfile
import zlib
from typing import IO

from guardtrain.common.sizes import MIB

DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)  # what reading one may raise


def begins_like_one(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(2) == b"PK"


def open_archive(file: IO[bytes]) -> zipfile.ZipFile:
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
