"""Whatever has changed is put back in place, and nothing else is written."""

import array
import copy
import functools
import hashlib
import io
import itertools
import multiprocessing
import os
import random
import sqlite3
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.data import DataLoader

from guardtrain.resume.state.pickling import CannotSave
from guardtrain.resume.state.walk import readable
from tests.resume.position.odd_values import ODD_NAMES, odd_value
from tests.resume.state.support import PATH, Box, Program, carried_over, refused

SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(max_size=3))
KINDS = st.sampled_from([list, dict, deque, OrderedDict, Box])
EDITS = st.tuples(st.sampled_from(["scalar", "link", "new", "remove"]), *[st.integers(0, 30)] * 3, SCALARS, KINDS)


def entries(node):
    return vars(node) if isinstance(node, Box) else node


def members(node):
    return list(node if isinstance(node, list | deque) else entries(node).values())


def reachable(root):
    found = [root]
    for node in found:
        nodes = (member for member in members(node) if isinstance(member, list | dict | deque | Box))
        found.extend(member for member in nodes if not any(member is known for known in found))
    return found


def edit(root, edits):
    for action, target, other, key, scalar, kind in edits:
        nodes = reachable(root)
        node = entries(nodes[target % len(nodes)])
        value = {"link": nodes[other % len(nodes)], "new": kind()}.get(action, scalar)
        if action == "remove":
            if node:
                del node[key % len(node) if isinstance(node, list | deque) else list(node)[key % len(node)]]
        elif isinstance(node, list | deque):
            node.append(value)
        else:
            node[key if key % 5 == 0 and type(nodes[target % len(nodes)]) is not Box else f"key{key % 4}"] = value
    return root


def shape(root):
    """Describe the graph, with its aliases and cycles. The order of an object's attributes does not count."""
    nodes = [root]
    described = []
    for node in nodes:
        pairs = enumerate(node) if isinstance(node, list | deque) else entries(node).items()
        described.append(type(node))
        for key, member in sorted(pairs) if isinstance(node, Box) else pairs:
            if isinstance(member, list | dict | deque | Box):
                nodes.extend([] if any(member is known for known in nodes) else [member])
                member = ("node", [member is known for known in nodes].index(True))
            described.append((key, repr(member)))
    return described


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(EDITS, max_size=15), st.lists(EDITS, max_size=15))
def test_any_edits_of_any_graph_are_carried_over(at_start, in_fit):
    changed, restored = carried_over(lambda: edit(Box(), at_start), lambda root: edit(root, in_fit))
    assert shape(restored) == shape(changed)


def test_an_alias_from_outside_the_graph_sees_the_restored_state():
    first = Program(Box(history=[], table=np.zeros(3), total=torch.zeros(2)))
    first.root.history.append(1)
    first.root.table[1] = 5
    first.root.total.data += 2  # which torch's version counter does not see
    first.save()
    history, table, total = [], np.zeros(3), torch.zeros(2)
    Program(Box(history=history, table=table, total=total)).restore()
    assert (history, table.tolist(), total.tolist()) == ([1], [0, 5, 0], [2, 2])


def test_new_views_share_their_bytes_as_they_did():
    def change(root):
        root.row = root.matrix[1]
        root.fresh = torch.arange(6.0)
        root.odd = root.fresh[1::2]
        root.array = np.arange(6).reshape(2, 3).copy(order="F")
        root.column = root.array[:, 1]

    _, restored = carried_over(lambda: Box(matrix=torch.zeros(2, 2)), change)
    restored.matrix += 1
    restored.fresh *= 2
    restored.array += 1
    assert (restored.row.tolist(), restored.odd.tolist(), restored.column.tolist()) == ([1, 1], [2, 6, 10], [2, 5])


@dataclass(slots=True)
class Slotted:
    count: int = 0


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def bump(root, name):
    setattr(root.value, name, getattr(root.value, name) + 1)
    return getattr(root.value, name)


def accuracy(root):
    root.value.update(torch.tensor([1, root.value.update_count % 3 == 0]), torch.tensor([1, 1]))
    return root.value.compute().item()


def grow(root):
    root.value.resize_(len(root.value) + 1)[-1] = len(root.value)
    return root.value.tolist()


def add_sparse(root):
    root.value += torch.eye(2).to_sparse()
    return root.value.to_dense().tolist()


