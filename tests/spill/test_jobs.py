"""Spilling in real Trainers and loops."""

import contextlib
import gc
import json
import multiprocessing
import signal

import lightning.pytorch as L
import numpy as np
import pytest
import torch

from guardtrain import Guard, MemoryGuard, MemoryLimitReached
from guardtrain.log.format.curves import SPILLED
from guardtrain.sensing.host import HostSensor
from tests.processes import run_forked
from tests.resume.support import CrashAt, new_process
from tests.spill.support import Keeper, spill, spill_files
from tests.training import (
    MIB,
    Model,
    batches,
    block,
    fit,
    kinds,
    leak_natively,
    load_log,
    make_trainer,
    of_this_process,
    used_now,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]

ROOM_MIB = 90
STEPS = 110


def guard_with_little_room(**options):
    fit(Model(), MemoryGuard(), steps=2)  # so that no import comes later
    return MemoryGuard(host_limit=used_now() + ROOM_MIB * MIB, **{"spill": "spill", **options})


def keep_its_number(model, output):
    model.kept.append(block(2) * len(model.kept))


def has_its_numbers(kept):
    return all((value == number).all() for number, value in enumerate(kept))


def card_of(guard, kind):
    (message,) = [event.message for event in guard.events if event.kind == kind]
    return message


def test_a_leak_goes_on_with_the_same_weights_and_keeps_its_card(tmp_path):
    plain = Model()
    fit(plain, steps=STEPS)
    guard = guard_with_little_room(dirpath="guard")
    model = Model(keep_its_number)
    fit(model, guard, steps=STEPS)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert has_its_numbers(model.kept)
    assert kinds(guard).index("checkpoint") < kinds(guard).index("spill")
    assert "model.kept" in card_of(guard, "leak")
    assert all(text in card_of(guard, "spill") for text in ("model.kept", str(tmp_path / "spill"), "more steps"))
    assert "notice" not in kinds(guard)
    assert guard.diagnoses[0].steps_left > ROOM_MIB
    log = load_log("guard")
    assert log.Scalars(SPILLED)[-1].value > 2 * STEPS - ROOM_MIB
    assert max(point.value for point in log.Scalars("memory/host/used_mib")) * MIB < guard._options.host_limit.of(0)


def test_without_it_the_job_stops_or_is_warned(tmp_path):
    with pytest.raises(MemoryLimitReached):
        fit(Model(keep_its_number), guard_with_little_room(spill=False), steps=STEPS)
    guard = guard_with_little_room(on_limit="warn")
    fit(Model(keep_its_number), guard, steps=60)
    assert "notice" in kinds(guard)
    assert not (tmp_path / "spill").exists()


def test_a_job_with_room_never_touches_the_disk(tmp_path):
    fit(Model(keep_its_number), guard_with_little_room(), steps=30)
    assert not (tmp_path / "spill").exists()


def test_what_cannot_be_moved_still_stops_the_job():
    def leak_both(model, output):
        keep_its_number(model, output)
        leak_natively(1)

    guard = guard_with_little_room()
    with pytest.raises(MemoryLimitReached) as stop:
        fit(Model(leak_both), guard, steps=300)
    assert "spill" in kinds(guard)
    assert stop.value.checkpoint


class Gathering(Model):
    def __init__(self):
        super().__init__()
        self.outputs = []
        self.ends = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(np.full(MIB // 2, batch_idx, np.float32))

    def on_validation_epoch_end(self):
        self.ends.append((len(self.outputs), has_its_numbers(self.outputs), sum(spill_files())))
        self.outputs.clear()

    def predict_step(self, batch, batch_idx):
        return block(2) * batch_idx

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end


def test_each_validation_run_uses_no_more_disk_than_its_own_outputs():
    guard = guard_with_little_room()
    model = Gathering()
    fit(model, guard, steps=12, epoch=4, validation=60, num_sanity_val_steps=-1)
    assert [end[:2] for end in model.ends] == 4 * [(60, True)]
    assert all(20 * MIB < end[2] <= 120 * MIB for end in model.ends)
    assert spill_files() == []
    assert "Too big:" in card_of(guard, "spill")
    assert "leak" not in kinds(guard)


def test_a_test_and_a_prediction_that_are_too_big_finish():
    guard = guard_with_little_room()
    model = Gathering()
    trainer = make_trainer(guard)
    trainer.test(model, batches(80))
    assert model.ends[0][:2] == (80, True)
    predictions = trainer.predict(model, batches(80))
    assert has_its_numbers(predictions)
    assert (kinds(guard).count("spill"), kinds(guard).count("leak")) == (2, 0)


def test_a_plain_loop_spills_the_list_in_its_variable():
    model = Model()
    kept = []
    with Guard(model, host_limit=used_now() + ROOM_MIB * MIB, spill="spill") as guard:
        for number in range(STEPS):
            kept.append(block(2) * number)
            guard.step()
    assert has_its_numbers(kept)
    assert sum(spill_files()) > (2 * STEPS - ROOM_MIB) * MIB


def test_the_rank_that_leaks_spills():
    assert json.loads(run_forked("-m", "tests.jobs.spills_on_one_rank").stdout.splitlines()[-1]) == [1]


def test_spilled_pages_that_a_worker_keeps_are_no_growth_of_its_own_and_come_back_as_it_ends():
    keeper = Keeper([block(4) for _ in range(25)])
    worker = multiprocessing.Process(target=signal.pause)
    worker.start()
    with contextlib.closing(HostSensor()) as sensor:
        try:
            with sensor.spilling():
                spill(keeper)
            own, _ = sensor.children.by_process()[worker.pid]
            assert sensor.workers - own > 90 * MIB
            assert sensor.relief < 50 * MIB
        finally:
            worker.kill()
            worker.join()
        sensor.read(exact=True)
        assert 90 * MIB < sensor.relief <= sensor.spilled


class GathersInTraining(Model):
    def __init__(self):
        super().__init__()
        self.outputs = []
        self.total = 0.0

    def training_step(self, batch, batch_idx):
        self.outputs.append(block(1) * batch_idx)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.total += sum(float(output[-1]) for output in self.outputs)
        self.outputs.clear()


class NotesMemory(L.Callback):
    def __init__(self):
        self.own = of_this_process(highest=0)

    def on_validation_batch_start(self, *_):
        self.own.highest = max(self.own.highest, used_now())


@pytest.mark.long
def test_outputs_that_were_spilled_are_resumed_onto_the_disk():
    def train(guard, *callbacks):
        model = GathersInTraining()
        notes = NotesMemory()
        fit(model, guard, notes, *callbacks, steps=200, validation=1, val_check_interval=180, num_sanity_val_steps=0)
        return model.total, notes.own.highest

    options = {"resume": "job", "dirpath": "guard"}
    with pytest.raises(ZeroDivisionError):
        train(guard_with_little_room(**options), CrashAt(170))
    new_process()
    gc.collect()
    guard = guard_with_little_room(**options)
    total, highest = train(guard, CrashAt(-1))
    assert next(event.step for event in guard.events if event.kind == "resume") > ROOM_MIB
    assert total == sum(range(200))
    assert highest < guard._options.host_limit.of(0)
