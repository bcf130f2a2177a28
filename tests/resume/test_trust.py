"""A resume loads only what its job wrote, and only if that is intact."""

import argparse
import os
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from guardtrain import MemoryGuard, latest_checkpoint
from tests.resume.support import QUIET, crash, guards_files, interrupt, steps_run, with_hparams
from tests.training import Model, assert_same_weights, fit, kinds, of_this_process

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit"), QUIET]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def overwrite(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


def first_tensor(path):
    with zipfile.ZipFile(path) as archive:
        entry = next(entry for entry in archive.infolist() if entry.filename.endswith("data/0"))
        return entry.header_offset, Path(path).read_bytes().find(archive.read(entry))


def edit(path, to=None):
    checkpoint = torch.load(path, weights_only=False)
    torch.save({**checkpoint, "note": MakesAFolder()}, to or path)


DAMAGE = {
    "cut": lambda path: os.truncate(path, os.path.getsize(path) // 2),
    "empty": lambda path: os.truncate(path, 0),
    "zeros in a tensor": lambda path: overwrite(path, first_tensor(path)[1], bytes(64)),
    "a bad header": lambda path: overwrite(path, first_tensor(path)[0], bytes(16)),
    "garbage in the pickle": lambda path: overwrite(path, 300, b"x" * 40),
    "edited": edit,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("resume", [True, "job"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, resume):
    older = interrupt(resume=resume)
    DAMAGE[damage](interrupt(resume=resume))
    if damage != "edited":
        assert latest_checkpoint("guardtrain") == older
    resumed, whole, guard = Model(), Model(), MemoryGuard(resume=resume)
    fit(resumed, guard, steps=9)
    fit(whole, steps=9)
    assert_same_weights(resumed, whole)
    assert (resumed.batches_run, kinds(guard)) == (8, ["notice", "resume"])
    assert "is damaged" in guard.events[0].message
    assert guards_files() == [] and not Path("unpickled").exists()


def test_with_none_intact_it_starts_anew_and_says_so(capsys):
    DAMAGE["zeros in a tensor"](interrupt(resume="job"))
    assert steps_run(resume="job") == 9
    assert "There is no earlier one, so the fit starts from scratch" in capsys.readouterr().err


def test_an_edited_copy_among_the_users_checkpoints_is_not_loaded():
    crash(Model(), 5, ModelCheckpoint("own", every_n_train_steps=2), resume="job")
    edit(latest_checkpoint("own"), "own/exported.ckpt")
    assert steps_run(resume="job") == 5 and not Path("unpickled").exists()


@pytest.mark.parametrize("resume", [True, "job"])
def test_its_own_checkpoint_loads_whatever_the_hyperparameters_hold(resume):
    def model():
        return with_hparams(data=Path("data"), args=argparse.Namespace(width=3))

    interrupt(model(), resume=resume)
    assert steps_run(model(), resume=resume) == 8


@pytest.mark.parametrize("resume", [False, True, "job"])
def test_a_file_that_is_given_gets_no_trust_from_the_jobs_name_in_it(resume):
    edit(interrupt(resume=resume), "given.ckpt")
    with pytest.raises(Exception, match="Weights only load failed"):
        steps_run(resume=resume, ckpt_path="given.ckpt")
    assert not Path("unpickled").exists()


def test_the_users_checkpoint_counts_though_it_is_written_on_a_thread():
    crash(
        Model(), 5, ModelCheckpoint(every_n_train_steps=2, save_top_k=-1), resume="job", plugins=[AsyncCheckpointIO()]
    )
    assert steps_run(resume="job") == 5


def test_from_a_checkpoint_of_the_fits_very_end_no_step_is_run():
    class FailsAtTheEnd(ModelCheckpoint):
        def on_train_end(self, trainer, module):
            raise ZeroDivisionError

    crash(Model(), -1, FailsAtTheEnd(every_n_train_steps=3, save_top_k=-1), resume="job")
    assert steps_run(resume="job") == 0


def test_checkpoints_without_checksums_are_resumed_from():
    torch.serialization.set_crc32_options(False)
    try:
        interrupt()
    finally:
        torch.serialization.set_crc32_options(True)
    assert steps_run() == 8


def test_the_weights_are_mapped_as_they_load_and_nothing_stays_mapped():
    def is_mapped():
        return str(Path.cwd()) in Path("/proc/self/maps").read_text()

    class Looks(Model):
        def on_load_checkpoint(self, checkpoint):
            own.seen.append(is_mapped())

        def on_train_end(self):
            own.seen.append(is_mapped())

    own = of_this_process(seen=[])
    interrupt(Looks(), resume="job")
    steps_run(Looks(), resume="job")
    assert own.seen == [True, False]
