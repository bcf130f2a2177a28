"""Choosing the folder. The mounts are SIMULATED."""

import types

import psutil
import pytest

from guardtrain.spill import disk


@pytest.fixture
def mount(monkeypatch, tmp_path):
    """Make the folders `first` and `second` the usual ones, on a network, and return a function that mounts one."""
    mounts = [types.SimpleNamespace(mountpoint="/", fstype="nfs4", device="server:/")]
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(disk, "_USUAL_FOLDERS", ("missing", "second"))
    monkeypatch.delenv("SLURM_TMPDIR", raising=False)
    monkeypatch.setenv("TMPDIR", "first")

    def mount(name, fstype, device="/dev/sda1"):
        mounts.append(types.SimpleNamespace(mountpoint=str(tmp_path / name), fstype=fstype, device=device))

    return mount


@pytest.mark.parametrize(
    "first", [("tmpfs",), ("lustre",), ("fuse.s3fs",), ("ext4", "/dev/zram0"), ("ext4", "/dev/rbd1")], ids=str
)
def test_memory_and_networks_are_passed_over(mount, tmp_path, first):
    mount("first", "xfs")
    mount("first", *first)
    mount("second", "overlay")
    assert disk.find_disk(None).folder == str(tmp_path / "second")


def test_with_no_local_disk_it_asks_for_a_folder(mount):
    with pytest.raises(disk.NoDisk, match="spill='/scratch'"):
        disk.find_disk(None)


def test_a_given_folder_is_taken_wherever_it_is_and_is_not_made_yet(mount, tmp_path):
    found = disk.find_disk(str(tmp_path / "new" / "folder"))
    assert found.folder == str(tmp_path / "new" / "folder")
    assert not (tmp_path / "new").exists()


def test_a_folder_below_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(disk.NoDisk, match="not a writable folder"):
        disk.find_disk(str(tmp_path / "file" / "folder"))
