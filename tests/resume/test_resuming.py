"""Which checkpoint a job goes back to: Lightning's own under Slurm, and sharded ones."""

import os
import shutil
import signal
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.checkpoint import files
from tests.training import Model, batches, fit, make_trainer

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


@pytest.fixture
def slurm(monkeypatch):
    handler = signal.getsignal(signal.SIGUSR1)
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NODEID": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("os.environ", {**os.environ, "SLURM_LOCALID": "0"})  # Lightning adds to it
    yield
    signal.signal(signal.SIGUSR1, handler)


def stop_at_once(ckpt_path=None, dirpath="saved"):
    with pytest.raises(MemoryLimitReached) as stopped:
        fit(Model(), MemoryGuard(host_limit="10MiB", dirpath=dirpath), ckpt_path=ckpt_path)
    return stopped.value.checkpoint


def run_to_the_time_limit(steps, *callbacks, ckpt_path=None, **options):
    """It saves where Lightning's handler of Slurm's signal does."""
    trainer = fit(Model(), MemoryGuard(dirpath="saved"), *callbacks, steps=steps, ckpt_path=ckpt_path, **options)
    trainer.save_checkpoint(path := trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
    return path


def resumed_from(ckpt_path=None):
    trainer = make_trainer(guard := MemoryGuard(dirpath="saved"), max_steps=30)
    trainer.fit(Model(), batches(100), ckpt_path=ckpt_path)
    return trainer.ckpt_path, [event.message for event in guard.events]


@pytest.mark.slow
def test_after_a_stop_lightnings_later_checkpoint_is_found_and_no_other_jobs_below_it(slurm):
    hpc = run_to_the_time_limit(20, ckpt_path=stop_at_once())
    fit(Model(), steps=25).save_checkpoint("other_job/last.ckpt")
    assert latest_checkpoint("saved") == hpc


@pytest.mark.slow
def test_nor_that_of_another_task_with_the_same_working_folder(slurm):
    own = stop_at_once()
    run_to_the_time_limit(20)
    assert latest_checkpoint("saved") == own


def test_also_with_no_stop_where_the_users_checkpoints_lie_in_the_guards_folder(slurm):
    hpc = run_to_the_time_limit(5, ModelCheckpoint("saved", every_n_train_steps=3), enable_checkpointing=True)
    assert latest_checkpoint("saved") == hpc


@pytest.mark.slow
def test_lightnings_own_resume_takes_the_guards_later_checkpoint_unless_a_path_is_given(slurm):
    hpc = run_to_the_time_limit(5)
    later = stop_at_once()
    assert resumed_from() == (later, [f"resuming from {later}, which is at a later step than Lightning's {hpc}."])
    assert resumed_from(hpc) == resumed_from("hpc") == (hpc, [])


@pytest.mark.slow
def test_but_never_another_jobs(slurm):
    fit(Model(), steps=9).save_checkpoint("other.ckpt")
    stop_at_once("other.ckpt")
    hpc = run_to_the_time_limit(5)
    assert resumed_from() == (hpc, [])


def lightnings_state(step):
    return {"global_step": step, "pytorch-lightning_version": "2", "lr_schedulers": []}


def write_like_deepspeed(folder, step):
    """An imitation, from its source."""
    (folder / "checkpoint").mkdir(parents=True)
    state = {"module": {}, "lr_scheduler": None, "global_steps": step, **lightnings_state(step)}
    torch.save(state, folder / "checkpoint/mp_rank_00_model_states.pt")
    torch.save({}, folder / "checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    (folder / "latest").write_text("checkpoint")
    return folder / "latest", folder / "checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt"


def write_like_fsdp(folder, step):
    dcp.save({"weight": torch.ones(99)}, checkpoint_id=folder)
    torch.save(lightnings_state(step), folder / "meta.pt")
    return folder / ".metadata", folder / "__0_0.distcp"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["last.ckpt", "guard-step=00000900-0123abcd.ckpt"])
@pytest.mark.parametrize("damage", [None, "no index", "short shard"])
@pytest.mark.parametrize("write", [write_like_deepspeed, write_like_fsdp])
def test_a_sharded_checkpoint_is_whole_or_ignored_in_a_folder_and_in_a_bucket(write, damage, name, tmp_path):
    index, shard = write(Path("saved", name), 900)
    torch.save(lightnings_state(100), older := "saved/guard-step=00000100-0123abcd.ckpt")
    if damage == "no index":
        index.unlink()
    elif damage:
        shard.write_bytes(shard.read_bytes()[:-9])
    fsspec.filesystem("memory").put("saved", f"/{tmp_path.name}/saved", recursive=True)
    for folder in (f"{tmp_path}/saved", f"memory:///{tmp_path.name}/saved"):
        assert latest_checkpoint(folder) == f"{folder}/{Path(older).name if damage else name}"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_save_whose_other_shards_lie_on_another_nodes_disk_is_no_success():
    path = files.checkpoint_path("saved", 9, "0123abcd")
    files.begin_save(path)
    shutil.move(write_like_fsdp(Path(path), 9)[1], "elsewhere")
    with pytest.raises(FileNotFoundError, match=r"__0_0\.distcp\. Do all nodes share that folder"):
        files.check_written(path)


def test_an_index_of_shards_is_not_executed():
    folder = Path("saved/last.ckpt")
    folder.mkdir(parents=True)
    torch.save(lightnings_state(9), folder / "meta.pt")
    (folder / ".metadata").write_bytes(b"cos\nmkdir\n(Vexecuted\ntR.")
    assert latest_checkpoint("saved") and not Path("executed").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_of_a_loops_own_layout_is_whole_and_has_the_step_of_any_of_its_files():
    path = files.checkpoint_path("saved", 9, "0123abcd")
    files.begin_save(path)
    index, _ = write_like_fsdp(Path(path, "model"), 0)
    Path(path, "model/meta.pt").unlink()
    Path(path, "a_rng_states.pt").write_bytes(b"a pickle")
    torch.save(lightnings_state(510), Path(path, "state.pt"))
    torch.save(lightnings_state(505), "saved/own.ckpt")
    files.check_written(path)
    files.unmark(path)
    assert latest_checkpoint("saved").endswith(path)
    index.write_bytes(index.read_bytes()[:-9])
    assert latest_checkpoint("saved").endswith("own.ckpt")
