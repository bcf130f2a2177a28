"""Rank 0 waits for a value only while it may still come. The ranks here are calls, on a real store."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from guardtrain import torch_internals
from guardtrain.ranks import gathering
from guardtrain.ranks.gathering import gather


class Pauses:
    """A SIMULATED clock for rank 0. The other rank does what is `due` during rank 0's next pause."""

    def __init__(self):
        self.seconds = 0.0
        self.due = []

    def sleep(self, seconds):
        self.seconds += seconds
        while self.due:
            self.due.pop()()


@pytest.fixture
def store(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(torch_internals, "default_store", lambda: store)
    return store


@pytest.fixture
def pauses(store, monkeypatch):
    pauses = Pauses()
    monkeypatch.setattr(gathering, "time", SimpleNamespace(sleep=pauses.sleep, monotonic=lambda: pauses.seconds))
    return pauses


def send(moment, value="second"):
    gather("position", moment, value, rank=1, world_size=2)


def receive(moment):
    return gather("position", moment, "first", rank=0, world_size=2)


def test_a_slower_rank_is_waited_for_and_no_key_is_left(pauses, store):
    pauses.due.append(lambda: send([3, "batch"]))
    assert receive([3, "batch"]) == ["first", "second"]
    assert store.num_keys() == 0


@pytest.mark.parametrize("elsewhere", [[3, "step_end"], [2, "batch"], [4, "batch"]])
def test_a_rank_that_saves_elsewhere_is_not_waited_for(pauses, elsewhere):
    send(elsewhere)
    assert receive([3, "batch"]) == ["first", None]
    assert pauses.seconds == 0


def test_a_rank_that_has_no_value_is_not_waited_for(pauses):
    send([3, "batch"], None)
    assert receive([3, "batch"]) == ["first", None]
    assert pauses.seconds == 0


def test_a_value_that_came_too_late_does_not_cost_the_next_save_its_own(pauses):
    assert receive([3, "batch"]) == ["first", None]
    assert 30 < pauses.seconds < 34
    send([3, "batch"], "late")
    pauses.due.append(lambda: send([4, "batch"]))
    assert receive([4, "batch"]) == ["first", "second"]


def test_a_value_that_an_earlier_attempt_left_is_passed_over(pauses):
    send([90, "batch"], "old")
    pauses.due.append(lambda: send([3, "batch"]))
    assert receive([3, "batch"]) == ["first", "second"]
