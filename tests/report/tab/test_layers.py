"""What the memory is, in real fits whose sizes are known."""

import ctypes
from collections import deque

import pytest
import torch
from torch import nn

from guardtrain import Guard, MemoryGuard, MemoryMonitor
from guardtrain.diagnosis.program import Program
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.leaks.states import State
from guardtrain.sensing import heap, spilled
from guardtrain.sensing.host import HostSensor
from tests.log.support import read_summary, report_json
from tests.report.tab.support import lines_of, view_of
from tests.training import MIB, Model, batches, block, curves, fit, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
RUN, USED = "lightning_logs/version_0", "memory/host/used_mib"


class Known(Model):
    """8 MiB of parameters that are trained, 4 that are not, and 2 of buffers."""

    def __init__(self, each_step=None):
        super().__init__(each_step)
        self.trained, self.frozen = nn.Parameter(block(8)), nn.Parameter(block(4), requires_grad=False)
        self.register_buffer("table", block(2))
        self.rows = {}

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.trained[0]


def fill_two_holders(model, output):
    model.kept.append(block(1))
    model.rows[len(model.rows)] = (bytearray(b"x" * (MIB // 2)), model)


@pytest.mark.long
def test_the_stack_adds_up_to_used_and_its_parts_are_within_a_tenth_of_the_truth():
    fit(Known(fill_two_holders), MemoryGuard(max_growth="24MiB"), steps=130, logger=True)
    layers = lines_of(view_of(RUN), "host stack")
    for step, used in curves(RUN)[USED]:
        assert sum(layer[step] for layer in layers.values()) == pytest.approx(used, abs=0.1)
    for step in (10, 60, 129):
        truth = {"parameters": 12, "buffers": 2, "gradients": 8, "optimizer state": 16}
        truth |= {"model.kept": step + 1, "model.rows": (step + 1) / 2}
        assert {name: layers[name][step] for name in truth} == pytest.approx(truth, rel=0.1, abs=2)
    assert [name for name in layers if name != "not known"][-2:] == ["model.kept", "model.rows"]


@pytest.fixture
def weighed_often(clock):
    """As in a job whose steps take far longer than a weighing."""
    clock.cpu_seconds_a_look = 1e-6


@pytest.mark.long
def test_a_holder_that_levels_off_or_is_emptied_is_shown_so(weighed_often):
    def each_step(model, output):
        model.kept.append(block(1))
        if model.batches_run == 200:
            model.kept = deque(maxlen=20)

    model = Model(each_step)
    model.kept = deque(maxlen=100)
    fit(model, MemoryGuard(max_growth="16MiB"), steps=330, logger=True)
    kept = lines_of(view_of(RUN), "host stack")["model.kept"]
    assert [kept[step] for step in (49, 140, 320)] == pytest.approx([50, 100, 20], rel=0.1)


def test_a_holder_that_each_epochs_end_empties_is_a_sawtooth(weighed_often):
    class Gathering(Model):
        def on_train_epoch_end(self):
            self.kept.clear()

    model = Gathering(lambda model, _: model.kept.append(block(1)))
    fit(model, MemoryGuard(max_growth="16MiB"), steps=300, epoch=100, logger=True)
    kept = lines_of(view_of(RUN), "host stack")["model.kept"]
    assert [kept[step] for step in (99, 109, 199, 249)] == pytest.approx([100, 10, 100, 50], rel=0.1)


def test_a_named_holder_is_still_weighed_while_a_later_diagnosis_waits(weighed_often, monkeypatch):
    def each_step(model, output):
        model.kept.append(block(1))
        if model.batches_run == 60:
            monkeypatch.setattr(guard._session._controller, "states", lambda: {"host": State.DIAGNOSING})

    fit(Model(each_step), guard := MemoryGuard(max_growth="16MiB"), steps=160, logger=True)
    weighed_at = [weighing.step for weighing in read_summary(RUN).decisive.series.weighings["host"]]
    assert len([step for step in weighed_at if 60 < step < 159]) >= 4


def test_a_list_that_is_emptied_for_good_is_not_drawn_growing_on():
    def each_step(model, output):
        if model.batches_run < 150:
            model.kept.append(block(1))
        else:
            model.kept.clear()

    fit(Model(each_step), MemoryGuard(max_growth="16MiB"), steps=450, logger=True)
    kept = lines_of(view_of(RUN), "host stack")["model.kept"]
    assert kept[140] == pytest.approx(141, rel=0.1) and max(kept[step] for step in range(150, 450)) < 15


def test_a_fit_whose_last_validation_leaks_ends_that_much_higher():
    class LeakingInValidation(Model):
        def validation_step(self, batch, batch_idx):
            self.kept.append(block(5))

    fit(LeakingInValidation(), MemoryGuard(), steps=20, validation=10, num_sanity_val_steps=0, logger=True)
    last_step = curves(RUN)[USED][-1][1]
    view = view_of(RUN)
    assert report_json(RUN)["curves"][USED]["last"] == pytest.approx(last_step + 50, abs=5)
    assert lines_of(view, "host")["used"][19] == pytest.approx(last_step + 50, abs=5)
    assert sum(layer[20] for layer in lines_of(view, "host stack").values()) == pytest.approx(last_step + 50, abs=5)


def test_a_holder_that_is_named_only_at_the_end_has_its_layer():
    class LeakingInValidation(Model):
        def validation_step(self, batch, batch_idx):
            self.kept.append(block(2))

    options = {"epoch": 30, "validation": 30, "num_sanity_val_steps": 0}
    fit(LeakingInValidation(), MemoryGuard(), steps=180, logger=True, **options)
    layers = lines_of(view_of(RUN), "host stack")
    assert layers["model.kept"][180] == pytest.approx(360, abs=30)
    assert layers["the rest"][170] < layers["the rest"][20] + 30


def test_a_holder_that_grows_in_validation_has_its_layer_there(weighed_often):
    class Both(Model):
        def validation_step(self, batch, batch_idx):
            self.kept.append(block(8) if batch_idx < 30 else {}[batch_idx])

    model = Both(lambda model, _: model.kept.append(block(1)))
    with pytest.raises(KeyError):
        fit(model, MemoryGuard(max_growth="16MiB"), steps=100, validation=40, num_sanity_val_steps=0, logger=True)
    kept = lines_of(view_of(RUN), "host validation stack")["model.kept"]
    assert [kept[batch] for batch in (0, 14, 27)] == pytest.approx([108, 220, 324], rel=0.1)


@pytest.mark.long
def test_no_holder_is_weighed_while_some_of_it_may_lie_in_files_that_a_resume_has_restored(monkeypatch):
    monkeypatch.setitem(spilled._BY_HOLDER, spilled.RESTORED, MIB)
    fit(Known(fill_two_holders), MemoryGuard(max_growth="24MiB"), steps=80, logger=True)
    layers = lines_of(view_of(RUN), "host stack")
    assert "model.kept" not in layers and layers["the rest"][79] > layers["the rest"][9] + 80


def test_the_monitor_has_the_stack_with_the_workers():
    make_trainer(MemoryMonitor(), max_steps=12, logger=True).fit(Known(), batches(20, num_workers=1))
    layers = lines_of(view_of(RUN), "host stack")
    assert layers["workers"][11] == pytest.approx(curves(RUN)["memory/host/workers_mib"][-1][1], rel=0.1)
    assert layers["optimizer state"][11] == pytest.approx(16, rel=0.1)


def test_a_plain_loop_has_the_stack_with_a_local_holder():
    model, outputs = nn.Linear(1024, 512), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    with Guard(model, max_growth="16MiB", dirpath="log") as guard:
        for _ in range(100):
            model(torch.ones(1024)).sum().backward()
            optimizer.step()
            outputs.append(block(1))
            guard.step()
    at_the_end = {name.rpartition(".")[2]: layer[99] for name, layer in lines_of(view_of("log"), "host stack").items()}
    assert [at_the_end[name] for name in ("optimizer state", "outputs")] == pytest.approx([2, 100], rel=0.1)


def test_mapped_weights_are_no_part_of_the_stack():
    torch.save(block(64), "weights.pt")
    model = Known()
    model.mapped = nn.Parameter(torch.load("weights.pt", mmap=True), requires_grad=False)
    model.loaded = nn.Parameter(torch.load("weights.pt"), requires_grad=False)
    fit(model, MemoryMonitor(), steps=3, logger=True)
    assert lines_of(view_of(RUN), "host stack")["parameters"][2] == pytest.approx(12 + 64, rel=0.01)


@pytest.mark.parametrize("leaks", [False, True])
def test_a_dict_from_locals_keeps_its_entries_and_gains_none_in_a_healthy_run(leaks):
    def train(rate=0.1):
        settings, model, kept = locals(), nn.Linear(4, 4), []
        before = set(settings)
        with Guard(model, max_growth="16MiB", save=lambda path: None) as guard:
            for _ in range(80):
                kept += [block(1)] if leaks else []
                guard.step()
        return before, set(settings), guard

    before, after, guard = train()
    assert before <= after and (guard.diagnoses[0].holder == "train.kept" if leaks else after == before)


def test_holders_are_weighed_wherever_they_lie():
    class Layer(nn.Module):
        shared = [block(3)]  # noqa: RUF012

        def __init__(self):
            super().__init__()
            self.seen, self.other = [block(1) for _ in range(200)][:100], block(50)

    Layer.__module__ = __name__
    model = nn.Sequential(Layer(), Layer())
    model.chain = torch.ones(1, requires_grad=True)
    for _ in range(5):
        model.chain = (model.chain * block(1)).mean()
    paths = {("model", "[*]", ".seen"): 200, ("model", ".chain"): 5, ("model", ".gone"): 0, ("Layer", ".shared"): 3}
    holders = [HolderPath("model" if parts[0] == "model" else "class", parts) for parts in paths]
    weighed = Program(model).weigh(holders, exempt=set())
    if not hasattr(torch._C._autograd.SavedTensor, "data"):  # older torch hides what a graph pins
        assert weighed.pop(holders[1]) is None
        del paths[holders[1].parts]
    assert {path.parts: each.host / MIB for path, each in weighed.items()} == pytest.approx(paths, rel=0.1)


@pytest.mark.skipif(heap.free_space() is None, reason="needs glibc")
def test_free_space_counts_only_while_it_is_resident():
    libc, sensor, size = ctypes.CDLL(None), HostSensor(), 64 * 1024
    libc.malloc.restype = ctypes.c_void_p
    blocks = [ctypes.memset(libc.malloc(size), 1, size) for _ in range(2048 + heap.free_space() // size)]
    before = sensor.resident_free_space()
    for address in blocks[-2048::2]:
        libc.free(ctypes.c_void_p(address))
    holes = sensor.resident_free_space() - before
    heap.trim()
    left = sensor.resident_free_space() - before
    for address in [*blocks[:-2048], *blocks[-2047::2]]:
        libc.free(ctypes.c_void_p(address))
    sensor.close()
    assert holes == pytest.approx(64 * MIB, rel=0.1) and left < 6.4 * MIB
