"""Slurm's allocation where no cgroup enforces it, through a real Trainer. The cgroup is a folder that imitates one."""

from pathlib import Path

import pytest

from guardtrain import MemoryGuard, MemoryLimitReached
from tests.sensing.fake_cgroup import mount, write_v2
from tests.training import MIB, Model, block, fit, kinds, used_now

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
ROOM_MIB = 120


@pytest.fixture(autouse=True)
def allocation(as_the_first_fit, tmp_path, monkeypatch):
    """Gives its bytes, which leave the job `ROOM_MIB`."""
    fit(Model(), steps=1)  # loads what that would, so that the room is the job's
    mount(tmp_path, monkeypatch, "0::/\n", [("/", tmp_path / "node", "cgroup2 cgroup2 rw")])
    mib = used_now() // MIB + ROOM_MIB
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(mib))
    return mib * MIB


def keep_two(model, output):
    model.kept.append(block(2))


def warnings_of(guard):
    return [event for event in guard.events if "Nothing is known to enforce" in event.message]


def saved_steps(guard):
    return [event.step for event in guard.events if event.kind == "checkpoint"]


def test_a_job_that_grows_past_it_is_saved_and_warned_once_and_finishes():
    fit(model := Model(keep_two), guard := MemoryGuard(spill=False, dirpath="saved"), steps=100)
    (warning,) = warnings_of(guard)
    assert model.batches_run == 100 and "stop" not in kinds(guard)
    assert warning.kind == "notice" and "about to reach" in warning.message and "Slurm limit" in warning.message
    assert warning.step == pytest.approx(ROOM_MIB / 2, abs=15) and warning.step in saved_steps(guard)
    assert list(Path("saved").glob("*.ckpt")) == []


def test_so_is_one_that_leaps_past_it_and_a_later_leak_is_still_diagnosed():
    def leap_then_leak(model, output):
        if model.global_step == 20:
            model.table = block(ROOM_MIB + 30)
        elif model.global_step > 30:
            model.kept.append(block(0.5))

    fit(
        Model(leap_then_leak),
        guard := MemoryGuard(spill=False, dirpath="saved", max_growth="12MiB"),
        steps=160,
        epoch=20,
    )
    (warning,) = warnings_of(guard)
    assert warning.step == 20 and "is past" in warning.message and 20 in saved_steps(guard)
    assert [each.holder for each in guard.diagnoses] == ["model.kept"]


def test_a_validation_run_that_grows_past_it_goes_on_too():
    class Gathering(Model):
        def validation_step(self, batch, batch_idx):
            keep_two(self, None)

    options = {"steps": 20, "epoch": 10, "validation": 80, "num_sanity_val_steps": 0}
    fit(model := Gathering(), guard := MemoryGuard(spill=False, dirpath="saved"), **options)
    (warning,) = warnings_of(guard)
    assert len(model.kept) == 160 and "a validation batch" in warning.message and "resume" not in warning.message
    assert saved_steps(guard)


def test_with_warn_nothing_is_saved():
    fit(Model(keep_two), guard := MemoryGuard(dirpath="saved", on_limit="warn"), steps=100)
    assert (len(warnings_of(guard)), saved_steps(guard)) == (1, [])


@pytest.mark.parametrize(("beyond_mib", "warnings"), [(-20, 0), (60, 1)])
def test_the_users_own_budget_still_stops_it(beyond_mib, warnings, allocation):
    guard = MemoryGuard(spill=False, dirpath="saved", host_limit=allocation + beyond_mib * MIB)
    with pytest.raises(MemoryLimitReached, match="host_limit") as stop:
        fit(model := Model(keep_two), guard, steps=200)
    assert model.batches_run == pytest.approx((ROOM_MIB + beyond_mib) / 2, abs=15)
    assert len(warnings_of(guard)) == warnings and Path(stop.value.checkpoint).exists()


@pytest.mark.parametrize("beyond_mib", [2, 80])
def test_it_stops_before_a_cgroups_limit_above_it(beyond_mib, allocation, tmp_path):
    """The cgroup is the node's, which other jobs have filled so far that it leaves little more than Slurm's figure."""
    limit = 2 * allocation
    others = limit - allocation - beyond_mib * MIB

    def keep_and_charge(model, output):
        keep_two(model, output)
        write_v2(tmp_path / "node", limit, others + used_now())

    write_v2(tmp_path / "node", limit, others + used_now())
    with pytest.raises(MemoryLimitReached, match="container limit") as stop:
        fit(Model(keep_and_charge), MemoryGuard(spill=False, dirpath="saved"), steps=200)
    left = limit - int((tmp_path / "node/memory.current").read_text())
    assert 6 * MIB < left < 40 * MIB and Path(stop.value.checkpoint).exists()
