"""A quick leak of each cause, and of each kind of holder, through a real Trainer."""

import functools
import gc
import inspect
import io
import json
import logging
import math
import multiprocessing
import os
import queue
import resource
from collections import deque

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

from guardtrain import MemoryGuard
from guardtrain.diagnosis import native_tracking
from tests.processes import run_forked
from tests.training import MIB, Model, batches, block, fit, kinds, leak_natively, make_batch, make_trainer

pytestmark = pytest.mark.usefixtures("as_the_first_fit")
HISTORY = []


def diagnose(model, *callbacks, steps=130, **options):
    guard = MemoryGuard(max_growth="12MiB")
    fit(model if isinstance(model, Model) else Model(model), *callbacks, guard, steps=steps, **options)
    return guard


def line_of(function, offset=1):
    return f"test_causes.py:{inspect.getsourcelines(function)[1] + offset} in {function.__name__}"


def keeps_tensors(model, output):
    model.kept.append(torch.ones(MIB // 8))


def keeps_arrays(model, output):
    model.scores.append({"scores": np.ones(MIB // 16)})


def chains_state(model, output):
    model.state = (getattr(model, "state", 0) + output.sum() * torch.ones(MIB // 8).requires_grad_()).tanh()


def sums_losses(model, output):
    model.total += functools.reduce(lambda total, _: total + 1, range(400), output.sum())


def pins_an_intermediate(model, output):
    model.kept.append((output.sum() + torch.ones(MIB // 8)).square().sum())


def concatenates(model, output):
    model.all_outputs = torch.cat([getattr(model, "all_outputs", torch.ones(0)), torch.ones(MIB // 8)])


@pytest.mark.parametrize(
    ("each_step", "cause", "holder", "mib"),
    [
        (keeps_tensors, "retained_tensors", "model.kept", 0.5),
        (concatenates, "retained_tensors", "model.all_outputs", 0.5),
        (keeps_arrays, "python_objects", "model.scores (dict)", 0.5),
        (chains_state, "autograd_graph", "model.state", 1),
        (pins_an_intermediate, "autograd_graph", "model.kept", 0.5),
    ],
)
def test_cause_holder_line_and_rate(each_step, cause, holder, mib):
    model = Model(each_step)
    model.scores = []
    guard = diagnose(model)
    (diagnosis,) = (each for each in guard.diagnoses if each.cause != "allocator")  # `cat` may fragment the heap too
    assert (diagnosis.cause, diagnosis.holder, diagnosis.location) == (cause, holder, line_of(each_step))
    assert diagnosis.bytes_per_step == pytest.approx(mib * MIB, rel=0.25)
    assert diagnosis.device == "cpu"
    assert diagnosis.steps_left > 100
    about_it = [event.kind for event in guard.events if event.diagnosis and event.diagnosis.cause == cause]
    assert about_it == ["growth", "leak"]


def test_a_running_loss_total():
    model = Model(sums_losses)
    model.total = 0.0
    top = diagnose(model, steps=200).diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("autograd_graph", "model.total", line_of(sums_losses))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_backward_with_create_graph():
    def penalises(model, output):
        (leaf := torch.ones(MIB // 16, requires_grad=True)).square().sum().backward(create_graph=True, inputs=[leaf])

    top = diagnose(penalises).diagnoses[0]
    assert (top.cause, top.location) == ("autograd_graph", line_of(penalises))
    assert "create_graph" in top.advice


def test_a_metric_that_is_never_reset():
    model = Model(lambda model, output: model.metrics.update(block(0.5)))
    model.metrics = torchmetrics.MetricCollection({"everything": torchmetrics.CatMetric()})
    top = diagnose(model).diagnoses[0]
    assert (top.cause, top.holder) == ("metric_state", "model.metrics.everything")


class Shelf:
    items = []  # noqa: RUF012


class Recorder(L.Callback):
    def __init__(self):
        self.seen = deque()

    def on_train_batch_end(self, *args):
        self.seen.append(block(0.5))


def recorder():
    notes = []
    return lambda model, output: notes.append(block(0.5))


def test_a_global():
    assert diagnose(lambda *_: HISTORY.append(block(0.5))).diagnoses[0].holder == f"{__name__}.HISTORY"
    HISTORY.clear()


def test_a_class_attribute():
    assert diagnose(lambda *_: Shelf.items.append(block(0.5))).diagnoses[0].holder.endswith("Shelf.items")
    Shelf.items.clear()


def test_a_closure():
    assert diagnose(recorder()).diagnoses[0].holder == "model.each_step.__closure__.notes"


def test_a_callback():
    assert diagnose(None, Recorder()).diagnoses[0].holder == "Recorder.seen"


def test_an_optimizer():
    def keeps(model, output):
        model.trainer.optimizers[0].param_groups[0].setdefault("history", []).append(block(0.5))

    assert diagnose(keeps).diagnoses[0].holder == 'optimizer.param_groups[0]["history"]'


def test_a_running_generator():
    def stream():
        seen = []
        for index in range(130):
            seen.append(block(0.5))
            yield make_batch(index)

    guard = MemoryGuard(max_growth="12MiB")
    make_trainer(guard, max_steps=130).fit(Model(), stream())
    assert guard.diagnoses[0].holder.endswith(".seen")


@pytest.mark.parametrize(
    ("make", "fill"),
    [
        (queue.SimpleQueue, lambda store: store.put(block(0.5))),
        (io.BytesIO, lambda store: store.write(bytes(MIB // 2))),
        (io.StringIO, lambda store: store.write("x".ljust(MIB // 2))),
        (lambda: functools.cache(lambda key: block(0.5)), lambda store: store(object())),
    ],
)
def test_an_object_written_in_c(make, fill):
    model = Model(lambda model, output: fill(model.store))
    model.store = make()
    # A buffer that is reallocated may also leave holes in the heap, which are diagnosed and trimmed.
    held = [each for each in diagnose(model, steps=200).diagnoses if each.cause != "allocator"]
    assert held[0].holder.startswith("model.store")


def test_a_librarys_global():
    registry = logging.__dict__.setdefault("_registry", [])
    try:
        top = diagnose(lambda *_: logging._registry.append(block(0.5))).diagnoses[0]
    finally:
        del logging._registry
    assert registry
    assert top.holder.endswith("registry")


def test_a_list_in_every_layer_is_one_holder():
    def keeps(model, output):
        for layer in model.layers:
            layer.seen.append(block(1 / 64))

    model = Model(keeps)
    model.layers = nn.ModuleList(nn.Identity() for _ in range(32))
    for layer in model.layers:
        layer.seen = []
    assert [each.holder for each in diagnose(model).diagnoses] == ["model.layers[*].seen"]


def test_two_leaks_give_two_diagnoses_and_two_cards():
    def keeps(model, output):
        model.kept.append(block(0.6))
        model.rows.append(np.ones(MIB // 32))

    model = Model(keeps)
    model.rows = []
    guard = diagnose(model)
    assert [each.holder for each in guard.diagnoses] == ["model.kept", "model.rows (ndarray)"]
    assert kinds(guard).count("leak") == 2


class Knot:
    def __init__(self):
        self.payload, self.itself = block(0.5), self


@pytest.mark.parametrize("is_crowded", [False, True])
def test_cycles_are_shown_by_a_collection_and_kept_in_check_by_it(is_crowded, monkeypatch):
    if is_crowded:
        monkeypatch.setattr("guardtrain.thresholds.FULL_COLLECTION_OBJECTS", 0)
        monkeypatch.setattr("guardtrain.diagnosis.garbage.child_processes", lambda: {"a worker"})
    gc.disable()
    try:
        guard = diagnose(lambda *_: Knot(), steps=250)
        alive = sum(type(each) is Knot for each in gc.get_objects())
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert (guard.diagnoses[0].cause, guard.diagnoses[0].holder) == ("reference_cycles", "Knot")
    assert kinds(guard) == ["growth", "release"]
    assert alive < 60


def fragment_heap(when):
    return json.loads(run_forked("-m", "tests.jobs.fragments_heap", when).stdout.splitlines()[-1])


def test_a_fragmented_heap_is_shown_by_a_trim_and_kept_in_check_by_it():
    seen = fragment_heap("always")
    assert (seen["kinds"], seen["causes"]) == (["growth", "release"], ["allocator"])
    assert seen["late_mib"] < 50  # of some 200 MiB of holes that those steps make


def test_a_trim_that_stops_working_gives_way_to_the_leak_that_followed():
    seen = fragment_heap("before_a_leak")
    assert seen["kinds"][:2] == ["growth", "release"]
    assert seen["causes"] == ["retained_tensors"]


def test_a_heap_that_spreads_once_a_bounded_holder_is_full_is_no_leak():
    seen = fragment_heap("after_a_buffer_fills")
    assert (seen["kinds"], seen["causes"]) == (["growth", "growth", "release"], ["allocator"])


class Documents(Dataset):
    """Reading one changes its reference count, and each has about a page to itself."""

    def __init__(self):
        self.texts = [os.urandom(4000) for _ in range(128 * 200)]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.texts[index][0]


def test_pages_that_workers_copy(monkeypatch):
    monkeypatch.setattr("guardtrain.sensors.workers._LARGE", math.inf)  # whatever earlier tests have left behind
    guard = MemoryGuard(max_growth="24MiB")
    loader = DataLoader(Documents(), batch_size=128, collate_fn=lambda texts: make_batch(0), num_workers=1)
    make_trainer(guard, max_epochs=1).fit(Model(), loader)
    assert (guard.diagnoses[0].cause, guard.diagnoses[0].holder) == ("dataloader_workers", "dataset.texts")
    assert "not in lists or dicts of Python objects" in guard.diagnoses[0].advice


def leaky_batch(index):
    HISTORY.append(block(0.5))
    return make_batch(index)


def test_growth_inside_a_worker():
    guard = MemoryGuard(max_growth="24MiB")
    loader = DataLoader(range(250), batch_size=None, collate_fn=leaky_batch, num_workers=1)
    make_trainer(guard, max_epochs=1).fit(Model(), loader)
    assert guard.diagnoses[0].cause == "dataloader_workers"


@pytest.fixture
def usual_file_limit():
    """Far from their limit, descriptors are read by the clock, which is too seldom for a run of one second."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 1024), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_files_that_are_kept_open(usual_file_limit):
    model = Model(lambda model, output: model.kept.append(open(os.devnull, "rb", buffering=0)))  # noqa: SIM115
    guard = diagnose(model, steps=400)
    for file in model.kept:
        file.close()
    assert guard.diagnoses[0].holder == "model.kept (FileIO)"
    assert "open files" in guard.events[-1].message


class LeaksInHook(Model):
    def __init__(self, phase):
        super().__init__(lambda *_: self.leak_in("forward"))
        self.phase = phase
        self.net[0].weight.register_hook(lambda grad: self.leak_in("backward"))

    def leak_in(self, phase):
        if phase == self.phase:
            leak_natively(0.5)

    def on_before_optimizer_step(self, optimizer):
        self.leak_in("optimizer")

    def on_train_batch_end(self, *args):
        self.leak_in("callbacks")

    def collate(self, index):
        self.leak_in("data loading")
        return make_batch(index)


@pytest.mark.parametrize("phase", ["data loading", "forward", "backward", "optimizer", "callbacks"])
def test_native_growth_is_placed_in_its_phase(phase, monkeypatch):
    monkeypatch.setattr(native_tracking, "has_memray", lambda: False)
    model, guard = LeaksInHook(phase), MemoryGuard(max_growth="12MiB")
    make_trainer(guard, max_epochs=1).fit(model, DataLoader(range(100), batch_size=None, collate_fn=model.collate))
    assert (guard.diagnoses[0].cause, guard.diagnoses[0].holder) == ("native", None)
    assert f"in the {phase} phase" in guard.diagnoses[0].advice


def test_memray_names_the_line_and_the_owner_of_native_memory():
    pytest.importorskip("memray")
    import zlib

    def keeps_compressors(model, output):
        model.kept.append(zlib.compressobj(memLevel=9))
        model.kept[-1].compress(os.urandom(100_000))

    top = diagnose(keeps_compressors, steps=250).diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("native", "model.kept (Compress)", line_of(keeps_compressors))


def test_what_cannot_be_placed_is_unknown_with_what_was_ruled_out(usual_file_limit):
    descriptors = []
    guard = diagnose(lambda *_: descriptors.append(os.open(os.devnull, os.O_RDONLY)), steps=400)
    for descriptor in descriptors:
        os.close(descriptor)
    assert (guard.diagnoses[0].cause, guard.diagnoses[0].holder) == ("unknown", None)
    assert "ruled out" in guard.diagnoses[0].advice


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_other_stages_are_diagnosed_and_only_warn(stage):
    model, guard = Model(), MemoryGuard(max_growth="12MiB", host_limit="2MiB")
    model.net.register_forward_hook(lambda *_: model.kept.append(block(0.5)))
    getattr(make_trainer(guard), stage)(model, batches(100))
    assert guard.diagnoses[0].holder == "model.kept"
    assert kinds(guard) == ["notice", "growth", "leak"]


def keep_on_request(pipe):
    while pipe.recv():
        HISTORY.append(bytearray(b"x") * (MIB // 2))
        pipe.send(True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_child_process_is_not_taken_for_a_dataloader_worker(workers):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=keep_on_request, args=(theirs,), name="up<loader")
    child.start()
    guard = MemoryGuard(max_growth="24MiB")
    try:
        model = Model(lambda model, output: (ours.send(True), ours.recv()))
        make_trainer(guard, max_epochs=1).fit(model, batches(250, num_workers=workers))
    finally:
        ours.send(False)
        child.join()
    top = guard.diagnoses[0]
    assert (top.cause, top.bytes_per_step) == ("unknown", pytest.approx(MIB / 2, rel=0.25))
    assert "child process 'up<loader'" in top.advice and "collate_fn" not in top.advice
