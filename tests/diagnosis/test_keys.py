"""A holder's path shows a key that is a name, and nothing of one that may hold a credential."""

import random
import string
import uuid
from pathlib import Path

import pytest
import torch

from guardtrain import MemoryGuard, MemoryLimitReached
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.census.keys import key_label
from guardtrain.diagnosis.probes.recompiles import find_recompiles
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.wrapped_calls import WrappedCalls
from guardtrain.sensing.resources import host
from tests.log.support import report
from tests.training import MIB, Model, block, diagnose, fit, used_now

pytestmark = pytest.mark.usefixtures("as_the_first_fit")
SECRET = "hunter2"
URL = f"https://user:{SECRET}@db"


@pytest.mark.parametrize(
    "name",
    [
        "val/loss",
        "train loss",
        "recall@10",
        "pass@k",
        "cuda:0",
        "lr=0.001",
        "layer1.0.conv2.weight",
        "MulticlassAveragePrecision",
        "/data/train/00001234.png",
        "größe",
    ],
)
def test_a_name_is_shown(name):
    assert key_label(name) == f'["{name}"]'


@pytest.mark.parametrize(
    ("key", "label"),
    [
        (URL, '["https://<hidden>"]'),
        ("postgresql+psycopg2://user:pass/word#@db:5432/runs", '["postgresql+psycopg2://<hidden>"]'),
        ("https://hooks.example/services/secret", '["https://<hidden>"]'),
        ("/v1/items?key=secret", '["<hidden>"]'),
        ("host=db user=me password=secret", '["<hidden>"]'),
        ("Server=db;Pwd=secret", '["<hidden>"]'),
        ("scott/tiger@orcl", '["<hidden>"]'),
        ("user:1234", '["<hidden>"]'),
        ('{"password": "secret"}', '["<hidden>"]'),
        ("Bearer q7Zk2LmX9aTb", '["<hidden>"]'),
        ("word " * 20 + "@db", '["<hidden>"]'),  # what tells of it lies beyond the part that would be shown
        (("db", "user", "secret"), "[<tuple>]"),
        (b"secret", "[<bytes>]"),
    ],
)
def test_a_key_that_may_hold_a_credential_is_not(key, label):
    assert key_label(key) == label


def test_random_tokens_of_the_usual_shapes_are_hidden():
    dice, alphanumeric = random.Random(0), string.ascii_letters + string.digits
    shapes = [
        (string.ascii_letters, 34),
        (alphanumeric, 36),
        ("0123456789abcdef", 32),
        (alphanumeric + "+/", 40),
        (alphanumeric + "-_", 43),
    ]
    tokens = ["x_" + "".join(dice.choices(letters, k=length)) for letters, length in shapes for _ in range(200)]
    tokens += [str(uuid.UUID(int=dice.getrandbits(128), version=4)) for _ in range(200)]
    shown = [token for token in tokens if key_label(token) != '["<hidden>"]']
    assert len(shown) <= len(tokens) / 200


def leaking_under_a_url():
    model = Model(lambda model, output: model.by_url[URL].append(block(1)))
    model.by_url = {"https://before": [block(4)], URL: [], "https://after": [block(4)]}
    return model


@pytest.mark.slow
def test_the_holder_is_found_among_keys_that_look_the_same():
    (found,) = diagnose(leaking_under_a_url(), steps=80, epoch=20).diagnoses
    assert found.holder == 'model.by_url["https://<hidden>"]'
    assert found.bytes_per_step == pytest.approx(MIB, rel=0.1)
    guard = MemoryGuard(max_growth="12MiB", ignore=[found.holder])
    fit(leaking_under_a_url(), guard, steps=80, epoch=20)
    assert "leak" not in [event.kind for event in guard.events]


def test_a_value_that_is_replaced_is_compared_with_its_own_earlier_self():
    model = Model()
    model.by_url = {URL: block(20), "https://other": block(1)}
    program = Program(model, list, list)
    before = program.census()
    model.by_url[URL] = block(23)
    holder = find_holders(before, program.census(previous=before), host.SPEC)[0]
    assert str(holder.path) == 'model.by_url["https://<hidden>"]'
    assert holder.gained.host == pytest.approx(3 * MIB, rel=0.01)


@pytest.mark.slow
def test_no_output_of_a_stopped_job_has_the_credential(caplog):
    fit(Model(), steps=1)  # loads what that would, so that the room is the job's
    guard = MemoryGuard(spill=False, host_limit=used_now() + 150 * MIB)
    with pytest.raises(MemoryLimitReached) as stop:
        fit(leaking_under_a_url(), guard, steps=400, epoch=20, logger=True)
    told = [caplog.text, str(stop.value), report(".", "--html", "report.html")[1], report(".", "--json")[1]]
    assert all("by_url" in text and SECRET not in text for text in told)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert Path(stop.value.checkpoint).name in [path.name for path in files]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.parametrize(("key", "shown"), [(URL, "https://<hidden>"), (f"user='me' password={SECRET}", "<hidden>")])
def test_nor_has_the_value_that_forces_recompiles(key, shown):
    def double(table):
        return table[key] * 2

    compiled = torch.compile(double, backend="eager", dynamic=False)
    for length in range(2, 6):
        compiled({key: torch.ones(length)})
    assert find_recompiles(WrappedCalls()).value == f"table['{shown}']"
