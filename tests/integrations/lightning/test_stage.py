"""What a stage leaves behind, and what it does in a Lightning that lacks a private name."""

import pickle
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.fabric.plugins.io import torch_io
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.utils.data._utils import signal_handling

from guardtrain import MemoryGuard, MemoryLimitReached
from guardtrain.common.faults import Feature
from guardtrain.patching import lookup
from guardtrain.patching.table import PATCHED_NAMES, Row
from guardtrain.resume.refusals import JobRefused
from tests.resume.support import QUIET, STEPS, CrashAt, Run, crash, guards_files, interrupt, new_process, steps_run
from tests.training import Model, assert_same_weights, batches, fit, make_trainer

pytestmark = QUIET
MISSING = "has no lightning.pytorch.trainer.trainer.Trainer._made_up"
OPTIONAL = [
    Feature[name]
    for name in ("SAVING", "SIGNALS", "SKIPPING", "RECYCLING", "LOGGER_RUN", "USERS_LOGGER", "POSITION", "STATE")
]


@pytest.fixture(autouse=True)
def in_a_new_process():
    new_process()


def patches_on(trainer):
    """Name each attribute of Lightning's objects that stands in for a method, or that is the guard's."""
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    writer = trainer.strategy.checkpoint_io
    loops = [fit_loop, epoch_loop, epoch_loop.val_loop, epoch_loop.automatic_optimization, epoch_loop._results]
    others = [trainer, trainer.strategy, trainer.precision_plugin, trainer._checkpoint_connector, writer]
    found = [
        name
        for owner in (*loops, *others, writer.checkpoint_io)
        for name, value in vars(owner).items()
        if name in PATCHED_NAMES or type(value).__module__.startswith("guardtrain")
    ]
    functions = [torch_io._atomic_save, torch_io.pl_load, signal_handling._set_worker_signal_handlers]
    homes = [getattr(function, "__module__", "guardtrain") for function in functions]
    homes += [type(loader).__module__ for loader in fit_loop._combined_loader.flattened]
    return found + [home for home in homes if home.startswith(("guardtrain", "functools"))]


