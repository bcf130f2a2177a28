"""A census that runs out of budget invents nothing, and a path knows what it starts from."""

import sys
import types

import pytest
from torch import nn

from guardtrain import MemoryGuard
from guardtrain.diagnosis.census import walk
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.context import Baseline
from guardtrain.diagnosis.diagnoser import recount
from guardtrain.diagnosis.program import Program
from guardtrain.policy.actions import Recount
from guardtrain.policy.controller import Controller
from guardtrain.policy.findings import HolderPath
from guardtrain.sensing.resources import host
from tests.training import MIB, Model, block, fit, keep_a_block, leaking_backend

BUDGETS = [("_MOST_NODES_A_TIER", each) for each in (1, 3, 6, 9, 14)]
BUDGETS += [("_MOST_NODES", 8), ("_MOST_VISITS", 0), ("_MOST_VISITS", 50)]


def nested_model():
    model = nn.Module()
    model.first = [bytearray(20_000) for _ in range(500)]
    model.inner = types.SimpleNamespace(rows=[bytearray(MIB) for _ in range(8)], deeper=types.SimpleNamespace())
    model.inner.deeper.table = [bytearray(20_000) for _ in range(500)]
    return model


def census(program, monkeypatch, budget=None, previous=None):
    with monkeypatch.context() as patch:
        if budget:
            patch.setattr(walk, *budget)
        return program.census(previous=previous)


@pytest.mark.slow
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("cut", ["first", "second"])
def test_what_only_one_census_saw_has_not_grown(budget, cut, monkeypatch):
    model = nested_model()
    program = Program(model, optimizers=list, framework=types.SimpleNamespace(other_way=model.inner.deeper))
    before = census(program, monkeypatch, budget if cut == "first" else None)
    after = census(program, monkeypatch, budget if cut == "second" else None, before)
    assert (before if cut == "first" else after).root.is_short
    assert [str(each.path) for each in find_holders(before, after, host.SPEC) if each.gained.host > MIB / 2] == []


def test_what_both_saw_is_still_compared_and_what_one_missed_is_not_called_emptied(monkeypatch):
    model, budget = nested_model(), ("_MOST_NODES_A_TIER", 14)
    program = Program(model, optimizers=list)
    before = census(program, monkeypatch, budget)
    model.first.append(bytearray(4 * MIB))
    paths = [HolderPath("model", ("model", *parts)) for parts in ([".first"], [".inner", ".deeper", ".table"])]
    monkeypatch.setattr(walk, "_MOST_NODES_A_TIER", 9)
    gains = recount(program, Recount("host", "epoch_ended", tuple(paths)), Baseline(before, is_wide=False)).gains
    assert [gain for _, gain in gains] == [pytest.approx(4 * MIB, rel=0.01), None]


@pytest.mark.slow
@pytest.mark.usefixtures("as_the_first_fit")
def test_a_global_whose_name_starts_like_the_models_does_not_clear_compilation(monkeypatch):
    module = types.ModuleType("model_utils")
    module.__file__, module.graphs = "model_utils.py", []
    monkeypatch.setitem(sys.modules, "model_utils", module)
    backend = leaking_backend(leak=lambda: module.graphs.append(block(0.5)))
    guard = MemoryGuard(compile={"backend": backend}, fallback=[], max_growth="12MiB")
    found, decide = {}, Controller.decide

    def note_findings(controller, seen):
        if diagnosed := getattr(seen, "diagnosed", None):
            found.update({each.holder: each.may_be_compile for each in diagnosed.findings})
        return decide(controller, seen)

    monkeypatch.setattr(Controller, "decide", note_findings)
    fit(Model(keep_a_block), guard, steps=60)
    assert found == {"model_utils.graphs": True, "model.kept": False}
