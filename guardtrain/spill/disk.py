"""Choosing the folder for spill files, and telling how much it may take. Nothing here writes to a disk."""

import os
import shutil
import sys
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path

import psutil

FREE_SHARE = 1 / 10  # of the disk is left to checkpoints, logs and other jobs

_VARIABLES = ("SLURM_TMPDIR", "TMPDIR")
_USUAL_FOLDERS = ("/tmp", "/var/tmp", "/scratch", "/local", ".", "~")
_LOCAL_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "bcachefs", "f2fs", "zfs", "overlay"}
_NOT_LOCAL_DISKS = ("/dev/ram", "/dev/zram", "/dev/nbd", "/dev/rbd")  # memory or a network, under a local system


class NoDisk(Exception):
    """There is nowhere to spill. The message says why, and what to do."""


@dataclass(frozen=True)
class Disk:
    """A folder for spill files. It may not exist yet."""

    folder: str

    def spare(self) -> int:
        """Return the bytes that spill files may still take."""
        usage = shutil.disk_usage(_nearest_existing(self.folder))
        return max(0, int(usage.free - FREE_SHARE * usage.total))


def find_disk(given: str | None) -> Disk:
    """Return the folder that the user has given, or else the usual folder on a local disk that has most to spare.

    Raises:
        NoDisk: If the given folder cannot be written, or no usual one will do.
    """
    if sys.platform != "linux":
        raise NoDisk("spilling needs Linux")
    if given is not None:
        if not _is_writable(_nearest_existing(given)):
            raise NoDisk(f"{given} is not a writable folder. Set spill to another folder")
        return Disk(given)
    mounts = psutil.disk_partitions(all=True)
    by_device: dict[int, Disk] = {}
    for folder in filter(_is_writable, _usual_folders()):
        on_the_way = [mount for mount in mounts if Path(folder).is_relative_to(mount.mountpoint)]
        # Of two mounts at one point, the later hides the earlier.
        mount = max(reversed(on_the_way), key=lambda mount: len(mount.mountpoint), default=None)
        if mount and mount.fstype in _LOCAL_SYSTEMS and not mount.device.startswith(_NOT_LOCAL_DISKS):
            by_device.setdefault(os.stat(folder).st_dev, Disk(folder))
    if not by_device:
        raise NoDisk("none of the usual folders is on a local disk. Give one, as in spill='/scratch'")
    return max(by_device.values(), key=methodcaller("spare"))


def _usual_folders() -> list[str]:
    named = filter(None, map(os.environ.get, _VARIABLES))
    folders = [os.path.expanduser(folder) for folder in (*named, *_USUAL_FOLDERS)]
    return [os.path.realpath(folder) for folder in folders if os.path.exists(folder)]


def _is_writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def _nearest_existing(folder: str) -> str:
    path = Path(folder)
    return str(next(place for place in (path, *path.parents) if os.path.exists(place)))
