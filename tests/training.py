"""A small model that tests can make leak, and a real Trainer to run it."""

import ctypes
import inspect
import logging
import math
from pathlib import Path

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from guardtrain import MemoryGuard
from guardtrain.sensing import heap
from guardtrain.sensing.host import HostSensor

MIB = 2**20
ROOT = Path(__file__).parent.parent
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}


def of_this_process(**values):
    """Hold what a test sets or counts for one start. A resume leaves it alone, as it does all of `logging`."""
    holder = logging.Filter()
    vars(holder).update(values)
    return holder


class Model(L.LightningModule):
    """Calls `each_step(model, output)` in every training step."""

    def __init__(self, each_step=None, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 16))
        self.each_step = each_step
        self.kept = []
        self.own = of_this_process(batches_run=0)

    @property
    def batches_run(self):
        return self.own.batches_run

    def training_step(self, batch, batch_idx):
        output = self.net(batch)
        self.own.batches_run += 1
        if self.each_step:
            self.each_step(self, output)
        loss = F.mse_loss(output, batch)
        if self.logger or self.batches_run <= 4:  # it is a third of a step
            self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        return self.net(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def make_batch(index):
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(index))


def batches(count, **options):
    return DataLoader(range(count), batch_size=None, collate_fn=make_batch, **options)


def make_trainer(*callbacks, **options):
    return L.Trainer(callbacks=list(callbacks), **{"accelerator": "cpu", "devices": 1, **QUIET, **options})


def fit(model, *callbacks, steps=100, epoch=None, validation=None, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, max_steps=steps, **options)
    length = epoch or steps * options.get("accumulate_grad_batches", 1)
    trainer.fit(model, batches(length), batches(validation) if validation else None, ckpt_path=ckpt_path)
    return trainer


def diagnose(model, *callbacks, steps=130, **options):
    """The guard after a fit of the model, or of a `Model` with that `each_step`."""
    guard = MemoryGuard(max_growth="12MiB")
    fit(model if isinstance(model, Model) else Model(model), *callbacks, guard, steps=steps, **options)
    return guard


def line_of(function, offset=1):
    """As `Diagnosis.location` has it."""
    name = Path(inspect.getfile(function)).name
    return f"{name}:{inspect.getsourcelines(function)[1] + offset} in {function.__name__}"


def block(mib, **options):
    return torch.ones(int(mib * MIB) // 4, **options)


def keep_a_block(model, output):
    model.kept.append(block(0.5))


class Archiving(Model):
    """Unlike `kept`, its list is shortened by no test's code. After so many steps, its entries weigh nothing."""

    def __init__(self, steps=math.inf):
        super().__init__()
        self.steps = steps
        self.archive = []

    def on_train_batch_end(self, *args):
        self.archive.append(block(0.5) if self.global_step < self.steps else None)


_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_last_leak = ctypes.c_void_p()  # each block begins with the address of the one before, where no census looks


def leak_natively(mib):
    size = max(int(mib * MIB), ctypes.sizeof(_last_leak))
    address = ctypes.memset(_libc.malloc(size), 1, size)
    ctypes.c_void_p.from_address(address).value, _last_leak.value = _last_leak.value, address


def free_native_leaks():
    """Or gigabytes of them would slow each later fork, and each reading of a worker."""
    while address := _last_leak.value:
        _last_leak.value = ctypes.c_void_p.from_address(address).value
        _libc.free(ctypes.c_void_p(address))


def leaking_backend(inner="eager", leak=lambda: leak_natively(0.5)):
    """A backend that calls `leak` on every call of a graph that `inner` compiled."""

    def leaky(graph, inputs):
        compiled = torch._dynamo.lookup_backend(inner)(graph, inputs)

        def run(*args):
            leak()
            return compiled(*args)

        return run

    return leaky


def kinds(guard):
    return [event.kind for event in guard.events]


def used_now():
    heap.trim()
    sensor = HostSensor()
    sensor.read(exact=True)
    sensor.close()
    return sensor.used


def load_log(folder):
    """What TensorBoard shows as the run of this folder."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # slow, and jobs need none

    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0, "images": 0}).Reload()


def scalars_of(run):
    return {tag: [(point.step, point.value) for point in run.Scalars(tag)] for tag in run.Tags()["scalars"]}


def curves(folder):
    return scalars_of(load_log(folder))


def texts(folder):
    log = load_log(folder)
    tags = [tag for tag in log.Tags()["tensors"] if tag.startswith("guard/events")]
    return [point.tensor_proto.string_val[0].decode() for tag in tags for point in log.Tensors(tag)]


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=tolerance)
