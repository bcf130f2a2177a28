import errno
import os
import re
import resource
import zipfile
from pathlib import Path

import fsspec
import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.checkpoint import files, find
from tests.jobs.resumable import Resumable, Traced
from tests.processes import run_forked
from tests.sensing.fake_cgroup import mount, write_v2
from tests.training import (
    MIB,
    Model,
    assert_same_weights,
    batches,
    block,
    fit,
    keep_a_block,
    kinds,
    make_trainer,
    used_now,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


def leaky():
    return Model(lambda model, output: model.kept.append(block(1)))


def stop(model, *callbacks, room=100, guard=None, dirpath="saved", steps=10_000, **options):
    guard = guard or MemoryGuard(spill=False, host_limit=used_now() + room * MIB, dirpath=dirpath)
    with pytest.raises(MemoryLimitReached) as caught:
        fit(model, guard, *callbacks, steps=steps, **options)
    return guard, caught.value


def test_a_leaking_job_is_saved_and_stopped_under_its_limit():
    class Witness(L.Callback):
        ends = 0

        def on_train_batch_end(self, *args):
            self.ends += 1

    model, witness, limit = leaky(), Witness(), used_now() + 150 * MIB
    guard, error = stop(
        model, witness, guard=MemoryGuard(spill=False, host_limit=limit), accumulate_grad_batches=3, min_epochs=5
    )
    saved = torch.load(error.checkpoint, weights_only=True)
    assert limit - 45 * MIB < used_now() < limit
    assert witness.ends == model.batches_run == 3 * saved["global_step"]
    assert (guard.events[-1].kind, guard.events[-1].checkpoint) == ("stop", error.checkpoint)
    assert error.checkpoint == latest_checkpoint("guardtrain")
    for words in ("model.kept", error.checkpoint, "latest_checkpoint("):
        assert words in str(error)
    assert b"guardtrain.events" not in zipfile.ZipFile(error.checkpoint).read("archive/data.pkl")


def test_what_hooks_add_to_the_checkpoint_does_not_pass_the_limit():
    program = """
import torch
from benchmarks.kill_at_cap import memory_of
from guardtrain import MemoryGuard, MemoryLimitReached
from tests.training import MIB, Model, fit, keep_a_block, used_now
model = Model(keep_a_block)
model.on_save_checkpoint = lambda checkpoint: checkpoint.update(kept=model.kept)
limit = used_now() + 200 * MIB
try:
    fit(model, MemoryGuard(spill=False, host_limit=limit), steps=1000)
except MemoryLimitReached as stop:
    print(memory_of("self")[1] < limit, len(torch.load(stop.checkpoint)["kept"]) == len(model.kept) > 200)
"""
    assert run_forked("-c", program).stdout.split() == ["True", "True"]


def test_it_stops_before_a_save_of_the_users_that_would_not_fit():
    program = """
from lightning.pytorch.callbacks import ModelCheckpoint
from guardtrain import MemoryGuard
from tests.training import MIB, Model, block, fit, used_now
fit(Model(), steps=1)
model = Model(lambda model, output: model.kept.append(block(1)))
model.register_buffer("table", block(40))
limit = used_now() + 188 * MIB  # half-way between what the sixth save and the seventh would need
saver, guard = ModelCheckpoint("mine", every_n_train_steps=20), MemoryGuard(spill=False, host_limit=limit)
fit(model, guard, saver, steps=1000, enable_checkpointing=True)
"""
    told = run_forked("-c", program, check=False).stderr  # in a process of its own, since a peak shows only as a record
    assert re.search(r"after step \d*[13579]8: .* A jump of \d\d MiB is expected", told)


def test_runs_that_are_flat_or_will_finish_are_not_stopped():
    flat = MemoryGuard(host_limit=used_now() + 14 * MIB)
    fit(Model(), flat, steps=200)
    finishing = MemoryGuard(host_limit=used_now() + 90 * MIB)
    fit(Model(keep_a_block), finishing, steps=140)
    assert "stop" not in kinds(flat) + kinds(finishing)


def test_a_list_that_each_epoch_clears_is_left_to_come_close_to_the_limit():
    model = Model(lambda model, output: model.kept.append(block(4)))
    model.on_train_epoch_end = model.kept.clear
    fit(Model(), steps=1)  # loads what the first step would
    guard = MemoryGuard(host_limit=used_now() + 212 * MIB)
    assert fit(model, guard, steps=150, epoch=50).global_step == 150
    assert "leak" not in kinds(guard)


def test_a_stop_is_called_off_if_the_epochs_end_gives_the_room_back():
    model = Model(lambda model, output: model.kept.append(block(20)))
    model.on_train_epoch_end = model.kept.clear
    fit(Model(), steps=1)
    assert fit(model, MemoryGuard(host_limit=used_now() + 258 * MIB), steps=24, epoch=12).global_step == 24


@pytest.mark.parametrize("is_touched", [True, False])
@pytest.mark.parametrize(("name", "field", "flag"), [("AS", "vms", "-v"), ("DATA", "data", "-d")])
def test_a_ulimit_stops_a_job_by_the_figure_that_it_bounds(name, field, flag, is_touched):
    program = f"""
import psutil, resource, torch
from guardtrain import MemoryGuard, MemoryLimitReached
from tests.training import MIB, Model, fit
fit(Model(), MemoryGuard(), steps=1)
limit = psutil.Process().memory_info().{field} + 200 * MIB
resource.setrlimit(resource.RLIMIT_{name}, (limit, resource.RLIM_INFINITY))
model = Model(lambda model, _: model.kept.append(torch.{"ones" if is_touched else "empty"}(MIB // 2)))
try:
    fit(model, MemoryGuard(), steps=1000)
except MemoryLimitReached as stop:
    print(limit - psutil.Process().memory_info().{field} < 20 * MIB, bool(stop.checkpoint), stop)
"""
    told = run_forked("-c", program).stdout
    assert (
        told.startswith("True True")
        and f"(ulimit {flag}) limit" in told
        and "host memory" not in told
        and "model.kept" in told
    )


def test_under_ulimit_v_the_log_takes_next_to_no_address_space():
    program = """
import psutil, resource
from guardtrain import MemoryGuard
from tests.training import MIB, Model, curves, fit
fit(Model(), MemoryGuard(), steps=1)
size = lambda: psutil.Process().memory_info().vms
before = size()
resource.setrlimit(resource.RLIMIT_AS, (before + 500 * MIB, resource.RLIM_INFINITY))
fit(Model(), MemoryGuard(dirpath="log"), steps=30)
print(size() - before < 16 * MIB, len(curves("log")["memory/host/used_mib"]))
"""
    assert run_forked("-c", program).stdout.split() == ["True", "30"]


def test_warn_only_warns_once():
    guard = MemoryGuard(host_limit=used_now() + 50 * MIB, on_limit="warn")
    assert fit(leaky(), guard, steps=100).global_step == 100
    assert kinds(guard).count("notice") == 1
    assert latest_checkpoint(".") is None


def test_a_job_that_cannot_advance_says_so():
    assert "cannot advance one step" in str(stop(Model(), room=-50)[1])


def test_the_containers_limit_stops_a_job(tmp_path, monkeypatch):
    mount(tmp_path, monkeypatch, "0::/\n", [("/", tmp_path / "cgroup", "cgroup2 cgroup2 rw")])

    def leak_beside_a_neighbour(model, output):
        model.kept.append(block(1))
        write_v2(tmp_path / "cgroup", 1024 * MIB, (800 + 2 * len(model.kept)) * MIB)

    write_v2(tmp_path / "cgroup", 1024 * MIB, 800 * MIB)
    model = Model(leak_beside_a_neighbour)
    assert "the 1 GiB container limit" in str(stop(model, guard=MemoryGuard(spill=False))[1])
    assert 80 < len(model.kept) < 112


def test_kept_batches_are_stopped_before_descriptors_run_out():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    model = Model()
    model.net.register_forward_pre_hook(lambda module, inputs: model.kept.append(inputs[0]))
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 300, hard))
    try:
        with pytest.raises(MemoryLimitReached, match=r"(?s)ulimit -n.*model\.kept") as caught:
            make_trainer(MemoryGuard(), max_epochs=1).fit(model, batches(2000, num_workers=1))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert caught.value.checkpoint


