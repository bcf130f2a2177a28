"""Growth against leak, where a verdict needs what a real run reads and counts. tests/policy has the rest."""

import logging
import re
from collections import deque

import numpy as np
import pytest
import torch

from guardtrain import MemoryGuard
from tests.training import MIB, Archiving, Model, batches, block, fit, keep_a_block, kinds, make_trainer, used_now

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
RESULTS = []


def guarded(model, guard=None, **options):
    guard = guard or MemoryGuard(max_growth="12MiB")
    fit(model, guard, **options)
    return guard


def shown(caplog):
    return [record for record in caplog.records if record.name == "guardtrain"]


def test_a_healthy_run_is_silent(caplog, capsys):
    guard = guarded(Model(), steps=200, epoch=50, validation=2)
    assert (guard.events, guard.diagnoses, guard.rung, shown(caplog)) == ([], [], "eager", [])
    assert "guardtrain" not in capsys.readouterr().err


@pytest.mark.traced
def test_growth_that_outlives_an_epoch_gets_one_warning_with_the_card(caplog, capsys):
    seen = []
    guard = guarded(Model(keep_a_block), MemoryGuard(max_growth="12MiB", on_event=seen.append), steps=240, epoch=80)
    assert kinds(guard) == ["growth", "leak"]
    assert guard.events[0].step < 80 < guard.events[1].step
    assert seen == guard.events
    (record,) = shown(caplog)
    assert record.levelno == logging.WARNING
    lines = record.getMessage().splitlines()
    assert lines[0].startswith("guardtrain: host memory is leaking 0.50 MiB a step (+")
    assert [line[:12] for line in lines[1:]] == [
        f"  {name:<10}" for name in ("Cause:", "Held by:", "", "Made at:", "", "Outlook:", "Fix:")
    ]
    assert lines[5].strip() == "model.kept.append(block(0.5))"
    assert capsys.readouterr().err.count("Held by:  model.kept") == 1


def test_growth_in_a_last_epoch_that_fits_is_unconfirmed(caplog):
    guarded(Model(keep_a_block), steps=100)
    (record,) = shown(caplog)
    assert record.levelno == logging.INFO
    assert "unconfirmed" in record.getMessage()


class Clears(Model):
    def on_train_epoch_end(self):
        self.kept.clear()


def test_what_each_epoch_gives_back_is_no_leak():
    assert kinds(guarded(Clears(keep_a_block), steps=300, epoch=100)) == ["growth"]


class Gathers(Clears):
    def test_step(self, batch, batch_idx):
        self.kept.append(block(0.5))

    def on_test_epoch_end(self):
        self.kept = []

    def predict_step(self, batch, batch_idx):
        return block(0.5)


@pytest.mark.parametrize("stage", ["fit", "test", "predict"])
def test_outputs_that_are_gathered_are_too_big_and_no_leak(stage):
    guard = MemoryGuard(max_growth="12MiB", host_limit=used_now() + 60 * MIB, on_limit="warn")
    getattr(make_trainer(guard, max_epochs=2), stage)(Gathers(keep_a_block), batches(200))
    (card,) = [event for event in guard.events if "too big" in event.message]
    needs = float(re.search(r"need about ([\d.]+) MiB", card.message)[1])
    assert card.kind == "notice" and needs == pytest.approx(100, rel=0.1)
    assert ("return_predictions=False" in card.diagnosis.advice) is (stage == "predict")
    assert not any(word in event.message for event in guard.events for word in ("leak", "clear"))


def test_only_the_holder_that_outlives_the_epoch_is_a_leak():
    model = Clears(
        lambda model, output: (model.kept.append(np.ones(40 * MIB // 1024)), model.forever.append(block(0.5)))
    )
    model.forever = []
    guard = guarded(model, steps=400, epoch=100)
    assert [event.diagnosis.holder for event in guard.events if event.kind == "leak"] == ["model.forever"]


class Capped(Model):
    def remember(self, output):
        self.kept.append(block(0.5))
        if len(self.kept) > self.size:
            self.kept.pop(0)


def test_a_holder_with_a_bound_that_fits_is_no_leak():
    by_type, by_code = Model(keep_a_block), Capped(Capped.remember)
    by_type.kept, by_code.size = deque(maxlen=150), 150
    for model in (by_type, by_code):
        guard = guarded(model, steps=220, epoch=30)
        assert kinds(guard) == ["growth"], guard.events[-1].message


class Windows(Model):
    def slice_a_list(self, output):
        self.kept.append(block(0.5))
        self.kept = self.kept[-self.size :]

    def wrap_an_index(self, output):
        self.ring[self.global_step % self.size] = block(0.5)

    def slice_a_tensor(self, output):
        self.bank = torch.cat([block(0.5)[None], self.bank])[:80].detach()


@pytest.mark.long
@pytest.mark.parametrize("remember", [Windows.slice_a_list, Windows.wrap_an_index, Windows.slice_a_tensor])
def test_nor_is_one_that_is_sliced_or_wraps_around(remember):
    model = Windows(remember)
    model.size, model.ring, model.bank = 80, {}, block(0.5)[None]
    guard = guarded(model, steps=100, epoch=30)
    assert "growth" in kinds(guard) and "leak" not in kinds(guard)


def test_an_ignored_holder_is_forecast_but_no_leak():
    guard = guarded(Model(keep_a_block), MemoryGuard(max_growth="12MiB", ignore="*.kept"), steps=120, epoch=20)
    assert kinds(guard) == ["growth"]
    assert guard.diagnoses[0].steps_left > 0


def test_a_leak_that_levels_off_is_withdrawn():
    guard = guarded(Archiving(steps=90), steps=250)
    assert (kinds(guard), guard.diagnoses) == (["growth", "leak", "notice"], [])
    assert "is withdrawn" in guard.events[-1].message


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_end"])
def test_a_leak_between_steps(hook):
    class Snapshots(Model):
        def snapshot(self):
            self.kept.append(block(8))

    setattr(Snapshots, hook, Snapshots.snapshot)
    guard = guarded(Snapshots(), steps=320, epoch=40, validation=1)
    assert "leak" in kinds(guard)
    assert (guard.diagnoses[0].holder, guard.diagnoses[0].location.split()[-1]) == ("model.kept", "snapshot")
    assert guard.diagnoses[0].bytes_per_step == pytest.approx(8 * MIB / 40, rel=0.3)


def test_a_very_fast_leak_is_named_within_a_few_dozen_steps():
    guard = guarded(Model(lambda model, output: model.kept.append(block(40))), MemoryGuard(), steps=24)
    assert kinds(guard) == ["growth", "leak"]
    assert guard.diagnoses[0].holder == "model.kept"


def test_the_first_touch_of_older_memory_is_not_growth():
    ring = np.zeros((150, MIB // 16))
    assert guarded(Model(lambda model, output: ring[model.global_step].fill(1)), steps=150).events == []


def test_memory_that_climbs_from_fit_to_fit():
    guards = []
    for _ in range(6):
        model = Model()
        model.register_buffer("table", block(20))
        RESULTS.append(model)
        guards.append(guarded(model, steps=2))
    RESULTS.clear()
    (leak,) = [event for guard in guards for event in guard.events]
    assert (leak.kind, leak.diagnosis.holder) == ("leak", f"{__name__}.RESULTS (Model)")
    assert "from one fit to the next" in leak.message


def test_a_sweep_that_keeps_nothing_is_silent_and_flat():
    before = used_now()
    for _ in range(6):
        model = Model()
        model.register_buffer("table", block(20))
        assert guarded(model, steps=2).events == []
    assert used_now() - before < 70 * MIB
