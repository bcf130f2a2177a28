"""The guard's own faults cost one notice, and every way out of a fit leaves nothing behind."""

import copy
import errno
import gc
import os
import signal
import threading
import weakref

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from tensorboard.summary.writer.record_writer import RecordWriter

from guardtrain import MemoryGuard
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.tags import LineTagger
from guardtrain.sensors import limits, process
from tests.training import MIB, Model, assert_same_weights, batches, block, fit, keep_a_block, kinds, make_trainer

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


def failing(error):
    def fail(*args, **kwargs):
        raise copy.copy(error)  # a shared one would keep each run's frames

    return fail


FAULTS = {
    "unreadable statm": (process.ProcFiles, "resident", PermissionError("statm")),
    "unreadable status": (process.ProcFiles, "detail", PermissionError("status")),
    "unreadable meminfo": (limits, "_machine_room", PermissionError("meminfo")),
    "full log disk": (RecordWriter, "write", OSError(errno.ENOSPC, "No space left on device")),
    "bug in a diagnosis": (LineTagger, "on_result", KeyError("bug")),
    "bug in a census": (Program, "census", KeyError("bug")),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("fault", [*FAULTS, "on_event"])
def test_a_fault_costs_one_notice_and_no_weight(fault, monkeypatch):
    monkeypatch.delenv("GUARDTRAIN_STRICT")
    if fault in FAULTS:
        owner, name, error = FAULTS[fault]
        monkeypatch.setattr(owner, name, failing(error))
    on_event = failing(ValueError("bug")) if fault == "on_event" else None
    model = Model(keep_a_block, dropout=0.5)
    guard = MemoryGuard(max_growth="12MiB", dirpath="log", on_event=on_event)
    fit(model, guard, steps=100)
    fit(bare := Model(dropout=0.5), steps=100)
    assert kinds(guard).count("notice") == 1
    assert ("leak" in kinds(guard)) == (fault not in ("unreadable statm", "bug in a diagnosis", "bug in a census"))
    assert_same_weights(model, bare)


def test_faults_are_fatal_in_tests(monkeypatch):
    monkeypatch.setattr(process.ProcFiles, "detail", failing(PermissionError("status")))
    with pytest.raises(PermissionError):
        fit(Model(), MemoryGuard(), steps=1)


def test_a_worker_that_vanishes_in_mid_reading_costs_nothing(monkeypatch):
    read = process.ProcFiles._read

    def read_unless_worker(self, name):
        return read(self, name) if self._folder == f"/proc/{os.getpid()}" else failing(ProcessLookupError())()

    monkeypatch.setattr(process.ProcFiles, "_read", read_unless_worker)
    model, bare, guard = Model(), Model(), MemoryGuard()
    make_trainer(guard, max_epochs=3).fit(model, batches(5, num_workers=1))
    fit(bare, steps=15, epoch=5)
    assert guard.events == []
    assert_same_weights(model, bare)


def installed():
    return {
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "stance": vars(torch._dynamo.eval_frame._stance).copy(),
        "modes": torch._C._len_torch_dispatch_stack(),
        "suppress_errors": torch._dynamo.config.suppress_errors,
        "donated_buffer": torch._functorch.config.donated_buffer,
        "gc flags": gc.get_debug(),
    }


def interrupt_while_tagging(how):
    def each_step(model, output):
        keep_a_block(model, output)
        if torch._C._len_torch_dispatch_stack():
            how()

    return each_step


@pytest.mark.parametrize(
    "how",
    [failing(KeyboardInterrupt()), failing(ValueError("the user's")), lambda: os.kill(os.getpid(), signal.SIGTERM)],
    ids=["ctrl-c", "exception", "sigterm"],
)
def test_an_interrupted_diagnosis_leaves_nothing_behind(how):
    fit(Model(), MemoryGuard(compile="aot_eager", dirpath="log"), steps=1)
    model, before, handler = Model(interrupt_while_tagging(how)), installed(), signal.getsignal(signal.SIGINT)
    attributes = [{"_hparams", *vars(module)} for module in model.modules()]
    with pytest.raises((SystemExit, ValueError)):
        fit(model, MemoryGuard(compile="aot_eager", max_growth="12MiB", dirpath="log"), steps=200)
    signal.signal(signal.SIGINT, handler)
    assert installed() == before
    assert [{"_hparams", *vars(module)} for module in model.modules()] == attributes


def test_fast_dev_run_the_tuner_and_a_second_fit_leave_nothing_behind():
    class Tunable(Model):
        lr, batch_size, validation_step = 1e-3, 2, None

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(64, 16), batch_size=self.batch_size)

    fit(Model(), MemoryGuard(compile="aot_eager", dirpath="log"), steps=1)
    model, guard, before = Tunable(), MemoryGuard(compile="aot_eager", dirpath="log"), installed()
    make_trainer(guard, fast_dev_run=True).fit(model)
    trainer = make_trainer(guard, max_epochs=1)
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    Tuner(trainer).lr_find(model, num_training=12)
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(model)
        assert (guard.events, guard.rung, installed()) == ([], "aot_eager", before)
    assert "_compiled_call_impl" not in vars(model.net)


def test_a_learning_rate_finder_inside_the_fit_does_not_end_the_guarding():
    model, guard = Model(keep_a_block), MemoryGuard(max_growth="12MiB")
    model.lr = 1e-3
    fit(model, L.callbacks.LearningRateFinder(num_training_steps=12), guard, steps=120)
    assert "leak" in kinds(guard)


def test_twenty_compiled_fits_keep_no_model_alive():
    guard, weights = MemoryGuard(compile="aot_eager"), []
    for _ in range(20):
        model = Model()
        fit(model, guard, steps=2)
        assert guard.events == []
        weights += [weakref.ref(model), weakref.ref(model.net[0].weight)]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in weights)


@pytest.mark.parametrize(("leaks", "verdict"), [(False, "one oversized batch"), (True, "a leak of")])
def test_a_failed_allocation_is_explained_and_let_through(leaks, verdict):
    from tests.training import used_now

    def each_step(model, output):
        if leaks or not model.kept:
            model.kept.append(block(1 if leaks else 64))
        if model.global_step == 90:
            torch.empty(2**60, dtype=torch.uint8)  # refused at once, so no memory is touched

    guard = MemoryGuard(max_growth="12MiB", host_limit=used_now() + 200 * MIB, on_limit="warn")
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as caught:
        fit(Model(each_step), guard, steps=100)
    assert type(caught.value) is RuntimeError
    assert guard.events[-1].kind == "oom"
    for words in (verdict, "steps ago", "parameters", "gradients", "optimizer state", "the rest", "model.kept"):
        assert words in guard.events[-1].message
