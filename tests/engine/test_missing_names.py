"""A private name that the installed torch lacks costs one feature and one notice. The missing name is made up."""

import json
from functools import partial
from pathlib import Path

import pytest

from guardtrain import AutoCompile, MemoryGuard, MemoryMonitor
from guardtrain.common.faults import Feature
from guardtrain.patching import lookup
from guardtrain.patching.table import Row
from tests.log.support import report_json
from tests.processes import run_forked
from tests.training import Model, assert_same_weights, fit, keep_a_block, kinds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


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
    fit(model, guard := MemoryGuard(max_growth="12MiB", dirpath="log"), steps=80)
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
        (
            partial(AutoCompile, compile="aot_eager"),
            (Feature.DIAGNOSIS, Feature.CHECKPOINT_SIZE, Feature.CONTENTS, Feature.RANKS),
        ),
        (MemoryGuard, (Feature.CONTENTS, Feature.RANKS)),  # this Trainer has no logger
    ],
)
def test_a_feature_that_the_run_does_not_use_gives_no_notice(make, unused, lack):
    lack(*unused)
    callback = make()
    fit(Model(), callback, steps=3)
    assert callback.events == []


def test_ranks_that_cannot_agree_give_one_notice_and_the_same_weights_and_one_can_stop_alone():
    seen = json.loads(run_forked("-m", "tests.engine.ranks_without_store").stdout.splitlines()[-1])
    (text,) = seen["told"]
    assert text.startswith(Feature.RANKS.value) and seen["saved"]
    assert "1 stop" in Path("kinds.txt").read_text().splitlines()
