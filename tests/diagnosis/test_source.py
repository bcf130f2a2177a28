"""A bound or a line in the user's source counts only where the name there is the holder."""

import importlib
import sys
import textwrap
from pathlib import Path

import pytest

from guardtrain.diagnosis.census.bounds import find_bound
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.census.source import find_filling_line
from guardtrain.diagnosis.program import Program
from guardtrain.resources import host

HEADER = """\
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.predictions, self.size = [], 300

model = Net()
def item():
    return bytearray(2**22)
"""
ATTRIBUTE = """
def step():
    model.predictions.append(item())
"""
GLOBAL = """
predictions = []
def step():
    predictions.append(item())
"""
CLOSURE = """
def make():
    predictions = []
    def step():
        predictions.append(item())
        TRIM
    return step
step = make()
"""
UNRELATED = [
    "def top(predictions):\n    predictions = predictions[:300]",
    "def top():\n    predictions = []\n    predictions.append(1)\n    predictions = predictions[-300:]",
    "def top(predictions):\n    while len(predictions) > 300:\n        predictions.pop()",
    "def top(result):\n    result.predictions = result.predictions[:300]",
    "class Other:\n    def add(self):\n        self.predictions.append(1)\n        del self.predictions[:-300]",
]


@pytest.fixture
def holder_in(tmp_path, monkeypatch):
    """Imports a program, and gives what its `step` fills."""

    def find(*pieces):
        Path("users_code.py").write_text("\n".join([HEADER, *map(textwrap.dedent, pieces)]))
        monkeypatch.syspath_prepend(tmp_path)
        code = importlib.import_module("users_code")
        program = Program(code.model, optimizers=list)
        before = program.census()
        code.step()
        return find_holders(before, program.census(previous=before), host.SPEC)[0]

    yield find
    del sys.modules["users_code"]


@pytest.mark.parametrize(
    "leak", [ATTRIBUTE, GLOBAL, CLOSURE.replace("TRIM", "")], ids=["attribute", "global", "closure"]
)
def test_another_things_name_gives_neither_a_bound_nor_a_line(leak, holder_in):
    holder = holder_in(leak, *UNRELATED)
    assert (holder.path.names[-1], find_bound(holder)) == ("predictions", 0)
    assert find_filling_line(holder).endswith(" in step")


@pytest.mark.parametrize(
    "pieces",
    [
        [ATTRIBUTE, "def trim(pl_module):\n    pl_module.predictions = pl_module.predictions[-300:]"],
        [ATTRIBUTE, "def trim():\n    rows = model.predictions\n    if len(rows) > model.size:\n        rows.pop(0)"],
        [
            "class Sub(Net):\n    def step(self):\n        self.predictions.append(item())",
            "class Last(Sub):\n    def trim(self):\n        del self.predictions[: -self.size]",
            "model = Last()\nstep = model.step",
        ],
        [
            "def push(predictions):\n    predictions.append(item())\n    del predictions[:-300]",
            "step = lambda: push(model.predictions)",
        ],
        ["def step(net=model):\n    net.predictions.append(item())\n    del net.predictions[:-300]"],
        [GLOBAL, "def trim():\n    global predictions\n    predictions = predictions[-300:]"],
        [CLOSURE.replace("TRIM", "del predictions[:-300]")],
    ],
    ids=["callback", "alias", "subclass", "parameter", "another name", "global", "closure"],
)
def test_the_holders_own_bound_is_found_however_it_is_reached(pieces, holder_in):
    assert find_bound(holder_in(*pieces)) == 300
