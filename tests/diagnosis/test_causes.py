"""A quick leak of each cause, and of each kind of holder, through a real Trainer."""

import contextlib
import functools
import gc
import io
import json
import logging
import multiprocessing
import queue
from collections import deque

import cachetools
import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from guardtrain import MemoryGuard
from tests.processes import run_forked
from tests.training import MIB, Model, batches, block, diagnose, kinds, line_of, make_batch, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
HISTORY = []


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


@pytest.mark.long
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
@pytest.mark.traced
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


@pytest.mark.traced
def test_the_card_quotes_the_line_and_path_has_its_file():
    guard = diagnose(keeps_tensors)
    assert guard.diagnoses[0].path == __file__
    assert f"{__file__}:" in guard.events[-1].message
    assert "model.kept.append(torch.ones(MIB // 8))" in guard.events[-1].message


@pytest.mark.traced
def test_the_line_is_the_one_that_stores_even_where_the_source_does_not_show_it():
    def stores_by_proxy(model, output):
        made = block(0.5)
        getattr(model.kept, "app" + "end")(made)

    assert diagnose(stores_by_proxy).diagnoses[0].location == line_of(stores_by_proxy, 2)


@pytest.mark.traced
def test_of_two_lines_that_could_fill_a_holder_the_one_that_runs_is_named():
    def stores(model, output):
        if model.global_step < 0:
            model.kept.append(None)
        model.kept.append(block(0.5))

    assert diagnose(stores).diagnoses[0].location == line_of(stores, 3)


def test_stairs_have_their_rate_and_their_line():
    class Archive(Model):
        def on_train_epoch_end(self):
            self.kept.append(block(6))

    (top,) = diagnose(Archive(), steps=400, epoch=20).diagnoses
    assert (top.holder, top.location) == ("model.kept", line_of(Archive.on_train_epoch_end))
    assert top.bytes_per_step == pytest.approx(6 * MIB / 20, rel=0.25)


def test_a_container_of_constant_length_whose_entries_get_heavier():
    def decodes(model, output):
        record = model.records[model.global_step]
        record["audio"] = np.ones(MIB // 16)

    model = Model(decodes)
    model.records = [{"name": str(index)} for index in range(400)]
    top = diagnose(model, steps=200).diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("python_objects", "model.records", line_of(decodes, 2))
    assert "copy an entry" in top.advice


@pytest.mark.traced
def test_a_container_that_gains_entries_while_its_old_ones_get_heavier():
    def registers(model, output):
        captured = []
        model.net.register_forward_hook(lambda *_: captured.append(block(1 / 64)))

    top = diagnose(registers, steps=100).diagnoses[0]
    assert (top.holder, top.location) == ("model.net._forward_hooks (function)", line_of(registers, 2))


def test_a_kept_exception_that_is_raised_again_and_again():
    def looks_up(model, signal):
        raise model.failure

    def prepares(model, output):
        for _ in range(32):
            with contextlib.suppress(LookupError):
                looks_up(model, np.ones(MIB // 512))

    model = Model(prepares)
    model.failure = LookupError()
    top = diagnose(model).diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("python_objects", "model.failure", line_of(looks_up))


@pytest.mark.traced
def test_submodules_that_one_line_adds_all_over_a_model_are_one_holder():
    def adapts(model, output):
        for table in (table for layer in model.policy for table in layer.values()):
            table.add_module(f"adapter_{model.global_step}", nn.Linear(128, 128))

    model = Model(adapts)
    model.policy = nn.ModuleList(nn.ModuleDict({"down": nn.ModuleDict(), "up": nn.ModuleDict()}) for _ in range(4))
    (top,) = diagnose(model).diagnoses
    assert (top.cause, top.holder, top.location) == ("retained_tensors", "model.policy[*]", line_of(adapts, 2))
    assert top.bytes_per_step == pytest.approx(MIB / 2, rel=0.25)


def test_the_history_of_lbfgs_has_the_bound_that_it_was_given():
    class Solver(Model):
        def training_step(self, batch, batch_idx):
            return (self.field.cos() * self.weights).sum() + self.field.square().sum()

        def configure_optimizers(self):
            return torch.optim.LBFGS([self.field], 1e-3, 1, tolerance_grad=0, tolerance_change=0, history_size=500)

    model = Solver()
    model.field, model.weights = nn.Parameter(torch.randn(2**16)), torch.rand(2**16)
    assert kinds(diagnose(model, epoch=10)) == ["growth"]


@pytest.mark.parametrize(("capacity", "is_leak"), [(100 * MIB, False), (2**50, True)])
def test_a_librarys_capacity_may_be_in_bytes(capacity, is_leak):
    def caches(model, output):
        model.cache[model.global_step] = np.ones(MIB // 16)

    model = Model(caches)
    model.cache = cachetools.LRUCache(capacity, getsizeof=lambda each: each.nbytes)
    events = kinds(diagnose(model, epoch=10))
    assert "growth" in events
    assert ("leak" in events) is is_leak


def test_a_graph_that_owns_itself_is_not_put_down_to_create_graph():
    def packs(model, output):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
            torch.ones(MIB // 8, requires_grad=True).exp()

    top = diagnose(packs).diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("autograd_graph", None, line_of(packs, 2))
    assert "create_graph" not in top.advice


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


@pytest.mark.long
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
        monkeypatch.setattr("guardtrain.diagnosis.probes.garbage._FULL_COLLECTION_OBJECTS", 0)
        monkeypatch.setattr("guardtrain.diagnosis.program.child_processes", lambda: {"a worker"})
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


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_other_stages_are_diagnosed_and_only_warn(stage):
    model, guard = Model(), MemoryGuard(spill=False, max_growth="12MiB", host_limit="2MiB")
    model.net.register_forward_hook(lambda *_: model.kept.append(block(0.5)))
    getattr(make_trainer(guard), stage)(model, batches(100))
    assert guard.diagnoses[0].holder == "model.kept"
    assert kinds(guard) == ["notice", "growth", "leak"]


def keep_on_request(pipe):
    while pipe.recv():
        HISTORY.append(bytearray(b"x") * (MIB // 2))
        pipe.send(True)


@pytest.mark.long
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
