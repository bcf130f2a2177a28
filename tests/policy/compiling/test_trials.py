"""Trials of rungs, on SIMULATED jobs."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.sizes import MIB
from guardtrain.policy.actions import SetRung
from guardtrain.policy.arrangement import on_rung
from guardtrain.policy.findings import Recompiles
from guardtrain.policy.leaks.states import State
from tests.policy.simulated_job import LADDER, Holder, Job, garbage, in_compiled_code

EVERY_RUNG = (0, 1, 2)


def settled_on(index):
    return SetRung(on_rung(index), on_rung(index))


@pytest.mark.parametrize(("leaky", "rung"), [((0,), 1), ((0, 1), 2)])
def test_the_job_stays_on_the_first_rung_that_stops_the_growth(leaky, rung):
    job = Job([in_compiled_code(0.5, leaky)], 300, rungs=LADDER).run()
    assert job.kinds == ["growth", *["fallback"] * rung, "leak"]
    assert (job.wish, [each.cause for each in job.diagnoses]) == (settled_on(rung), ["compile"])


@pytest.mark.slow
def test_the_rung_is_restored_if_eager_grows_too_and_is_not_tried_again():
    job = Job([in_compiled_code(0.5, EVERY_RUNG)], 5000, rungs=LADDER).run()
    assert [kind for kind in job.kinds if kind != "leak"] == ["growth", "fallback", "fallback", "restore"]
    assert job.wish == settled_on(0) and "Ruled out: compilation" in job.diagnoses[0].advice


def test_a_rung_that_ends_part_of_the_growth_is_kept_and_the_rest_is_diagnosed():
    rest = Holder("native", 0.42, traits={"cause": "native"})
    job = Job([in_compiled_code(0.6), rest], 300, rungs=LADDER).run()
    rates = {each.cause: each.bytes_per_step / MIB for each in job.diagnoses}
    assert (job.rung, rates) == (1, pytest.approx({"compile": 0.6, "native": 0.42}))


@pytest.mark.long
@pytest.mark.parametrize(("kept_in_eager", "rung"), [(0, 1), (0.04, 1), (0.1, 0)])
def test_the_trial_of_a_storm_counts_no_garbage_whenever_python_collects_it(kept_in_eager, rung):
    for period in range(5, 120):
        storm, rest = in_compiled_code(0.1), Holder("rest", kept_in_eager, rungs=(1,))
        storm.traits["recompiles"] = Recompiles("shape", "x")
        job = Job([storm, rest, garbage(0.1, rungs=(1,), emptied=period)], 260, rungs=LADDER[::2]).run()
        assert (job.count(SetRung), job.wish) == (2, settled_on(rung)), period


def test_growth_under_max_growth_that_will_not_reach_the_limit_keeps_its_rung():
    job = Job([in_compiled_code(0.5)], 400, max_growth_mib=1000, rungs=LADDER).run()
    assert (job.kinds, job.count(SetRung)) == (["growth", "leak"], 0)


@pytest.mark.slow
def test_a_trial_is_given_up_and_the_rung_restored_at_whichever_step_the_diagnosis_fails():
    whole = Job([in_compiled_code(0.5, EVERY_RUNG)], 300, rungs=LADDER).run()
    for step in range(whole.step_of("fallback") + 1, whole.step_of("restore")):
        job = Job([in_compiled_code(0.5, EVERY_RUNG)], 300, rungs=LADDER, fails={"diagnosis": step}).run()
        assert (job.step_of("restore"), job.wish, job.kinds.count("leak")) == (step, settled_on(0), 1)


@pytest.mark.slow
@pytest.mark.parametrize("others", [1, 2])
@pytest.mark.parametrize(("leaky", "rung"), [((0,), 1), (EVERY_RUNG, 0)])
def test_another_ranks_trial_neither_clears_compilation_nor_holds_the_job_on_its_rung(others, leaky, rung):
    for start in range(70, 110, 4):
        in_trial = dict.fromkeys(range(start, start + 13), others)
        job = Job([in_compiled_code(1, leaky)], 500, max_growth_mib=60, rungs=LADDER)
        job.others_rung = lambda step, in_trial=in_trial: in_trial.get(step, 0)
        assert (job.run().wish, job.rung) == (settled_on(rung), rung), start


@pytest.mark.long
@given(st.floats(0.3, 8), st.sets(st.integers(0, 2)), st.floats(0, 4), st.integers(0, 1000), st.integers(20, 900))
def test_every_trial_ends_on_a_settled_rung(mib, rungs, noise_mib, seed, fails_at):
    holder = in_compiled_code(mib, (0, *rungs))
    job = Job([holder], 800, rungs=LADDER, noise_mib=noise_mib, seed=seed, fails={"diagnosis": fails_at}).run()
    assert State.ON_TRIAL not in job.controller.states().values()
    assert job.arrangement == job.wish.settled
    assert job.rung == 0 or job.rung not in holder.rungs


@pytest.mark.parametrize("harm", ["recompiles", "leaks faster"])
def test_a_rung_that_makes_things_worse_is_left_early_and_never_kept(harm):
    class Recompiling(Job):
        graphs = 2

        def _ladder(self):
            self.graphs += harm == "recompiles" and self.rung == 1
            return replace(super()._ladder(), graphs=self.graphs)

    def steps_on_second_rung(job):
        first, second = (step for step, message in job.run().told if message.kind == "fallback")
        return second - first

    holders = [in_compiled_code(0.01, EVERY_RUNG), Holder("worse", 0.1 * (harm == "leaks faster"), rungs=(1,))]
    harmed = Recompiling(holders, 6000, rungs=LADDER)
    usual = steps_on_second_rung(Job([in_compiled_code(0.01, EVERY_RUNG)], 6000, rungs=LADDER))
    assert steps_on_second_rung(harmed) < 0.6 * usual and harmed.wish == settled_on(0)


def test_a_cure_does_not_withdraw_the_leak_that_it_bears_out():
    traits = {"cause": "compile", "may_be_compile": True, "is_endless": True}
    holder = Holder("compiled", 0.5, rungs=(0,), traits=traits)
    job = Job([holder], 900, max_growth_mib=300, rungs=LADDER).run()
    assert (job.kinds, job.rung) == (["growth", "leak", "fallback", "leak"], 1)
