"""A save needs no room, and a kill in the midst of one loses nothing."""

import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from tests.installed import need_library
from tests.processes import run_forked, run_python
from tests.training import MIB, ROOT, Model, fit

pytestmark = pytest.mark.slow

JOB = ROOT / "tests/jobs/saves_once.py"


def stop(**options):
    with pytest.raises(MemoryLimitReached) as caught:
        fit(Model(), MemoryGuard(host_limit="2MiB", dirpath="saved"), **options)
    return caught.value


@pytest.mark.parametrize("way", ["default", "async", "own", "own_async", "url"])
def test_a_save_adds_next_to_nothing_to_the_process(way):
    added, step, has_note = run_forked(JOB, way).stdout.split()
    assert int(added) < (14 if way == "url" else 5) * MIB  # an upload has a block in hand
    assert (step, has_note) == ("1", str(way.startswith("own")))


@pytest.mark.long
@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal"])
def test_nor_under_another_malloc(name):
    library = need_library(name)
    assert int(run_python(JOB, "default", env={"LD_PRELOAD": library}).stdout.split()[0]) < 5 * MIB


def test_a_writer_of_the_users_own_writes_the_file():
    class Own(CheckpointIO):
        load_checkpoint = remove_checkpoint = None

        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).write_text(f"step {checkpoint['global_step']}")

    assert Path(stop(plugins=[Own()]).checkpoint).read_text() == "step 1"


def test_an_asynchronous_writer_of_the_users_own_is_waited_for():
    class Own(AsyncCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            super().save_checkpoint({**checkpoint, "note": 1}, *args, **kwargs)

    assert torch.load(stop(plugins=[Own()]).checkpoint)["note"] == 1


@pytest.mark.parametrize("writes", [0, 20, 60])
def test_a_kill_in_mid_save_leaves_the_last_checkpoint_and_a_restart_clears_up(writes):
    good = stop().checkpoint
    program = f"""
import itertools, os, signal
from fsspec.implementations.local import LocalFileOpener
from guardtrain import MemoryGuard
from tests.training import Model, fit
count = itertools.count()
def write(file, data):
    if file.path.endswith(".ckpt") and next(count) == {writes}:
        file.f.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    return file.f.write(data)
LocalFileOpener.write = write
fit(Model(), MemoryGuard(host_limit="2MiB", dirpath="saved"), ckpt_path={good!r})
"""
    assert run_forked("-c", program, check=False).returncode == -signal.SIGKILL
    assert latest_checkpoint("saved") == good and len(list(Path("saved").glob("*.ckpt*"))) == 3
    fit(Model(), MemoryGuard(dirpath="saved"), steps=2, ckpt_path=good)
    assert [str(each.absolute()) for each in Path("saved").glob("*.ckpt*")] == [good]