STATEFUL = {
    "closure": (counter, lambda root: root.value()),
    "slots": (Slotted, lambda root: bump(root, "count")),
    "python's generator": (lambda: random.Random(1), lambda root: root.value.gauss(0, 1)),
    "numpy's generator": (lambda: np.random.default_rng(1), lambda root: root.value.random()),
    "numpy's old generator": (lambda: np.random.RandomState(1), lambda root: root.value.randn()),
    "torch's generator": (torch.Generator, lambda root: torch.rand((), generator=root.value).item()),
    "count": (itertools.count, lambda root: next(root.value)),
    "cycle": (lambda: itertools.cycle([1, 2, 3, 4, 5]), lambda root: next(root.value)),
    "list iterator": (lambda: iter(list(range(9))), lambda root: next(root.value)),
    "set": (set, lambda root: root.value.add(len(root.value)) or sorted(root.value)),
    "defaultdict": (lambda: defaultdict(lambda: [0]), lambda root: root.value[len(root.value)] + list(root.value)),
    "counter": (Counter, lambda root: root.value.update("ab") or root.value.most_common()),
    "ring": (lambda: deque(maxlen=2), lambda root: root.value.append(sum(root.value) + 1) or list(root.value)),
    "long list": (lambda: list(range(5000)), lambda root: root.value.append(root.value.pop(0)) or root.value[0]),
    "bytes": (bytearray, lambda root: root.value.append(7) or bytes(root.value)),
    "array": (lambda: array.array("i"), lambda root: root.value.append(7) or root.value.tolist()),
    "text in memory": (io.StringIO, lambda root: root.value.write("ab") and root.value.getvalue()),
    "file that is read": (lambda: open(__file__), lambda root: root.value.readline()),  # noqa: SIM115
    "metric": (lambda: torchmetrics.Accuracy("binary"), accuracy),
    "resized tensor": (lambda: torch.zeros(1), grow),
    "sparse tensor": (lambda: torch.eye(2).to_sparse(), add_sparse),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Sparse invariant", "ignore::ResourceWarning")
@pytest.mark.parametrize("is_made_in_the_fit", [False, True])
@pytest.mark.parametrize("name", STATEFUL)
def test_it_goes_on_as_the_original_does(name, is_made_in_the_fit):
    make, use = STATEFUL[name]

    def change(root):
        root.value = make() if is_made_in_the_fit else root.value
        for _ in range(3):
            use(root)

    changed, restored = carried_over(lambda: Box(value=None if is_made_in_the_fit else make()), change)
    assert [use(restored) for _ in range(3)] == [use(changed) for _ in range(3)]


def test_a_value_that_is_shared_with_workers_is_restored():
    _, restored = carried_over(lambda: Box(value=multiprocessing.Value("i")), lambda root: bump(root, "value"))
    assert restored.value.value == 1


TOTAL = 0


class Counting:
    calls = 0

    @torch.no_grad()  # whose wrapper is a library's function
    def step(self):
        global TOTAL
        TOTAL += 2
        Counting.calls += 1


def test_globals_and_class_attributes_that_the_code_names_are_restored(monkeypatch):
    def build():
        monkeypatch.setitem(globals(), "TOTAL", 0)
        monkeypatch.setattr(Counting, "calls", 0)
        return Counting()

    carried_over(build, Counting.step)
    assert (TOTAL, Counting.calls) == (2, 1)


def test_a_dict_whose_keys_are_ids_finds_the_new_objects():
    def change(root):
        root.averages = {id(weight): index for index, weight in enumerate(root.net.parameters())}

    _, restored = carried_over(lambda: Box(net=nn.Linear(2, 2)), change)
    assert [restored.averages[id(weight)] for weight in restored.net.parameters()] == [0, 1]


SURGERY = {
    "pruning": lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
    "parametrization": lambda net: parametrize.register_parametrization(net[0], "weight", nn.Tanh()),
    "a new layer": lambda net: net.append(nn.Linear(3, 3)),
    "a copy": lambda net: net.append(copy.deepcopy(net[0])),
    "a hook": lambda net: net[0].register_forward_hook(lambda module, inputs, output: output * 3),
    "a hook on a gradient": lambda net: net[0].weight.register_hook(lambda gradient: gradient * 3),
    "freezing": lambda net: net[0].bias.requires_grad_(False),
    "evaluation mode": lambda net: net.eval(),
    "a pending gradient": lambda net: net(torch.eye(3)).square().sum().backward(),
    "a lazy layer's first call": lambda net: net(torch.eye(3)),
}


@pytest.mark.parametrize("name", SURGERY)
def test_a_model_that_the_fit_has_rebuilt_trains_on_alike(name):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.LazyLinear(3) if "lazy" in name else nn.Tanh())

    def gradients(net):
        net(torch.eye(3)).sin().sum().backward()
        return {name: weight.grad for name, weight in net.named_parameters()}

    changed, restored = carried_over(build, SURGERY[name])
    torch.testing.assert_close(gradients(restored), gradients(changed), rtol=0, atol=0)


