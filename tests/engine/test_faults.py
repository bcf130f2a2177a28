"""The guard's own faults cost one notice, and every way out of a fit leaves nothing behind."""

import copy
import errno
import gc
import os
import signal
import sys
import threading
import weakref

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner

from guardtrain import Guard, MemoryGuard, MemoryLimitReached
from guardtrain.diagnosis.diagnoser import Diagnoser
from guardtrain.diagnosis.line_tracing.stores import StoreLookout
from guardtrain.diagnosis.program import Program
from guardtrain.engine.publish.publisher import Publisher
from guardtrain.log.write.growing_file import GrowingFile
from guardtrain.policy.compiling.measuring import Trial
from guardtrain.policy.controller import Controller
from guardtrain.policy.leaks import levelling
from guardtrain.policy.leaks.verdicts import Verdicts
from guardtrain.policy.tracker import GrowthTracker
from guardtrain.ranks.voting import Ranks
from guardtrain.report import markdown, picture
from guardtrain.sensing import limits, process
from tests.log.support import report_json
from tests.training import (
    MIB,
    Model,
    assert_same_weights,
    batches,
    block,
    curves,
    fit,
    keep_a_block,
    kinds,
    leaking_backend,
    make_trainer,
    used_now,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


def failing(error):
    def fail(*args, **kwargs):
        raise copy.copy(error)  # a shared one would keep each run's frames

    return fail


FAULTS = {
    "unreadable statm": (process.ProcFiles, "resident", PermissionError("statm")),
    "unreadable status": (process.ProcFiles, "detail", PermissionError("status")),
    "unreadable meminfo": (limits, "_machine_room", PermissionError("meminfo")),
    "full log disk": (GrowingFile, "append", OSError(errno.ENOSPC, "No space left on device")),
    "bug in a diagnosis": (StoreLookout, "__call__", KeyError("bug")),
    "bug in a census": (Program, "census", KeyError("bug")),
}
MARKS = {"bug in a diagnosis": pytest.mark.traced}  # only the tracer calls a lookout


@pytest.mark.parametrize("fault", [pytest.param(name, marks=MARKS.get(name, ())) for name in (*FAULTS, "on_event")])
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


@pytest.mark.parametrize("place", [(markdown, "event_card"), (markdown, "at_a_glance"), (picture, "draw_summary")])
def test_a_fault_in_a_card_or_the_summary_costs_the_log_no_record(place, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("GUARDTRAIN_STRICT")
        patch.setattr(*place, failing(KeyError("bug")))
        fit(Model(keep_a_block), guard := MemoryGuard(max_growth="12MiB", dirpath="log"), steps=100)
    told = report_json("log")
    assert sorted(kinds(guard)) == ["growth", "leak", "notice"]
    assert [event["kind"] for event in told["events"]] == kinds(guard)
    assert (told["ended"], told["diagnoses"][0]["holder"]) == ("finished", "model.kept")
    assert len(curves("log")["memory/host/used_mib"]) == 100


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
        "frame compiler": torch._dynamo.convert_frame.ConvertFrame.__call__,
        "donated_buffer": torch._functorch.config.donated_buffer,
        "tracers": (sys.gettrace(), sys.getprofile()),
        "gc flags": gc.get_debug(),
    }


def interrupt_while_watching(how):
    trace = sys.gettrace()

    def each_step(model, output):
        keep_a_block(model, output)
        if sys.gettrace() is not trace:
            how()

    return each_step


@pytest.mark.parametrize(
    "how",
    [failing(KeyboardInterrupt()), failing(ValueError("the user's")), lambda: os.kill(os.getpid(), signal.SIGTERM)],
    ids=["ctrl-c", "exception", "sigterm"],
)
@pytest.mark.traced
def test_an_interrupted_diagnosis_leaves_nothing_behind(how):
    fit(Model(), MemoryGuard(compile="aot_eager", dirpath="log"), steps=1)
    model, before, handler = Model(interrupt_while_watching(how)), installed(), signal.getsignal(signal.SIGINT)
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


@pytest.mark.long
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


@pytest.mark.parametrize(
    "stored",
    [
        {"format": 1, "saved": None},
        {"format": 1, "job": "../a", "saved": []},
        {"format": 1, "job": "0123abcd", "saved": [3]},
        {"format": 1, "job": "0123abcd", "saved": [], "verdict": {"rung": 9, "ladder": ["user"]}},
        {"format": 1, "job": "0123abcd", "saved": [], "verdict": "eager"},
        ["no", "dict"],
    ],
)
def test_malformed_state_is_set_aside_with_a_notice(stored):
    fit(Model(), MemoryGuard(dirpath="log"), steps=1).save_checkpoint("stored.ckpt")
    torch.save({**torch.load("stored.ckpt"), "callbacks": {"MemoryGuard": stored}}, "stored.ckpt")
    guard, before = MemoryGuard(dirpath="log"), installed()
    assert fit(Model(), guard, steps=3, ckpt_path="stored.ckpt").global_step == 3
    assert (kinds(guard), guard.state_dict()["saved"], installed()) == (["notice"], [], before)
    assert "guard state" in guard.events[0].message and "is not used" in guard.events[0].message


@pytest.mark.parametrize("place", [(Publisher, "record_start"), (Publisher, "start")], ids=["building", "starting"])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_set_up_that_fails_leaves_nothing_behind(place, in_a_loop, monkeypatch):
    fit(Model(), MemoryGuard(compile="aot_eager", dirpath="log"), steps=1)
    monkeypatch.setattr(*place, failing(KeyError("bug")))
    before, options = installed(), {"compile": "aot_eager", "dirpath": "log"}
    with pytest.raises(KeyError):
        Guard(Model(), **options).__enter__() if in_a_loop else fit(Model(), MemoryGuard(**options), steps=1)
    assert installed() == before


@pytest.mark.long
@pytest.mark.parametrize("place", [(Diagnoser, "_perform"), (Trial, "weigh")], ids=["diagnosis", "decisions"])
def test_a_fault_in_mid_trial_puts_the_job_back_on_its_rung(place, monkeypatch):
    def each_step(model, output):
        if guard.rung == "eager":
            monkeypatch.setattr(*place, failing(KeyError("bug")))

    monkeypatch.delenv("GUARDTRAIN_STRICT")
    guard = MemoryGuard(compile={"backend": leaking_backend()}, fallback="eager", max_growth="12MiB")
    fit(Model(each_step), guard, steps=110)
    assert (guard.rung, guard.state_dict()["verdict"]) == ("leaky", None)
    told = [kind for kind in kinds(guard) if kind != "leak"]
    assert told == ["growth", "fallback", "notice", *["restore"] * (place[0] is Diagnoser)]


@pytest.mark.parametrize(
    "place", [(Ranks, "vote"), (Verdicts, "log"), (levelling, "looks_flat")], ids=["vote", "verdicts", "every review"]
)
def test_a_fault_does_not_lose_the_stop(place, monkeypatch):
    monkeypatch.delenv("GUARDTRAIN_STRICT")
    monkeypatch.setattr(*place, failing(RuntimeError("bug")))
    guard = MemoryGuard(spill=False, max_growth="12MiB", host_limit=used_now() + 80 * MIB)
    with pytest.raises(MemoryLimitReached, match=r"(?s)host_limit.*model\.kept") as caught:
        fit(Model(keep_a_block), guard, steps=1000)
    assert kinds(guard).count("notice") == 1 and os.path.exists(caught.value.checkpoint)


def test_decisions_that_always_fail_cost_two_notices_and_keep_no_samples(monkeypatch):
    monkeypatch.delenv("GUARDTRAIN_STRICT")
    monkeypatch.setattr(Controller, "decide", failing(KeyError("bug")))
    with Guard(Model()) as guard:
        for _ in range(100):
            guard.step()
        assert not guard._session._observer.readers["host"].samples.levels
    assert kinds(guard) == ["notice", "notice"]


def test_a_stop_that_a_fault_in_the_same_step_swallows_is_decided_again(monkeypatch):
    monkeypatch.delenv("GUARDTRAIN_STRICT")
    monkeypatch.setattr(GrowthTracker, "advance", failing(KeyError("bug")))
    with pytest.raises(MemoryLimitReached, match="after step 0"):
        fit(Model(), MemoryGuard(host_limit="2MiB"))


def test_a_loops_guard_lets_go_of_the_model_without_a_collection():
    model, kept = torch.nn.Linear(1, 1), []
    reference = weakref.ref(model)
    gc.disable()
    try:
        with Guard(model, max_growth="12MiB") as guard:
            for _ in range(60):
                kept.append(block(0.5))
                guard.step()
        del model
        assert ("leak" in kinds(guard), reference()) == (True, None)
    finally:
        gc.enable()
