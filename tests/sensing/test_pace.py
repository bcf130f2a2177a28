from types import SimpleNamespace

import pytest

from guardtrain.sensing import pace as module

COST = 0.05


@pytest.fixture
def read(monkeypatch):
    """Takes a reading at a time on a fake clock, and returns when the next is due."""
    clock = SimpleNamespace(now=0.0, cpu=0.0)
    monkeypatch.setattr(module, "now", lambda: clock.now)
    monkeypatch.setattr(module, "cpu_time", lambda: clock.cpu)
    pace = module.Pace(share=0.001, busy_share=0.1)

    def read(at, moved=False):
        clock.now = at
        pace.begin()
        clock.cpu += COST
        pace.end(moved=moved)
        return pace.due_at

    return read


def test_a_calm_value_is_read_at_its_share_and_a_moving_one_at_its_busy_share(read):
    now = 0.0
    for moved, share in ((False, 0.001), (True, 0.1)):
        for _ in range(5):
            before, now = now, read(now, moved)
        assert COST / (now - before) == pytest.approx(share)


def test_a_forced_reading_that_finds_nothing_new_does_not_put_off_the_next(read):
    due_at = read(0.0, moved=True)
    assert read(0.01) == read(0.02) == due_at
