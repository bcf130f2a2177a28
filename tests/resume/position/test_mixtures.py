"""A resume sees the generators of a dataset's members, and into batches that are mappings."""

from functools import partial

import pytest

from guardtrain import MemoryGuard, MemoryLimitReached
from tests.resume.position.jobs import Job, restarted, start, tight_guard
from tests.resume.position.mixtures import STORED, chained, concatenated, decode
from tests.training import assert_same_weights, kinds

pytestmark = [pytest.mark.usefixtures("as_the_first_fit"), pytest.mark.filterwarnings("ignore:Be aware that when")]


@pytest.fixture(autouse=True)
def job_that_takes_mappings(monkeypatch):
    monkeypatch.setattr(Job, "on_after_batch_transfer", decode)


def rows(model):
    """Each sample that was trained on, as its number and its random augmentation."""
    return [row for entry in model.trail if isinstance(entry[0], int) for row in entry[2]]


@pytest.mark.long
@pytest.mark.parametrize(
    "data",
    [concatenated, partial(concatenated, num_workers=2), chained],
    ids=["concatenated", "in workers", "chained"],
)
def test_a_job_that_is_stopped_twice_ends_as_if_it_never_was(data):
    whole = start(data)
    model, guards = restarted(data, {3, 7})
    assert model.trail == whole.trail
    assert_same_weights(model, whole)
    assert len(guards) == 3
    assert not any("notice" in kinds(guard) for guard in guards)


@pytest.mark.slow
def test_a_stream_of_mappings_that_has_changed_is_told_of():
    with pytest.raises(MemoryLimitReached) as stop:
        start(chained, tight_guard(), stops={3})
    guard = MemoryGuard()
    start(partial(chained, first=100), guard, ckpt_path=stop.value.checkpoint)
    assert "yields other batches" in guard.events[0].message


def test_an_earlier_versions_checkpoint_of_a_stream_resumes_at_its_sample():
    """The generator that the checkpoint lacks stays where reading forward has taken it."""
    guard = MemoryGuard()
    model = start(chained, guard, ckpt_path=STORED / "chained.ckpt")
    assert rows(model)[:4] == rows(start(chained))[8:12]
    assert guard.events == []


def test_an_earlier_versions_checkpoint_of_a_concatenation_resumes_at_its_sample():
    guard = MemoryGuard()
    model = start(concatenated, guard, ckpt_path=STORED / "concatenated.ckpt")
    assert [number for number, _ in rows(model)] == [*range(8, 12), *range(12), *range(12)]
    assert guard.events == []