def test_shared_memory_is_stopped_before_dev_shm_is_full(monkeypatch):
    model = Model(lambda model, output: model.kept.append(block(1).share_memory_()))
    monkeypatch.setattr("guardtrain.sensing.host.shm_usage", lambda: (len(model.kept) * MIB, 64 * MIB))  # a small one
    assert "the 64 MiB /dev/shm limit" in str(stop(model, guard=MemoryGuard())[1])
    assert 40 < len(model.kept) < 64


class StopsAt(Traced):
    """Passes its limit at the given steps."""

    def __init__(self, stops, trail):
        super().__init__(trail)
        self.stops = stops

    def training_step(self, batch, batch_idx):
        if self.global_step in self.stops and not self.kept:
            self.kept.append(block(80))
        return super().training_step(batch, batch_idx)


@pytest.mark.long
@pytest.mark.parametrize("is_stateful", [True, False])
@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 18}])
@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 6, "accumulate_grad_batches": 2}, {"limit_val_batches": 0}]
)
def test_a_resumed_job_runs_every_step_and_hook_once(is_stateful, length, options):
    def train(stops):
        trail, restarts = [], -1
        while True:
            model, restarts = StopsAt(stops, trail), restarts + 1
            guard = MemoryGuard(spill=False, host_limit=used_now() + 50 * MIB, dirpath=f"saved{len(stops)}")
            trainer = make_trainer(guard, num_sanity_val_steps=0, **length, **options)
            loader = Resumable(6 * options.get("accumulate_grad_batches", 1))
            loader = loader if is_stateful else batches(len(loader))
            try:
                trainer.fit(model, loader, batches(1), ckpt_path=latest_checkpoint(f"saved{len(stops)}"))
            except MemoryLimitReached:
                model.kept.clear()
            else:
                return model, trail, restarts

    stops = {1, 2, 5, 8, 11}
    (model, trail, restarts), (whole, whole_trail, _) = train(stops), train(set())
    assert (restarts, trail) == (len(stops), whole_trail)
    assert_same_weights(model, whole)
    # The one that the script passed as ckpt_path is the user's now.
    assert len(list(Path(f"saved{len(stops)}").glob("guard-*"))) == 1


