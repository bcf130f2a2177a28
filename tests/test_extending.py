"""The manual's recipes: a resource, a cause and a release are each one new thing and one row."""

import pytest

from guardtrain import MemoryGuard, MemoryLimitReached
from guardtrain.diagnosis import runner
from guardtrain.diagnosis.advice import causes
from guardtrain.diagnosis.advice.words import Words
from guardtrain.engine.observe import observer
from guardtrain.policy.findings import Finding
from guardtrain.policy.settings import ResourceRules
from guardtrain.remedies.release import RELEASES
from guardtrain.sensing import resources
from guardtrain.sensing.resources.spec import ResourceSpec
from tests.training import Model, fit, kinds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


@pytest.fixture
def model(monkeypatch):
    """It takes a licence on every step, and there are 150."""
    model = Model(lambda model, output: model.kept.append(None))
    spec = ResourceSpec(
        name="licences",
        title="the number of licences",
        rules=ResourceRules(growth=16, least_growth=4, unit=0.5, save_needs=lambda reading, save_bytes: 0),
        read=lambda sensor: (len(model.kept), 150),
        scope=lambda sensor: (150, "licence"),
        is_count=True,
    )
    monkeypatch.setattr(observer, "RESOURCES", (*resources.RESOURCES, spec))
    monkeypatch.setitem(resources.BY_NAME, spec.name, spec)
    monkeypatch.setitem(resources.RULES, spec.name, spec.rules)
    return model


def test_a_new_resource_is_diagnosed_forecast_and_stopped_at(model):
    guard = MemoryGuard()
    with pytest.raises(MemoryLimitReached, match=r"the number of licences is at 14\d .* the 150 licence limit"):
        fit(model, guard, steps=1000)
    assert list(dict.fromkeys(kinds(guard))) == ["growth", "leak", "checkpoint", "stop"]
    assert guard.diagnoses[0].cause == "unknown"


def test_a_new_cause_has_its_words_and_its_release_is_repeated(model, monkeypatch):
    def probe(context):
        context.findings.append(Finding("idle_licences", context.rest, release="returning licences"))
        return True

    monkeypatch.setattr(runner, "PROBES", (*runner.PROBES[:-1], probe, runner.PROBES[-1]))
    monkeypatch.setitem(causes.CAUSES, "idle_licences", lambda finding: Words("licences lie idle", "return them"))
    monkeypatch.setitem(RELEASES, "returning licences", lambda release: model.kept.clear())
    fit(model, guard := MemoryGuard(), steps=250)
    assert (kinds(guard), guard.diagnoses[0].advice) == (["growth", "release"], "return them")
    assert "licences lie idle" in guard.events[1].message and len(model.kept) < 16