def test_a_file_that_the_fit_has_opened_goes_on_where_it_was():
    def change(root):
        root.log = open("log.txt", "w")  # noqa: SIM115
        root.log.write("first ")

    changed, restored = carried_over(Box, change)
    changed.log.close()
    with restored.log as log:
        log.write("second")
    assert Path("log.txt").read_text() == "first second"


def large_data(seed=0):
    return Box(rows=torch.arange(2**20) + seed, names=[f"{seed}/{number}.png" for number in range(10**5)], steps=0)


def test_data_that_has_not_changed_is_compared_and_not_written():
    first = Program(large_data())
    first.root.steps = 5
    first.save()
    assert os.path.getsize(PATH) < 5_000
    assert Program(large_data()).restore().steps == 5
    assert sorted(Program(large_data(seed=1)).differences()) == ["root.names", "root.rows"]


def test_text_that_has_not_changed_is_not_written():
    Program(Box(token="hunter2-secret")).save()
    assert b"hunter2" not in Path(PATH).read_bytes()


@pytest.mark.parametrize("make", [lambda: (number for number in range(9)), lambda: iter(DataLoader(range(9)))])
def test_an_iterator_that_has_moved_and_cannot_be_saved_is_named(make):
    first = Program(Box(batches=make()))
    first.save()
    next(first.root.batches)
    with pytest.raises(CannotSave, match=r"root\.batches.* is partly consumed"):
        first.save()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table scores (score)")
    return connection


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("make", "use"),
    [
        (hashlib.sha256, lambda value: value.update(b"batch")),
        (lambda: functools.cache(lambda: torch.randn(2)), lambda value: value()),
        (database, lambda value: value.execute("insert into scores values (1)")),
        (lambda: open(__file__), next),  # noqa: SIM115
    ],
)
def test_native_state_that_has_changed_and_cannot_be_saved_is_named(make, use):
    first = Program(Box(value=make()))
    first.save()
    use(first.root.value)
    with pytest.raises(CannotSave, match=r"root\.value .* has changed"):
        first.save()


class Schedule:
    @staticmethod
    def anneal(step):
        return step


@pytest.mark.parametrize("function", [Schedule.anneal, torch.optim.swa_utils.SWALR._cosine_anneal])
def test_a_static_method_comes_back_as_itself(function):
    """A copy could not be pickled into the next checkpoint."""
    _, restored = carried_over(Box, lambda root: vars(root).update(anneal=function))
    assert restored.anneal is function


def test_what_belongs_to_a_process_ends_the_job_only_if_it_is_used():
    _, restored = carried_over(Box, lambda root: vars(root).update(thread=threading.Thread(), lock=threading.Lock()))
    with restored.lock, refused(r"root\.thread \(a Thread\) is used"):
        restored.thread.start()


def test_a_tensor_with_a_graph_keeps_its_values_and_refuses_a_backward_pass():
    def change(root):
        root.loss = (root.weight * 3).sum()

    _, restored = carried_over(lambda: Box(weight=nn.Parameter(torch.ones(2))), change)
    assert restored.loss.item() == 6
    with refused("graph from before the restart"):
        restored.loss.backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("length", [1, 2_000])
@pytest.mark.parametrize("name", ODD_NAMES)
def test_no_value_that_stays_as_it_is_makes_the_guard_fail_or_call_its_methods(name, length):
    def build():
        return Box(values=[odd_value(name)] * length, steps=0)

    first = Program(build())
    first.root.steps = 1
    first.save()
    second = Program(build())
    assert second.differences() == [] or name == "jagged"  # whose size has a number that counts through the process


@pytest.mark.parametrize(
    ("path", "shown"), [("a'.lr", "a.lr"), ("a''", "a"), ("a'['b'].c", "a['b'].c"), ("a[\"b'.\"]'", 'a["b\'."]')]
)
def test_a_message_leaves_out_the_primes_that_keep_two_paths_apart(path, shown):
    assert readable(path) == shown