def test_jobs_that_share_a_folder_prune_only_their_own():
    fit(Model(), steps=1).save_checkpoint("saved/mine.ckpt")
    other = stop(Model(), room=-50)[1].checkpoint
    path = None
    for _ in range(4):
        path = stop(Model(), room=-50, ckpt_path=path)[1].checkpoint
    assert len(list(Path("saved").glob("*.ckpt"))) == 4
    assert Path(other).exists() and Path("saved/mine.ckpt").exists()
    assert latest_checkpoint("saved") == path


def test_the_users_newer_checkpoint_wins_wherever_it_is():
    ours = stop(Model(), room=-50)[1].checkpoint
    saver = ModelCheckpoint("elsewhere", every_n_train_steps=5)
    fit(Model(), MemoryGuard(dirpath="saved"), saver, steps=5, ckpt_path=ours, enable_checkpointing=True)
    assert latest_checkpoint("saved") == saver.best_model_path


def test_broken_unfinished_and_weights_only_files_are_passed_over():
    good = stop(Model(), room=-50, dirpath="run [1]")[1].checkpoint
    trainer = fit(Model(), steps=9)
    trainer.save_checkpoint("run [1]/weights.ckpt", weights_only=True)
    killed = files.checkpoint_path(os.path.abspath("run [1]"), 9, "0123abcd")
    files.begin_save(killed)
    trainer.save_checkpoint(killed)
    Path("run [1]/cut.ckpt").write_bytes(Path(killed).read_bytes()[:-100])
    Path("run [1]/empty.ckpt").touch()
    assert latest_checkpoint("run [1]", "missing") == good
    with pytest.raises(ValueError, match="needs one or more folders"):
        latest_checkpoint()


def test_a_checkpoint_behind_a_cache_is_found_by_its_url(tmp_path):
    fit(Model(), steps=1).save_checkpoint(f"memory://{tmp_path.name}/mine.ckpt")
    found = latest_checkpoint(f"filecache::memory://{tmp_path.name}")
    assert "memory://" in found and find.step_of(found) == 1


def test_a_full_disk_loses_no_earlier_checkpoint(monkeypatch):
    good = stop(Model(), room=-50)[1].checkpoint

    def fill_the_disk(self, checkpoint, path, **options):
        Path(path).write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(L.plugins.TorchCheckpointIO, "save_checkpoint", fill_the_disk)
    error = stop(Model(), room=-50, ckpt_path=good)[1]
    assert error.checkpoint is None
    assert "No space left" in str(error)
    assert [str(path.absolute()) for path in Path("saved").glob("*.ckpt*")] == [good]


def test_dirpath_may_be_a_url(tmp_path):
    url = f"memory://{tmp_path.name}"
    path = stop(Model(), room=-50, dirpath=url)[1].checkpoint
    assert fsspec.filesystem("memory").exists(path)
    assert fit(Model(), steps=3, ckpt_path=latest_checkpoint(url)).model.batches_run == 2


def test_state_of_format_1_opens_and_a_later_format_is_set_aside():
    state = {"format": 1, "job": "0123abcd", "saved": [], "verdict": None}
    for stored, job_is_kept in ((state, True), ({**state, "format": 2}, False)):
        fit(Model(), steps=1).save_checkpoint("stored.ckpt")
        torch.save({**torch.load("stored.ckpt"), "callbacks": {"MemoryGuard": stored}}, "stored.ckpt")
        guard = MemoryGuard()
        fit(Model(), guard, steps=2, ckpt_path="stored.ckpt")
        assert (state.items() <= guard.state_dict().items(), kinds(guard)) == (
            job_is_kept,
            [] if job_is_kept else ["notice"],
        )


@pytest.mark.long
def test_a_parent_kills_the_unguarded_job_and_not_the_guarded_one(request):
    output = run_forked(request.config.rootpath / "benchmarks/kill_at_cap.py", "steady_10_", "--repeats", "1").stdout
    assert "steady_10_mib" in output and "stopped" in output and "doomed jobs saved: 1 of 1" in output


def test_a_job_that_moves_to_another_folder_prunes_nothing_in_the_old_one():
    path = None
    for dirpath in ("ckpt_keep", "ckpt_keep", "ckpt", "ckpt/inner", "ckpt", "ckpt"):
        path = stop(Model(), room=-50, dirpath=dirpath, ckpt_path=path)[1].checkpoint
    assert [len(list(Path(each).glob("*.ckpt"))) for each in ("ckpt_keep", "ckpt/inner")] == [2, 1]
