import threading

from guardtrain.checkpoint.collective import write_together
from guardtrain.common import console
from guardtrain.engine import words
from guardtrain.policy.actions import StopReason
from guardtrain.policy.observations import Reading
from guardtrain.ranks import polls
from tests.training import MIB


def test_a_rank_whose_save_has_failed_shows_the_error_while_it_still_waits(monkeypatch):
    shown, was_shown = [], threading.Event()
    monkeypatch.setattr(polls, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(console, "show", lambda text, level: shown.append(text) or was_shown.set())

    def first(topic, own):
        return was_shown.wait(60) and own

    failure = write_together(lambda path: 1 / 0, "path", "on rank 1, ", first, may_have_collectives=True)
    assert failure == "on rank 1, ZeroDivisionError: division by zero" and failure in shown[0]


def test_a_stop_under_a_shared_limit_says_that_it_is_shared():
    reading = Reading(513 * MIB, detected=520 * MIB, capacity=800 * MIB, scope="Slurm", sharers=2)
    text = words.describe_stop(StopReason("host", reading, reading.level, MIB, True))
    assert text.endswith("the 800 MiB Slurm limit, which 2 ranks share.")