class NotesPatches(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        self.has_seen_some = bool(patches_on(trainer))


@pytest.mark.slow
def test_no_patch_outlasts_a_fit_that_stops_fails_or_finishes():
    def start(crashes_at, **guard):
        new_process()
        guard = MemoryGuard(resume="job", on_oom="skip", **guard)
        saver = ModelCheckpoint("mine", every_n_train_steps=2)
        options = {"enable_checkpointing": True, "plugins": [AsyncCheckpointIO()], "max_steps": STEPS}
        trainers.append(make_trainer(guard, saver, NotesPatches(), CrashAt(crashes_at), **options))
        trainers[-1].fit(Model(), batches(4), batches(1))

    trainers = []
    with pytest.raises(MemoryLimitReached):
        start(None, host_limit="2MiB")
    with pytest.raises(ZeroDivisionError):
        start(5)
    start(None)
    for trainer in trainers:
        guard, notes, *_ = trainer.callbacks
        assert notes.has_seen_some and patches_on(trainer) == []
        assert guard._stage is None


def test_a_callback_pickles_without_its_stage_or_the_model():
    guard = MemoryGuard(max_growth="12MiB")
    copies = []
    fit(Model(lambda *_: copies.append(pickle.loads(pickle.dumps(guard)))), guard, steps=1)
    assert copies[0]._options == guard._options and copies[0]._stage is None and "log" not in vars(copies[0])


def test_a_test_within_a_hook_leaves_the_fit_its_own_end():
    class Tests(L.Callback):
        def on_fit_end(self, trainer, model):
            trainer.test(model, batches(1), verbose=False)
            self.records = guards_files()

    guard = MemoryGuard(resume="job")
    tests = Tests()
    fit(Model(), guard, tests, steps=2)
    assert tests.records and not guards_files() and guard._stage is None


def test_a_fit_that_never_heard_of_its_error_gives_way_to_the_next():
    class FailsFirst(L.Callback):
        def on_exception(self, *_):
            raise KeyError

    guard = MemoryGuard(resume="job")
    with pytest.raises(KeyError):
        fit(Model(), FailsFirst(), guard, CrashAt(1), steps=2)
    assert fit(Model(), guard, steps=2).global_step == 2 and not guards_files()


@pytest.fixture
def lack(monkeypatch):
    """Gives a function after which the table has a name for those features that Lightning lacks."""
    table = lookup.TABLE
    monkeypatch.delenv("GUARDTRAIN_STRICT")

    def add_row(*features):
        row = Row("lightning.pytorch.trainer.trainer:Trainer", "Made up.", features, reads="_made_up")
        monkeypatch.setattr(lookup, "TABLE", (*table, row))

    return add_row


def notices(guard):
    return [event.message for event in guard.events if MISSING in event.message]


@pytest.mark.slow
@pytest.mark.parametrize("feature", [Feature.WATCHING, *OPTIONAL], ids=lambda feature: feature.name)
def test_a_missing_name_costs_one_notice_and_changes_no_result(feature, lack):
    bare = Model()
    fit(bare, steps=3, validation=1)
    lack(feature)
    heard = []
    guard = MemoryGuard(resume=True, on_oom="skip", on_event=heard.append)
    model = Model()
    fit(model, guard, steps=3, validation=1, logger=CSVLogger("logs"))
    assert_same_weights(model, bare)
    (notice,) = notices(guard)
    assert notice.startswith(feature.value) and heard == guard.events
    assert not guards_files()


def test_a_feature_that_the_fit_does_not_use_has_no_notice(lack):
    lack(*OPTIONAL)
    guard = MemoryGuard(on_limit="warn")
    fit(Model(), guard, steps=2)
    assert not notices(guard)


def test_a_guard_that_cannot_watch_does_nothing_and_says_so_once(lack):
    lack(Feature.WATCHING)
    guard = MemoryGuard(host_limit="2MiB")
    model = Model()
    trainer = fit(model, guard, steps=3)
    trainer.test(model, batches(1), verbose=False)
    assert len(guard.events) == 1 and model.batches_run == 3 and not Path("guardtrain").exists()


@pytest.mark.slow
def test_a_guard_that_cannot_save_warns_of_the_limit(lack):
    lack(Feature.SAVING)
    guard = MemoryGuard(host_limit="2MiB")
    model = Model()
    fit(model, guard, steps=3)
    warned = MemoryGuard(host_limit="2MiB", on_limit="warn")
    fit(Model(), warned, steps=3)
    assert [event.kind for event in guard.events[1:]] == [event.kind for event in warned.events] != []
    assert model.batches_run == 3 and not guards_files()


def test_without_skipping_a_failed_allocation_is_raised(lack):
    def run_out(model, output):
        raise torch.OutOfMemoryError("CUDA out of memory")

    lack(Feature.SKIPPING)
    guard = MemoryGuard(on_oom="skip")
    with pytest.raises(torch.OutOfMemoryError):
        fit(Model(run_out), guard, steps=2)
    assert "skip" not in [event.kind for event in guard.events]


def test_without_its_names_a_users_logger_gets_nothing(lack):
    lack(Feature.USERS_LOGGER)
    fit(Model(), MemoryGuard(), steps=2, logger=CSVLogger("logs"), log_every_n_steps=1)
    assert not list(Path("logs").rglob("guard_*.csv"))


@pytest.mark.slow
@pytest.mark.parametrize("feature", [Feature.POSITION, Feature.STATE])
@pytest.mark.parametrize(
    ("resume", "lacks_from_the_start"), [(True, True), ("job", True), ("job", False), (False, True)]
)
def test_a_resume_that_would_need_a_missing_name_is_refused(feature, lacks_from_the_start, resume, lack, monkeypatch):
    run = None if resume else Run(monkeypatch)
    if lacks_from_the_start:
        lack(feature)
    checkpoint = interrupt(resume=resume)
    if run:
        run.next_attempt()
    lack(feature)
    model = Model()
    with pytest.raises(JobRefused, match=f"{MISSING}|could not read the program's state"):
        steps_run(model, resume=resume)
    assert model.batches_run == 0 and Path(checkpoint).exists()


@pytest.mark.slow
def test_an_unnamed_fit_of_a_version_that_had_the_names_is_left_alone(lack):
    checkpoint = interrupt()
    lack(Feature.POSITION)
    assert steps_run() == STEPS and Path(checkpoint).exists()


@pytest.mark.slow
@pytest.mark.parametrize("feature", [Feature.SAVING, Feature.POSITION, Feature.STATE])
def test_the_users_last_checkpoint_is_refused_too(feature, lack):
    def saver():
        return ModelCheckpoint("mine", every_n_train_steps=2, save_last=True)

    lack(feature)
    crash(Model(), 5, saver(), resume="job")
    with pytest.raises(JobRefused):
        steps_run(None, saver(), resume="job", enable_checkpointing=True, ckpt_path="last")


def test_without_resume_a_checkpoint_loads_as_lightning_does(lack):
    lack(Feature.POSITION)
    checkpoint = interrupt(resume=False)
    assert steps_run(resume=False, ckpt_path=checkpoint) == STEPS - 1
    assert Path(checkpoint).exists()
