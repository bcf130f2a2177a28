"""A private name that the installed torch lacks costs one feature and one notice. The missing name is made up."""

import os

import pytest

from guardtrain import AutoCompile, MemoryGuard, MemoryLimitReached, MemoryMonitor
from guardtrain.common.faults import Feature
from guardtrain.patching import lookup
from guardtrain.patching.table import Row
from tests.log.support import report_json
from tests.training import MIB, Model, assert_same_weights, batches, fit, keep_a_block, kinds, make_trainer, used_now

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


@pytest.fixture
def lack(monkeypatch):
    def lack_a_name_of(*features):
        row = Row("torch.nn:Module", "", features, reads="_moved")
        monkeypatch.setattr(lookup, "TABLE", (*lookup.TABLE, row))

    monkeypatch.delenv("GUARDTRAIN_STRICT")
    return lack_a_name_of


def notices(guard):
    return [event.message for event in guard.events if event.kind == "notice"]


@pytest.mark.parametrize("feature", [Feature.COMPILING, Feature.DIAGNOSIS, Feature.CHECKPOINT_SIZE, Feature.CONTENTS])
def test_the_feature_is_off_with_one_notice_and_the_weights_are_the_same(feature, lack):
    lack(feature)
    model = Model(keep_a_block, dropout=0.5)
    fit(model, guard := MemoryGuard(compile="eager", max_growth="12MiB", dirpath="log"), steps=80)
    fit(bare := Model(dropout=0.5), steps=80)
    (text,) = notices(guard)
    assert text.startswith(feature.value) and "torch.nn.Module._moved" in text
    assert ("leak" in kinds(guard)) == (feature is not Feature.DIAGNOSIS)
    assert [event["kind"] for event in report_json("log")["events"]] == kinds(guard)
    assert_same_weights(model, bare)


def test_with_compiling_off_the_results_name_no_rung_that_did_not_run(lack):
    lack(Feature.COMPILING)
    graphs = []
    guard = MemoryGuard(compile=lambda graph, inputs: graphs.append(graph) or graph)
    fit(Model(), guard, steps=12)
    assert (kinds(guard), guard.rung, graphs) == (["notice"], "eager", [])


@pytest.mark.parametrize(
    ("make", "unused"),
    [
        (MemoryMonitor, (Feature.COMPILING, Feature.DIAGNOSIS, Feature.CHECKPOINT_SIZE, Feature.RANKS)),
        (AutoCompile, (Feature.DIAGNOSIS, Feature.CHECKPOINT_SIZE, Feature.CONTENTS, Feature.RANKS)),
        (MemoryGuard, (Feature.CONTENTS, Feature.RANKS)),  # this Trainer has no logger
    ],
)
def test_a_feature_that_the_run_does_not_use_gives_no_notice(make, unused, lack):
    lack(*unused)
    callback = make("eager") if make is AutoCompile else make()
    fit(Model(), callback, steps=3)
    assert callback.events == []


def fit_two_ranks(model, *callbacks, steps):
    make_trainer(*callbacks, devices=2, strategy="ddp_fork", max_steps=steps).fit(model, batches(2 * steps))


@pytest.fixture
def own_environment(monkeypatch):
    """Lightning leaves the ranks' address in it."""
    monkeypatch.setattr(os, "environ", os.environ.copy())


def test_ranks_that_cannot_agree_give_one_notice_and_the_same_weights(lack, own_environment):
    lack(Feature.RANKS)
    fit_two_ranks(model := Model(), guard := MemoryGuard(dirpath="log"), steps=40)
    fit_two_ranks(bare := Model(), steps=40)
    assert kinds(guard) == ["notice"] and notices(guard)[0].startswith(Feature.RANKS.value)
    assert_same_weights(model, bare)


def test_a_rank_that_cannot_agree_saves_and_stops_alone(lack, own_environment):
    lack(Feature.RANKS)
    guard = MemoryGuard(dirpath="log", max_growth="12MiB", host_limit=used_now() + 100 * MIB)
    model = Model(lambda model, output: model.global_rank == 1 and keep_a_block(model, output))
    with pytest.raises(Exception, match=f"{MemoryLimitReached.__name__}|Connection"):
        fit_two_ranks(model, guard, steps=400)
    assert any(name.endswith(".ckpt") for _, _, names in os.walk("log") for name in names)
