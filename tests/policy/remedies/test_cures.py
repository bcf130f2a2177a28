"""Repeating a release, on SIMULATED jobs."""

from dataclasses import replace

from guardtrain.common.sizes import MIB
from guardtrain.policy.actions import Release
from guardtrain.policy.observations import Released
from tests.policy.simulated_job import BASE, Holder, Job, garbage


def test_a_release_keeps_its_growth_in_check():
    job = Job([garbage(0.5)], 600).run()
    assert (job.kinds, [each.steps_left for each in job.diagnoses]) == (["growth", "release"], [None])
    assert job.level - BASE < 7 * MIB and job.count(Release) < 60


def test_a_release_that_stops_working_is_left_off_after_three_tries():
    job = Job([garbage(0.5, released=100)], 300).run()
    working = Job([garbage(0.5)], 100).run()
    assert (job.kinds, job.diagnoses) == (["growth", "release", "notice"], [])
    assert job.count(Release) == working.count(Release) + 3


def test_once_releasing_has_failed_the_garbage_is_a_leak():
    job = Job([garbage(0.5)], 400, 50, fails={"release": 100}).run()
    assert job.kinds == ["growth", "release", "leak"]


def test_a_leak_beside_garbage_is_still_a_leak():
    job = Job([garbage(1), Holder("kept", 0.5)], 400, 50).run()
    assert [each.cause for each in job.diagnoses] == ["reference_cycles", "retained_tensors"]
    assert job.kinds.count("leak") == 1


def test_only_a_release_that_takes_much_of_the_time_is_spaced_out():
    def releases(seconds, seconds_since):
        class Timed(Job):
            def _act(self, action, now):
                result = super()._act(action, now)
                if isinstance(result, Released):
                    return replace(result, seconds=seconds, seconds_since=seconds_since)
                return result

        job = Timed([garbage(0.5)], 600).run()
        assert job.kinds == ["growth", "release"]
        return job.count(Release)

    untimed = Job([garbage(0.5)], 600).run().count(Release)
    assert releases(seconds=1, seconds_since=1000) == untimed
    assert releases(seconds=0.01, seconds_since=0.1) == untimed  # all of them together are cheap
    assert releases(seconds=1, seconds_since=10) < 0.7 * untimed
