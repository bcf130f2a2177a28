"""The steps that are left, on a rank that shares its limit with three others, and in a job whose epochs differ."""

from dataclasses import dataclass, replace

import pytest

from guardtrain.common.sizes import MIB
from tests.policy.simulated_job import Holder, Job

ROOM_MIB = 22_000
STEPS = 200


@dataclass
class OneOfFour(Job):
    """Something else on the machine takes 3,000 MiB at step 30."""

    ranks_that_leak_too: int = 0
    are_ranks_seen: bool = True

    def _reading(self):
        reading = super()._reading()
        of_ranks = self.ranks_that_leak_too * self.step * MIB
        taken = of_ranks + 3000 * MIB * (self.step >= 30)
        level = of_ranks if self.are_ranks_seen else None
        return replace(reading, detected=reading.detected - taken, sharers=4, sharers_level=level)


@pytest.mark.parametrize("others", [0, 1, 3])
def test_the_room_is_shared_only_among_the_ranks_that_grow(others):
    job = OneOfFour([Holder("kept", 1)], STEPS, room_mib=ROOM_MIB + 3000, ranks_that_leak_too=others).run()
    assert job.controller.steps_left() == pytest.approx(ROOM_MIB / (1 + others) - STEPS, rel=0.02)


def test_ranks_that_cannot_be_seen_may_have_taken_whatever_the_limit_has_lost():
    job = OneOfFour([Holder("kept", 1)], STEPS, room_mib=ROOM_MIB + 3000, are_ranks_seen=False).run()
    assert job.controller.steps_left() == pytest.approx(ROOM_MIB / 4, rel=0.02)


@pytest.mark.parametrize("steps", [430, 500, 580])
def test_what_each_epochs_end_empties_does_not_count_as_a_gain_for_good(steps):
    outputs = Holder("outputs", 3, emptied="epoch", traits={"is_gathered": True})
    job = Job([Holder("kept", 1), outputs], steps, epoch=200, room_mib=5000).run()
    assert job.controller.steps_left() == pytest.approx(5000 - 600 - steps, rel=0.1)


@pytest.mark.parametrize(("holder", "gained"), [({"start": 350}, 130), ({"mib": 0.2, "later": (410, 1)}, 152)])
def test_a_leak_that_is_new_or_has_sped_up_is_forecast_at_its_own_rate(holder, gained):
    job = Job([Holder("kept", **{"mib": 1} | holder)], 480, epoch=200, room_mib=5000).run()
    assert job.controller.steps_left() == pytest.approx(5000 - gained, rel=0.1)


def test_a_leak_is_not_lost_under_the_height_of_a_holder_that_was_emptied():
    job = Job([Holder("kept", 0.5), Holder("warm_up", 2, end=200, emptied=250)], 900).run()
    assert [each.holder for each in job.diagnoses] == ["model.kept"] and job.kinds[-1] == "leak"
