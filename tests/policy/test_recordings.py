"""The decisions on real runs of the scenarios, replayed. `make recordings` records them anew."""

import ast
from dataclasses import replace

import pytest

from guardtrain.diagnosis.advice.cards import diagnosis_of
from guardtrain.engine import words
from guardtrain.policy.arrangement import TOP
from guardtrain.policy.controller import Controller
from guardtrain.policy.observations import Observation
from guardtrain.policy.reports import Report
from guardtrain.sensing.resources import RULES
from tests.policy import recording
from tests.policy.record import ROOT

PATHS = sorted(recording.FOLDER.glob(f"*{recording.SUFFIX}"))


def name_of(path):
    return path.name.removesuffix(recording.SUFFIX)


def replay(path, change=lambda now: now):
    """The controller and its messages. It stops at the first difference, since actions change later readings."""
    about, exchanges = recording.read(path)
    controller, told = Controller(about["settings"], RULES), []
    for seen, recorded in exchanges:
        if isinstance(seen, Observation):
            seen = now = change(seen)
        actions = controller.decide(seen)
        assert list(map(recording.describe, actions)) == recorded, f"at step {now.step}, after a {type(seen).__name__}"
        told += [words.render(each, now) for each in actions if isinstance(each, Report)]
    return controller, told


def expectation(scenario):
    assignments = (each for each in ast.parse(scenario.read_text()).body if isinstance(each, ast.Assign))
    return next(ast.literal_eval(each.value) for each in assignments if ast.unparse(each.targets[0]) == "EXPECT")


@pytest.mark.parametrize("path", PATHS, ids=name_of)
def test_the_same_observations_give_the_same_actions_and_the_scenarios_verdict(path):
    variant, _, name = name_of(path).partition("-")
    controller, told = replay(path)
    kinds = {message.kind for message in told}
    if variant == "healthy":
        assert not kinds & {"leak", "fallback"}
        return
    expected = expectation(ROOT / f"benchmarks/scenarios/leaky/{name}.py")
    top = max(map(diagnosis_of, controller.accounts()), key=lambda each: each.bytes_per_step)
    assert kinds & ({"leak", "fallback", "release"} if expected.get("cure") else {"leak"})
    assert top.cause == expected["cause"] and (expected["holder"] or "") in (top.holder or "")


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_the_time_of_a_step_changes_the_words_of_a_trial_but_none_of_its_actions(factor):
    """Times decide only how often a job is saved or a release repeated. checkpoint/ and remedies/ test that."""

    def rescale_from_first_fallback(now):
        step_time = now.ladder.step_time
        if now.ladder.arrangement == TOP or step_time is None:
            return now
        ladder = replace(now.ladder, step_time=replace(step_time, seconds=factor * step_time.seconds))
        return replace(now, ladder=ladder, seconds_a_step=factor * now.seconds_a_step)

    path = recording.FOLDER / f"leaky-compile_stand_in_kernel_leak{recording.SUFFIX}"
    _, as_recorded = replay(path)
    _, rescaled = replay(path, rescale_from_first_fallback)  # this compares every action with the recording
    assert rescaled[-1].text != as_recorded[-1].text
