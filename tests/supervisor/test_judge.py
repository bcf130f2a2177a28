"""How an attempt has ended, from what its processes have told."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.common.endings import Ending
from guardtrain.common.faults import Faults
from guardtrain.events import Event, Results
from guardtrain.resume.ledger import FitReport
from guardtrain.supervisor.client import SupervisorClient
from guardtrain.supervisor.judge import Attempt, Outcome, judge, memory_ending, steps_redone
from guardtrain.supervisor.protocol import StageReport, Supervision, read_stages
from guardtrain.supervisor.summary import summary
from tests.log.support import diagnosis


def attempt_of(*fits, returncode=1, signalled=None, **stage):
    """Each fit is its name, its first step, its last step, which it has saved, and its ending."""
    stages = [
        StageReport(0, "fit", name, first, last, ending=Ending(end), signal=2 if end == "signal" else None, **stage)
        for name, first, last, end in fits
    ]
    reports = [
        FitReport(name, "job", folder="/saved", first_step=first, saved_step=last, is_finished=end == "finished")
        for name, first, last, end in fits
    ]
    return Attempt(0, returncode, stages, reports, signalled)


@pytest.mark.parametrize(
    ("returncode", "endings", "is_memory"),
    [
        (1, ["lost a process", None], True),
        (-9, [None, "stop"], True),
        (-9, [None, "error"], False),
        (1, ["error", None], False),
        (1, [None], False),
        (-11, [None, None], False),
        (0, ["stop"], True),
        (1, ["stop", "finished"], False),
    ],
)
def test_of_several_processes_the_one_that_ended_first_counts(returncode, endings, is_memory):
    stages = [StageReport(pid, is_growing=True, ending=end and Ending(end)) for pid, end in enumerate(endings)]
    assert bool(memory_ending(Attempt(0, returncode, stages))) == is_memory


@pytest.mark.parametrize(
    ("endings", "status"),
    [
        (["finished"], 0),
        (["stop", "finished"], 70),
        (["oom", "finished"], 0),
        (["error", "finished"], 0),
        (["signal", "finished"], 0),
        (["finished", "error"], 1),
        (["finished", "signal"], 130),
        (["exit"], 0),
    ],
)
def test_status_0_of_a_script_that_has_caught_a_fits_ending(endings, status):
    fits = [(f"fit{at}", 0, 9, ending) for at, ending in enumerate(endings)]
    assert judge(attempt_of(*fits, returncode=0), []).status == status


def test_an_attempt_that_gets_no_further_is_the_last():
    first = attempt_of(("a", 0, 30, "stop"))
    assert judge(first, []).status == judge(attempt_of(("a", 30, 60, "stop")), [first]).status == 75
    for name in "ab":
        outcome = judge(attempt_of((name, 0, 31, "stop")), [first])
        assert outcome.status == 70 and "did not resume" in outcome.headline
    assert judge(attempt_of(("a", 0, 1, "stop"), is_hopeless=True), []).status == 70


def test_a_signal_that_came_as_the_last_fit_finished_has_not_ended_the_job():
    attempt = attempt_of(("a", 0, 9, "finished"), returncode=0, signalled=15)
    assert judge(attempt, []).status == 143
    attempt.stages[0].signal = 15
    assert judge(attempt, []).status == 0


@given(
    st.lists(st.sampled_from([ending.value for ending in Ending]), min_size=1, max_size=3),
    st.integers(-31, 69),
    st.none() | st.sampled_from([1, 2, 15]),
    st.booleans(),
)
def test_status_0_means_that_the_command_and_its_last_fit_ended_by_themselves(endings, returncode, signalled, grows):
    fits = [(f"fit{at}", 0, 9, ending) for at, ending in enumerate(endings)]
    attempt = attempt_of(*fits, returncode=returncode, signalled=signalled, is_growing=grows)
    outcome = judge(attempt, [])
    if outcome.status == 0:
        assert (returncode, signalled) == (0, None) and endings[-1] in ("finished", "exit") and "stop" not in endings
    assert (outcome.status in (70, 75)) == outcome.is_memory
    assert summary(outcome, [attempt]).headline.endswith(".")


def test_steps_are_redone_after_a_kill_and_in_a_fold_that_had_finished():
    def attempt(*spans):
        return attempt_of(*((f"fit{at}", first, last, "stop") for at, (first, last) in enumerate(spans)))

    assert steps_redone([attempt((0, 30)), attempt((25, 50), (0, 20)), attempt((0, 50), (20, 50))]) == 55


def test_the_summary_names_the_leak_and_not_a_faster_growth_that_was_cured():
    cured = replace(diagnosis(None, steps_left=None), cause="allocator", bytes_per_step=2.0**22)
    attempt = Attempt(0, 0, [StageReport(diagnoses=[cured, diagnosis()], has_leaked=True)])
    assert "a step in model.kept" in summary(Outcome(0, "the command finished"), [attempt]).text


def with_facts(attempt, *facts):
    return replace(attempt, fits=[replace(fit, **own) for fit, own in zip(attempt.fits, facts, strict=True)])


@pytest.mark.parametrize(("exact_step", "status"), [(0, 70), (20, 75), (30, 70)])
def test_it_is_started_again_only_for_a_checkpoint_that_has_all_of_its_state(exact_step, status):
    facts = {"flaw": "model.batches is under way.", "flawed_step": 30, "exact_step": exact_step}
    outcome = judge(with_facts(attempt_of(("a", 0, 30, "stop")), facts), [])
    assert outcome.status == status
    assert ("model.batches" in outcome.headline) == (status == 70)


@pytest.mark.parametrize(("is_restorable", "saved", "status"), [(True, 1, 75), (True, 0, 70), (False, 1, 70)])
def test_a_fit_that_a_finished_one_has_left_no_room_gets_a_restart_if_both_are_saved(is_restorable, saved, status):
    attempt = attempt_of(("a", 0, 30, "finished"), ("b", 0, saved, "stop"), is_hopeless=True)
    assert judge(with_facts(attempt, {"is_restorable": is_restorable}, {}), []).status == status


def test_a_leak_that_was_withdrawn_is_not_in_the_summary(tmp_path):
    found = diagnosis()
    client = SupervisorClient(tmp_path, Results(diagnoses=[found]), Faults(), stage="fit", fit=None, first_step=0)
    client.note_event(Event("leak", 5, 0, "", found))
    client.note_event(Event("notice", 9, 0, "", found), withdraws_leak=True)
    client.close(None, is_out_of_memory=False)
    assert "Leak" not in summary(Outcome(0, "the command finished"), [Attempt(0, 0, read_stages(tmp_path))]).text


def test_the_summary_counts_redone_steps_only_for_its_own_restarts():
    finished = Outcome(0, "the command finished")
    assert summary(finished, [attempt_of(("a", 0, 90, "finished"))]).text.endswith("Restarts: 0")
    resumed = with_facts(attempt_of(("a", 80, 90, "finished")), {"has_resumed": True})
    text = summary(finished, [resumed]).text
    assert "Restarts: 0. This command resumed the job at step 80" in text and "redone" not in text


def test_the_summary_of_several_fits_gives_no_step_of_the_resume():
    attempt = attempt_of(("a", 55, 55, "finished"), ("b", 0, 55, "finished"))
    attempt.fits[0].has_resumed = True
    text = summary(Outcome(0, "the command finished"), [attempt]).text
    assert "This command resumed the job" in text and "job at step" not in text and "55" not in text


@pytest.mark.parametrize(
    ("flags", "added"),
    [
        ({"name": "job", "default_dirpath": "/saved"}, None),
        ({"name": "job", "dirpath": "/saved"}, None),
        ({"name": "job"}, "--dirpath /saved"),
        ({"default_dirpath": "/saved"}, "--name job"),
        ({}, "--name job --dirpath /saved"),
    ],
)
def test_the_summary_lists_only_the_flags_that_the_command_lacks(flags, added):
    attempt = attempt_of(("a", 0, 5, "signal"))
    text = summary(judge(attempt, []), [attempt], Supervision("run", "root", **flags)).text
    ending = f", with these flags added after `guardtrain run`: {added}" if added else ""
    assert text.endswith(f"by running the same command again{ending}")


@pytest.mark.parametrize("is_restorable", [True, False])
@pytest.mark.parametrize("later", [[], [("b", 0, 0, "signal")]])
def test_the_summary_offers_a_resume_after_a_finished_fit_that_can_be_restored(later, is_restorable):
    attempt = attempt_of(("a", 0, 55, "finished"), *later, signalled=15)
    attempt.fits[0].is_restorable = is_restorable
    text = summary(judge(attempt, []), [attempt]).text
    assert ("Resume:   after the last finished fit" in text) == ("Resume:" in text) == is_restorable


def test_the_summary_of_a_refusal_does_not_offer_the_same_command():
    attempt = with_facts(attempt_of(("a", 12, 12, "error")), {"refusal": "the data differs."})
    text = summary(judge(attempt, []), [attempt]).text
    assert "from step 12 (the steps up to 11 are saved), but only if you first undo what caused the refusal" in text
    assert "the same command" not in text


def test_the_summary_names_native_code():
    attempt = Attempt(0, 0, [StageReport(diagnoses=[replace(diagnosis(None), cause="native")], has_leaked=True)])
    assert "a step in native code" in summary(Outcome(0, "the command finished"), [attempt]).text
