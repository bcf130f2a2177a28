"""Looking runs none of the user's code, keeps nothing, and changes no weight."""

import gc
import threading
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from guardtrain import MemoryGuard
from guardtrain.diagnosis.advice.compilation import describe_recompiles
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.probes.recompiles import read_guard_failure
from guardtrain.diagnosis.program import Program
from guardtrain.sensing.resources import host
from tests.training import MIB, Model, assert_same_weights, block, fit, keep_a_block, kinds

CALLS = []


def trap(name):
    def method(*args):
        CALLS.append(name)
        raise RuntimeError(name)

    return method


TRAPS = {f"__{name}__": trap(name) for name in ("repr", "len", "iter", "getattribute", "sizeof", "bool", "getitem")}
TRAPS |= {name: property(trap(name)) for name in ("__class__", "value")}


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        CALLS.append(function)
        return super().__torch_function__(function, types, args, kwargs)


def holders_after(change, model):
    program = Program(model, optimizers=list)
    before = program.census(wide=True)
    change()
    return find_holders(before, program.census(previous=before, wide=True), host.SPEC)


@pytest.mark.slow
def test_hostile_and_unusual_objects_are_survived_without_running_their_code():
    def unusual():
        hostile = [type("Hostile", (base,), dict(TRAPS))() for base in (object, list, dict, tuple, set)]
        dense = torch.ones(4, 4)
        tensors = [
            dense.to_sparse(),
            dense.to_sparse_csr(),
            dense.to("meta"),
            dense.to_mkldnn(),
            dense.as_subclass(Watched),
        ]
        return [*hostile, *tensors, {hostile[0]: 1}, nn.UninitializedParameter(), torch.nested.nested_tensor([dense])]

    model = Model()
    model.named, model.sampled = unusual(), [unusual() for _ in range(60)]
    CALLS.clear()
    holders = holders_after(lambda: model.kept.append(block(4)), model)
    assert (str(holders[0].path), CALLS) == ("model.kept", [])


@pytest.mark.slow
def test_containers_that_another_thread_changes_are_survived():
    model, done = Model(), threading.Event()
    model.table, model.members = dict.fromkeys(range(5000)), set(range(5000))

    def churn():
        while not done.is_set():
            model.members.add(model.table.setdefault("key", -1))
            model.members.remove(model.table.pop("key"))

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        assert str(holders_after(lambda: model.kept.append(block(4)), model)[0].path) == "model.kept"
    finally:
        done.set()
        thread.join()


def test_a_census_keeps_nothing_alive():
    model, local = Model(), block(1)
    model.kept.append(block(1))
    references = [weakref.ref(model.kept[0]), weakref.ref(local)]
    gc.disable()
    try:
        census = Program(model).census()
        model.kept.clear()
        del local
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert census.root.total.host_tensors >= 2 * MIB


@pytest.mark.slow
def test_views_count_their_storage_once():
    model = Model()
    holders = holders_after(lambda: model.kept.extend(row for _ in range(4) for row in block(2).view(64, -1)), model)
    assert holders[0].gained.host_tensors == pytest.approx(8 * MIB, rel=0.05)


@pytest.mark.slow
def test_a_key_is_shown_as_text():
    model = Model()
    model.cache = {"<b>|*x*\n\x1b": []}
    holders = holders_after(lambda: next(iter(model.cache.values())).append(block(4)), model)
    assert str(holders[0].path) == 'model.cache["<b>|*x*\\n\\u001b"]'
    assert holders[0].path.names[-1] == "cache"


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
        self.frozen = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
        self.recurrent, self.convolution = nn.LSTM(16, 16, batch_first=True), nn.Conv1d(8, 8, 3, padding=1)

    def forward(self, batch):
        with torch.no_grad():
            target = self.frozen(batch[None])
        hidden = self.convolution(self.recurrent(self.attention(target))[0])[0]
        return hidden + hidden.sigmoid().cumprod(1) + hidden.cos().prod(1, keepdim=True)


@pytest.mark.slow
@pytest.mark.usefixtures("as_the_first_fit")
@pytest.mark.parametrize("each_step", [None, keep_a_block])
def test_weights_are_bit_identical_with_dropout_and_through_a_diagnosis(each_step):
    def train(*callbacks):
        model = Model(each_step, dropout=0.5)
        model.net.append(Mixed())
        fit(model, *callbacks, steps=80)
        model.kept.clear()
        return model

    guard = MemoryGuard(max_growth="8MiB")
    assert_same_weights(train(guard), train())
    assert kinds(guard) == (["growth", "leak"] if each_step else [])


GUARD_FAILURES = [
    ("shape", "tensor '{}' size mismatch at index 0. expected 8, actual 9"),
    ("shape", "2 <= {}.size()[0]"),
    ("dtype", "tensor '{}' dtype mismatch. expected Float, actual Half"),
    ("identity", "___check_type_id({}, 94012)"),
    ("length", "len({}) == 3"),
    ("value", "{} == 3"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("change", "form"), GUARD_FAILURES)
@given(name=st.from_regex(r"[a-z_]{1,12}", fullmatch=True), stack=st.text())
def test_a_guard_failure_of_a_known_form_gives_the_change_and_its_value(change, form, name, stack):
    failure = form.format(f"L['{name}']")
    reading = read_guard_failure(f"0/3: {failure}\n{stack}")
    assert (reading.change, reading.value) == (change, name)
    assert f" {name} " in f" {describe_recompiles(reading).explanation}"


@given(st.text(st.characters(exclude_characters="='(<>")))
def test_any_other_guard_failure_is_passed_over(text):
    assert read_guard_failure(text) is None


def test_a_guard_failure_names_the_value_as_the_user_would():
    reading = read_guard_failure("0/3: L['self']._modules['net'].calls == 3  # in forward")
    value, reason = reading.value, describe_recompiles(reading).explanation
    assert (value, reason) == ("self.net.calls", "the Python value self.net.calls keeps changing")
