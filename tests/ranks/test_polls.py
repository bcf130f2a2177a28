"""The rules of agreement, by simulation. tests/ranks/test_lightning_ranks.py has real processes."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import HashStore

from guardtrain.ranks.polls import PATIENCE_SECONDS, Polls, first_of
from guardtrain.ranks.schedule import RankStatus
from guardtrain.ranks.store import AgreementEnded
from tests.ranks.simulated_ranks import SimulatedRanks


class PlainStore:
    def __init__(self):
        self.store = HashStore()

    def ask(self, method, key, *arguments):
        return getattr(self.store, method)([key] if method == "check" else key, *arguments)


def requesters(seed, size, steps, count):
    dice = random.Random(seed)
    return frozenset((dice.randrange(size), dice.randint(1, steps)) for _ in range(count))


def assert_acted_alike(job):
    """A rank that dies may miss the last thing that the others did. Nothing else differs."""
    longest = max(job.acted.values(), key=len)
    assert all(acts == longest[: len(acts)] for acts in job.acted.values())
    assert sum(acts != longest for acts in job.acted.values()) <= job.deaths
    return longest


@pytest.mark.long
@pytest.mark.parametrize(
    ("seed", "faults"),
    [(1, {}), (2, {"stalls": 2, "sync_every": 7}), (3, {"deaths": 3, "sync_every": 50}), (4, {"deaths": 1, "gap": 1})],
)
def test_a_thousand_ranks_never_act_at_different_steps(seed, faults):
    job = SimulatedRanks(1000, 24, seed, requesters=requesters(seed, 1000, 16, 3) | {(5, 1)}, **faults).run()
    assert assert_acted_alike(job)
    assert faults or not job.ends


@pytest.mark.slow
@given(
    st.integers(0, 2**32),
    st.integers(2, 9),
    st.fixed_dictionaries(
        {
            "sync_every": st.sampled_from([1, 3, 100]),
            "gap": st.sampled_from([1, 3, 4096]),
            "stalls": st.integers(0, 6),
            "stall_seconds": st.sampled_from([PATIENCE_SECONDS - 0.1, PATIENCE_SECONDS, 7, 12]),
            "deaths": st.integers(0, 2),
            "overtaking": st.sampled_from([0.1, 0.9]),
        }
    ),
)
def test_nor_do_a_few_whatever_befalls_them(seed, size, faults):
    assert_acted_alike(SimulatedRanks(size, 40, seed, requesters=requesters(seed, size, 40, 8), **faults).run())


@pytest.mark.slow
@given(st.integers(0, 2**32), st.integers(1, 30))
def test_near_a_limit_a_request_is_acted_on_after_the_next_step(seed, step):
    job = SimulatedRanks(4, 32, seed, gap=1, requesters={(2, step)}, overtaking=0.5).run()
    assert assert_acted_alike(job) == [(step + 1, None), (step + 1, [2])]


def test_far_from_one_it_takes_about_a_second():
    job = SimulatedRanks(4, 600, seconds_a_step=0.01, requesters={(2, 400)}).run()
    assert 400 < assert_acted_alike(job)[0][0] <= 500


def test_a_rank_that_is_late_once_delays_the_action_by_a_step():
    job = SimulatedRanks(2, 10, gap=1, requesters={(0, 4)}, stalled={(1, 5)}).run()
    assert (assert_acted_alike(job)[0][0], job.ends) == (6, {})


def test_one_that_is_late_twice_ends_the_agreement_on_all():
    job = SimulatedRanks(3, 10, gap=1, requesters={(0, 4)}, stalled={(1, 5), (1, 6)}).run()
    assert not assert_acted_alike(job)
    assert len(job.ends) == 3 and all("did not reach the step" in why for why in job.ends.values())


@pytest.mark.slow
def test_a_healthy_rank_asks_the_store_about_once_a_second_and_nothing_piles_up():
    job = SimulatedRanks(8, 2000, requesters=requesters(0, 8, 2000, 50)).run()
    assert job.store.num_keys() == 8 + 1  # the name of each rank's last run, and of the latest
    assert len(job.acted[0]) > 60 and job.most_keys <= job.store.num_keys() + 3
    healthy = SimulatedRanks(8, 2000).run()
    assert healthy.requests / 8 / healthy.now < 2


def test_each_run_on_the_same_store_has_keys_of_its_own():
    store = PlainStore()
    first = [Polls(store, rank, 2) for rank in (0, 1)]
    first[0].end("a crash")
    second = [Polls(store, rank, 2) for rank in (1, 0)]
    assert first[0].name == first[1].name != second[0].name == second[1].name
    assert not second[0].poll(1, RankStatus())


def test_a_rank_waits_for_as_long_as_another_sends_heartbeats():
    store, clock = PlainStore(), [0.0]
    polls = Polls(store, 0, 2, now=lambda: clock[0])
    with pytest.raises(AgreementEnded, match="stopped responding"):
        for pause in polls.all_reduce("save", None, first_of):
            clock[0] += pause
            store.ask("add", polls.heartbeat, int(clock[0] < 100))
    assert 100 < clock[0] <= 101 + 2 * PATIENCE_SECONDS


def test_and_not_at_all_for_one_whose_process_has_ended():
    with pytest.raises(AgreementEnded):
        next(Polls(PlainStore(), 0, 2, has_lost_a_rank=lambda: True).all_reduce("save", None, first_of))


def test_deleted_keys_end_the_agreement():
    store = PlainStore()
    polls = Polls(store, 0, 2)
    polls.poll(1, RankStatus())
    store.ask("delete_key", polls.schedule.key)
    with pytest.raises(AgreementEnded, match="were deleted"):
        polls.poll(2, RankStatus())
