"""A card gives a line that ran, a name that the program has, and advice that follows from what was seen."""

import contextlib
import functools
import importlib
import itertools
import os
import pickle
import sys
import threading
import types
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed._functional_collectives as collectives
import torchmetrics
from torch import nn

from guardtrain import Guard
from tests.training import MIB, Archiving, Model, block, diagnose, kinds, line_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]

LIBRARY = """
import queue, sqlite3, threading, torch

class Vocabulary:
    def __init__(self):
        self._pieces = {}
    def encode(self, key):
        self._pieces[key] = b"x" * 2**19
    def clear_cache(self):
        self._forget()
    def _forget(self):
        self._pieces.clear()

class Uploader:
    def __init__(self):
        self._sent, self._inbox = [], queue.Queue()
        threading.Thread(target=self._serve).start()
    def send(self, item):
        self._inbox.put(item)
    def _serve(self):
        while (item := self._inbox.get()) is not None:
            item.wait()
            self._sent.append(b"x" * 2**19)
            self._inbox.task_done()

class Recorder:
    def __init__(self, module):
        self._seen = []
        self.handle = module.register_forward_hook(self._record)
    def _record(self, *_):
        self._seen.append(torch.ones(2**17))

class Derivatives:
    def __init__(self):
        self._known = []
    def of(self, output):
        self._known.append(output.repeat(1, 2**17 // output.numel()).exp().sum())
    def clear(self):
        self._known = []

class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.ones(()))
    def forward(self, output):
        self.spread = 0.9 * self.spread + output.repeat(1, 2**17 // output.numel()).var()

class Kernel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = sqlite3.connect(":memory:")
        self.rows.execute("create table rows (content)")
    def forward(self):
        self._work()
    def _work(self):
        self.rows.execute("insert into rows values (zeroblob(500000))")

def watch(module):
    statistics = b"x" * int(2**19 + len(module._forward_hooks))
    module.register_forward_hook(lambda *_: statistics and None)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed library that is not the user's code."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "textlib.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("textlib")
    del sys.modules["textlib"]


def card(guard):
    return next(event.message for event in guard.events if event.kind == "leak")


# The line


@pytest.mark.traced
def test_a_store_in_a_lambda_has_its_own_line_and_not_the_overridden_one():
    class Base(Model):
        def on_train_batch_end(self, *args):
            self.kept.append(block(0.5))

    class Derived(Base):
        def on_train_batch_end(self, *args):
            pass

    stores = lambda owner, output: owner.kept.append(block(0.5))  # noqa: E731
    assert diagnose(Derived(stores)).diagnoses[0].location == line_of(stores, 0)


@pytest.mark.traced
def test_a_line_of_the_source_that_never_runs_gives_way_to_the_store_that_was_seen():
    def unused(model):
        model.kept.append(None)

    def stores(model, output):
        rows = getattr(model, "ke" + "pt")
        rows.append(block(0.5))

    assert diagnose(stores).diagnoses[0].location == line_of(stores, 2)


@pytest.mark.traced
def test_a_line_of_the_source_that_never_runs_gives_way_to_the_call_that_stores(library):
    def normalizes(model, output):
        model.norm(output)
        if model.global_step < 0:
            model.norm.spread = torch.ones(())

    model = Model(normalizes)
    model.norm = library.Norm()
    assert diagnose(model).diagnoses[0].location == line_of(normalizes)


@pytest.mark.traced
def test_a_cache_behind_an_attribute_has_the_users_line_the_library_and_its_method(library):
    def encodes(model, output):
        model.vocabulary.encode(model.global_step)

    model = Model(encodes)
    model.vocabulary = library.Vocabulary()
    guard = diagnose(model)
    assert guard.diagnoses[0].location == line_of(encodes)
    assert "inside textlib.Vocabulary, reached through self.vocabulary in Model" in card(guard)
    assert "clear_cache()" in guard.diagnoses[0].advice


@pytest.mark.traced
def test_a_store_in_a_librarys_thread_has_the_line_that_leads_there_and_not_the_one_that_ran_meanwhile(library):
    def uploads(model, output):
        model.uploader.send(may_go := threading.Event())
        let_it_store(may_go)

    def let_it_store(may_go):
        may_go.set(), inbox.join()

    model = Model(uploads)
    model.uploader = library.Uploader()
    inbox = model.uploader._inbox
    try:
        top = diagnose(model).diagnoses[0]
    finally:
        inbox.put(None)
    assert (top.holder.split()[0], top.location) == ("model.uploader._sent", line_of(uploads))


@pytest.mark.traced
def test_a_list_whose_append_is_handed_to_a_thread_has_the_line_that_hands_it_over():
    def submits(model, output):
        future = model.pool.submit(block, 0.5)
        future.add_done_callback(fn=model.kept.append)
        future.result()

    with ThreadPoolExecutor(1) as (model := Model(submits)).pool:
        assert diagnose(model).diagnoses[0].location == line_of(submits, 2)


def test_a_local_state_that_is_unpacked_from_a_call_has_that_line():
    def train(guard, cell):
        state = None
        for _ in range(150):
            _, state = cell(torch.ones(1, 256, 32), state)
            guard.step()

    with Guard(cell := nn.GRU(32, 32), max_growth="12MiB") as guard:
        train(guard, cell)
    top = guard.diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("autograd_graph", "train.state", line_of(train, 3))


# The holder


def test_an_attribute_of_each_entry_of_a_plain_list_is_the_holder():
    def keeps(model, output):
        for probe in model.probes:
            probe.seen.append(block(1 / 32))

    model = Model(keeps)
    model.probes = [types.SimpleNamespace(seen=[]) for _ in range(16)]
    top = diagnose(model).diagnoses[0]
    assert (top.holder, top.location) == ("model.probes[*].seen", line_of(keeps, 2))


def test_a_holder_does_not_go_by_the_variable_of_a_loop_that_has_passed_over_it():
    def train(guard):
        histories = {"loss": [], "outputs": []}
        for _ in range(130):
            for name, history in histories.items():
                history.append(block(0.5) if name == "outputs" else 0)
            guard.step()

    with Guard(nn.Linear(1, 1), max_growth="12MiB") as guard:
        train(guard)
    assert guard.diagnoses[0].holder == 'train.histories["outputs"]'


def failure():
    image = np.ones(MIB // 16)
    try:
        raise ValueError(len(image))
    except ValueError as error:
        return error


def closure():
    weights = block(0.5)
    return lambda: weights


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "through", "advice"),
    [
        (lambda: {"step": 1, "attention": block(0.5)}, 'model.kept[*]["attention"]', "clear self.kept"),
        (lambda: {"first": block(0.5)[:4]}, 'model.kept[*]["first"]: a view', "store a copy"),
        (lambda: np.ones(MIB // 16)[:4], "a view", "store a copy"),
        (failure, "an exception's traceback", "store repr(error)"),
        (closure, "model.kept[*].__closure__.weights", "clear self.kept"),
    ],
)
def test_the_card_says_through_what_small_entries_pin_large_memory(make, through, advice):
    guard = diagnose(lambda model, _: model.kept.append(make()))
    assert f"Through:  {through}" in card(guard)
    assert guard.diagnoses[0].advice.startswith(advice)


def keep_in(store, model, output):
    store.append(block(0.5))


def keep_by_keyword(model, output, *, store):
    store.append(block(0.5))


@pytest.mark.parametrize(
    ("make", "hop", "function"),
    [
        (lambda: functools.partial(keep_in, []), "[0]", "keep_in"),
        (lambda: functools.partial(keep_by_keyword, store=[]), '["store"]', "keep_by_keyword"),
    ],
)
def test_the_card_explains_the_argument_of_a_partial(make, hop, function):
    text = card(diagnose(make()))
    assert f"Held by:  model.each_step{hop}\n" in text
    assert f"Where:    {hop} is the argument store of {function}(), which functools.partial has bound\n" in text


def test_the_card_explains_a_closure_on_the_way_to_the_memory():
    text = card(diagnose(lambda model, _: model.kept.append(closure())))
    assert "__closure__.weights is the variable weights, which the function model.kept[*] has captured\n" in text


def test_plain_entries_have_no_such_row():
    text = card(diagnose(lambda model, _: model.kept.append(block(0.5))))
    assert "Through" not in text and "Where" not in text and "in your code: self.kept in Model" in text


def test_objects_that_each_refer_to_the_one_before_are_a_chain():
    def links(model, output):
        model.latest = types.SimpleNamespace(weights=block(0.5), parent=model.latest)

    model = Model(links)
    model.latest = None
    guard = diagnose(model)
    assert "model.latest.parent.parent" in card(guard)
    assert guard.diagnoses[0].advice.startswith("cut the link")


def test_a_default_argument_is_called_one():
    def remembers(model, output, history=[]):  # noqa: B006
        history.append(block(0.5))

    assert "the default of history in" in card(diagnose(remembers))


@pytest.mark.traced
def test_hooks_on_a_parameter_are_a_holder():
    def masks(model, output):
        mask = block(0.5)
        model.net[0].weight.register_hook(lambda gradient: gradient * mask[0])

    top = diagnose(masks).diagnoses[0]
    assert (top.holder, top.location) == ("model.net[0].weight._backward_hooks (function)", line_of(masks, 2))
    assert top.advice.startswith("register the hook once")


@pytest.mark.traced
def test_an_iterator_that_only_a_for_loop_has_is_found():
    def train(guard):
        for _ in zip(range(200), itertools.cycle(block(0.5) for _ in itertools.count()), strict=False):
            guard.step()

    with Guard(nn.Linear(1, 1), max_growth="12MiB") as guard:
        train(guard)
    top = guard.diagnoses[0]
    assert (top.holder, top.location) == ("itertools.cycle", line_of(train))
    assert top.advice.startswith("itertools.cycle keeps")


@pytest.mark.traced
def test_a_global_of_a_library_that_is_too_large_to_search_is_found(monkeypatch):
    def keeps(model, output):
        np.kept.append(np.ones(MIB // 16))

    monkeypatch.setattr(np, "kept", [], raising=False)
    top = diagnose(keeps).diagnoses[0]
    assert (top.holder, top.location) == ("numpy.kept (ndarray)", line_of(keeps))


@pytest.mark.traced
def test_a_librarys_object_that_is_written_in_c_is_told_its_own_method():
    model = Model(lambda model, _: model.pickler.dump(np.ones(MIB // 32)))
    with open(os.devnull, "wb") as file:
        model.pickler = pickle.Pickler(file)
        assert diagnose(model).diagnoses[0].advice.startswith("call clear_memo() on self.pickler")


@pytest.mark.traced
def test_a_module_that_gains_numbered_submodules_is_the_holder():
    def tracks(model, output):
        if model.global_step % 4 == 0:
            model.scores.increment()

    model = Model(tracks)
    model.scores = torchmetrics.MetricTracker(torchmetrics.ConfusionMatrix("multiclass", num_classes=360), True)
    top = diagnose(model).diagnoses[0]
    assert (top.holder, top.location) == ("model.scores", line_of(tracks, 2))


def test_threads_that_never_end_are_the_cause_of_what_their_variables_hold():
    def produce(is_ready):
        batches = block(2)
        is_ready.set()
        is_over.wait()
        return batches

    def starts(model, output):
        if model.global_step % 4 == 0:
            threading.Thread(target=produce, args=[is_ready := threading.Event()]).start()
            is_ready.wait()

    is_over, before = threading.Event(), set(threading.enumerate())
    try:
        top = diagnose(starts).diagnoses[0]
    finally:
        is_over.set()
        for thread in set(threading.enumerate()) - before:
            thread.join()
    assert (top.holder, top.location) == ("produce.batches", line_of(starts, 2))
    assert top.advice.startswith("have each return")


class Posterior:
    def __init__(self):
        self.weights = torch.ones(MIB // 8, requires_grad=True).exp()

    def watch(self):
        self.weights.grad_fn.register_prehook(functools.partial(print, self))


@pytest.mark.traced
def test_an_object_that_only_its_own_graphs_hook_has_is_named():
    assert diagnose(lambda *_: Posterior().watch()).diagnoses[0].holder == "Posterior"


# Holders inside torch


@pytest.mark.parametrize("is_mended", [False, True])
def test_an_autocast_block_that_stays_open(is_mended):
    def attacks(model, output):
        probe = torch.ones(MIB // 128, 16, requires_grad=True)
        model.net[0](probe)

    with torch.autocast("cpu", torch.bfloat16, cache_enabled=not is_mended):
        found = [(each.holder, each.location) for each in diagnose(attacks).diagnoses]
    assert found == [("autocast's cache", line_of(attacks))] * (not is_mended)


@pytest.mark.parametrize("is_mended", [False, True])
def test_collectives_that_nothing_waits_for(is_mended):
    def reduces(model, output):
        total = collectives.all_reduce(block(0.5), "sum", torch.distributed.group.WORLD)
        if is_mended:
            total.wait()
        else:
            unawaited.append(weakref.ref(total.elem.untyped_storage()))

    unawaited = []
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        found = [(each.holder, each.location) for each in diagnose(reduces, steps=200).diagnoses]
    finally:
        for storage in unawaited:
            collectives.wait_tensor(torch.empty(0).set_(storage()))
        torch.distributed.destroy_process_group()
    assert found == [("torch.distributed's unfinished collectives", line_of(reduces))] * (not is_mended)


# Advice that agrees with the code


def test_a_bounded_holder_is_not_told_to_get_a_bound():
    model = Model(lambda model, _: model.recent.append(block(0.5)))
    model.recent = deque(maxlen=1000)
    guard = diagnose(model)
    assert kinds(guard) == ["growth"] and guard.diagnoses[0].advice.startswith("nothing is wrong if it fits")


@pytest.mark.long
def test_a_trained_parameter_that_grows_is_no_leak_while_there_is_room():
    class Cloud(Model):
        def on_train_batch_end(self, *args):
            self.points = nn.Parameter(torch.cat([self.points.detach(), block(0.5)]))
            self.trainer.optimizers[0].param_groups[0]["params"][0] = self.points

    model = Cloud()
    model.points = nn.Parameter(block(0.5))
    guard = diagnose(model, epoch=20)
    (points,) = (each for each in guard.diagnoses if each.holder == "model.points")
    assert "leak" not in kinds(guard) and points.advice.startswith("nothing is wrong if that is intended")


@pytest.mark.traced
def test_a_hook_that_a_library_registers_is_that_librarys(library):
    def watches(model, output):
        library.watch(model.net)

    top = diagnose(watches).diagnoses[0]
    assert top.location == line_of(watches)
    assert top.advice.startswith("textlib adds its functions") and "register" not in top.advice


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_librarys_object_that_only_its_hook_keeps_is_told_to_remove_that(library, is_mended):
    model = Model()
    handle = library.Recorder(model.net).handle
    if is_mended:
        handle.remove()
    advice = [each.advice.partition(",")[0] for each in diagnose(model).diagnoses]
    assert advice == ([] if is_mended else ["textlib.Recorder has left a hook on the model"])


def test_graphs_that_a_library_collects_are_emptied_by_its_method(library):
    model = Model(lambda model, output: model.derivatives.of(output))
    model.derivatives = library.Derivatives()
    top = diagnose(model).diagnoses[0]
    assert top.cause == "autograd_graph" and "Call its clear()" in top.advice


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_chain_that_a_library_makes_is_cut_from_outside(library, is_mended):
    def normalizes(model, output):
        model.norm(output)
        if is_mended:
            for name, buffer in model.norm.named_buffers():
                setattr(model.norm, name, buffer.detach())

    model = Model(normalizes)
    model.norm = library.Norm()
    is_told = ["replace self.norm.spread by its .detach()" in each.advice for each in diagnose(model).diagnoses]
    assert is_told == ([] if is_mended else [True])


def test_a_librarys_layer_that_leaks_has_its_own_line_shown_and_is_not_to_be_replaced(library):
    def works(model, output):
        model.kernel()

    model = Model(works)
    model.kernel = library.Kernel()
    with contextlib.closing(model.kernel.rows):
        guard = diagnose(model)
    assert guard.diagnoses[0].location == line_of(works)
    assert "in _work" in card(guard) and "insert into rows" in card(guard)
    assert "replace" not in guard.diagnoses[0].advice


@pytest.mark.parametrize("is_binned", [False, True])
def test_only_a_metric_that_has_thresholds_is_told_to_use_them(is_binned):
    def updates(model, output):
        targets = [torch.ones(MIB // 16, dtype=torch.int32)] * is_binned
        model.metric.update(torch.ones(MIB // 16), *targets)

    model = Model(updates)
    model.metric = torchmetrics.AUROC("binary") if is_binned else torchmetrics.CatMetric()
    assert ("thresholds=" in diagnose(model, steps=200).diagnoses[0].advice) is is_binned


def test_a_metric_that_the_code_resets_is_not_said_to_be_never_reset():
    class Scored(Model):
        def on_train_batch_end(self, *args):
            self.everything.update(block(0.5))

        def on_validation_end(self):
            self.everything.reset()

    model = Scored()
    model.everything = torchmetrics.CatMetric()
    assert "its reset() has not run" in card(diagnose(model))


# Patience


@pytest.mark.parametrize(("keys", "expected"), [(100, ["growth"]), (10**6, ["growth", "leak"])])
def test_a_cache_is_a_leak_only_once_it_has_kept_its_pace_for_long(keys, expected):
    def caches(model, output):
        model.table.setdefault(model.global_step % keys, block(0.5))

    model = Model(caches)
    model.table = {}
    guard = diagnose(model, steps=240, epoch=20)
    assert kinds(guard) == expected
    assert guard.events[-1].step >= 180 or keys == 100


def test_a_list_that_nothing_ever_shortens_is_a_leak_at_once():
    guard = diagnose(Archiving(), steps=240, epoch=20)
    assert kinds(guard) == ["growth", "leak"] and guard.events[-1].step < 100
