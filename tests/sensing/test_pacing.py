import math
from types import SimpleNamespace

import pytest

from guardtrain.common.sizes import GIB, MIB
from guardtrain.sensing import pacing

COST = 0.05


@pytest.fixture
def read(monkeypatch):
    """Takes a reading at a time on a fake clock, and returns when the next is due."""
    clock = SimpleNamespace(now=0.0, cpu=0.0)
    monkeypatch.setattr(pacing, "now", lambda: clock.now)
    monkeypatch.setattr(pacing, "cpu_time", lambda: clock.cpu)
    pacer = pacing.Pacer(pacing.DETAIL)

    def read(at, moved=False):
        clock.now = at
        pacer.begin()
        clock.cpu += COST
        pacer.end(moved=moved)
        return pacer.due_at

    return read


def test_a_calm_value_is_read_at_its_share_and_a_moving_one_at_its_busy_share(read):
    now = 0.0
    for moved, share in ((False, pacing.CALM_BUDGET), (True, pacing.BUSY_BUDGET)):
        for _ in range(5):
            before, now = now, read(now, moved)
        assert COST / (now - before) == pytest.approx(share)


def test_a_forced_reading_that_finds_nothing_new_does_not_put_off_the_next(read):
    due_at = read(0.0, moved=True)
    assert read(0.01) == read(0.02) == due_at


@pytest.mark.parametrize(
    ("rule", "scale", "small", "large"),
    [
        (pacing.DETAIL, 0, 15 * MIB, 17 * MIB),
        (pacing.LIMIT, GIB, 31 * MIB, 33 * MIB),
        (pacing.FREE_SPACE, 100 * MIB, 3 * MIB, 5 * MIB),
        (pacing.FREE_SPACE, GIB, 20 * MIB, 21 * MIB),
    ],
)
def test_a_large_move_either_way_does_not_wait_for_the_budget(rule, scale, small, large):
    pacer = pacing.Pacer(rule)
    pacer.begin(gauge=GIB)
    pacer.end()
    are_due = [pacer.is_due(0.0, GIB + move, scale) for move in (small, -small, large, -large)]
    assert are_due == [False, False, True, True]
    assert pacer.is_due(pacer.due_at, GIB, scale)


def first_count(unseen_mib, room=100 * GIB):
    """The second at which a process of 2 GiB with four workers is counted. It is read ten times a second."""
    gate = pacing.LargeProcessGate(0.0)
    gate.room = room
    gate.note_new_workers()
    for now in (tenths / 10 for tenths in range(10_000)):
        unseen = unseen_mib(now) * MIB
        if gate.is_due(now, unseen=unseen, size=2 * GIB, processes=5):
            return now
    return None


@pytest.mark.parametrize(
    ("unseen_mib", "second"),
    [
        (lambda now: 40, None),
        (lambda now: 200, 200),  # what new workers copy waits until the calm budget has paid for the count
        (lambda now: now, 200),
        (lambda now: 20 * now, 3.5),
        (lambda now: 200 * (now > 50), 50),
        (lambda now: 600, 0),
        (lambda now: math.inf, 0),
    ],
)
def test_copies_in_a_large_process_are_counted_at_once_only_if_they_are_fast_or_large(unseen_mib, second):
    assert first_count(unseen_mib) == pytest.approx(second, abs=0.3)


def test_with_little_room_nothing_of_note_waits():
    assert first_count(lambda now: 50, room=500 * MIB) == 0
