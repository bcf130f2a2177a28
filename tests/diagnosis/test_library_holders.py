"""Each row of the table, against the real library: the leak gets the row's advice, and following it ends the leak."""

import itertools
import logging
import tarfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from queue import Queue

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch.ao.quantization import RecordingObserver
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from guardtrain import MemoryGuard
from guardtrain.diagnosis.advice.library_holders import ROWS
from tests.training import MIB, Model, batches, block, diagnose, kinds, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit", "usual_file_limit")]


def predictions(is_mended):
    model, guard = Model(), MemoryGuard(max_growth="12MiB")
    model.predict_step = lambda *_: block(0.5)
    make_trainer(guard).predict(model, batches(130), return_predictions=not is_mended)
    return guard


def async_checkpoints(is_mended):
    class SlowDisk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            is_over.wait()

    model, is_over = Model(), threading.Event()
    model.register_buffer("table", block(0.5))
    model.on_train_end = is_over.set
    saving = ModelCheckpoint(every_n_train_steps=100 if is_mended else 1, save_top_k=-1)
    try:
        return diagnose(model, saving, plugins=[AsyncCheckpointIO(SlowDisk())], enable_checkpointing=True)
    finally:
        is_over.set()


def executor(is_mended):
    def submits(model, output):
        future = model.uploads.submit(lambda content: is_mended or is_over.wait(), block(0.5))
        if is_mended:
            future.result()

    model, is_over = Model(submits), threading.Event()
    with ThreadPoolExecutor(1) as model.uploads:
        try:
            return diagnose(model)
        finally:
            is_over.set()


def executor_map(is_mended):
    def load(index):
        may_load.acquire()
        loaded.release()
        return block(0.25)

    def stream(pool):
        window = 1 if is_mended else 10**3
        for start in range(0, 10**3, window):
            yield from pool.map(load, range(start, start + window))

    may_load, loaded = threading.Semaphore(0), threading.Semaphore(0)
    with ThreadPoolExecutor(1) as pool:
        return read_slower_than_loaded(stream(pool), may_load, loaded, is_mended)


def imap(is_mended):
    def load(index):
        may_load.acquire()
        loaded.release()
        return block(0.25)

    def stream(pool):
        window = 1 if is_mended else 10**3
        for start in range(0, 10**3, window):
            yield from pool.imap(load, range(start, start + window))

    may_load, loaded = threading.Semaphore(0), threading.Semaphore(0)
    with ThreadPool(1) as pool:
        return read_slower_than_loaded(stream(pool), may_load, loaded, is_mended)


def read_slower_than_loaded(samples, may_load, loaded, is_mended):
    """Each step lets the pool load three samples, if it has been given that many, and reads one."""

    def reads(model, output):
        may_load.release(3)
        next(model.samples)
        for _ in range(1 if is_mended else 3):
            loaded.acquire()

    model = Model(reads)
    model.samples = samples
    try:
        return diagnose(model, steps=200)
    finally:
        may_load.release(10**3)
        samples.close()


def queue(is_mended):
    def uploads(model, output):
        model.outbox.put(block(0.5))
        if is_mended:
            model.outbox.get()

    model = Model(uploads)
    model.outbox = Queue(maxsize=4 if is_mended else 0)
    return diagnose(model)


def summary_writers(is_mended):
    model = Model(lambda model, _: model.writer.add_scalars("loss", {"x" if is_mended else f"{model.global_step}": 1}))
    with SummaryWriter("scalars") as model.writer:
        return diagnose(model, steps=300)


def sparse_momentum(is_mended):
    model = Model()
    model.table = torch.nn.Embedding(1024, 256, sparse=True)
    model.training_step = lambda *_: model.table(torch.randint(1024, (512,))).square().mean()
    model.configure_optimizers = lambda: torch.optim.SGD(model.table.parameters(), momentum=0 if is_mended else 0.9)
    return diagnose(model)


def optimizer_state(is_mended):
    class Reclustering(Model):
        def on_train_batch_start(self, *args):
            optimizer = self.trainer.optimizers[0]
            if is_mended:
                optimizer.state.pop(self.head, None)
            self.head = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(block(0.125))

        def training_step(self, *args):
            return self.head.sum()

    model = Reclustering()
    model.head = torch.nn.Parameter(block(0.125))
    guard = diagnose(model)
    assert is_mended or guard.diagnoses[0].bytes_per_step > MIB / 4
    return guard


def csv_logger(is_mended):
    row = {f"class_{index}": 0.5 for index in range(4000)}
    model = Model(lambda model, _: model.logger.log_metrics(row, model.global_step))
    logger = CSVLogger("csv", flush_logs_every_n_steps=10 if is_mended else 10**6)
    return diagnose(model, steps=250, logger=logger, log_every_n_steps=10**6)  # the Trainer's own logging flushes too


def tar_members(is_mended):
    def reads(model, output):
        model.shard.next()
        if is_mended:
            model.shard.members = []

    with tarfile.open("shard.tar.gz", "w:gz", compresslevel=1) as shard:
        for _ in range(130):
            shard.addfile(tarfile.TarInfo("x" * (MIB // 2)))
    with tarfile.open("shard.tar.gz") as (model := Model(reads)).shard:
        return diagnose(model)


def figures(is_mended):
    from matplotlib import pyplot as plt

    def plots(model, output):
        figure = plt.figure()
        figure.figimage(np.ones((256, 256)))
        if is_mended:
            plt.close(figure)

    plt.switch_backend("agg")
    try:
        with plt.rc_context({"figure.max_open_warning": 0}):
            return diagnose(plots, steps=200)
    finally:
        plt.close("all")


def artists(is_mended):
    from matplotlib.figure import Figure

    def plots(model, output):
        if is_mended and model.global_step % 8 == 0:
            model.axes.clear()
        model.axes.imshow(np.ones((256, 256)))

    model = Model(plots)
    model.axes = Figure().add_subplot()
    return diagnose(model)


def loggers(is_mended):
    try:
        return diagnose(lambda model, _: logging.getLogger(f"run_{0 if is_mended else model.global_step}".ljust(MIB)))
    finally:
        for name in [each for each in logging.root.manager.loggerDict if each.startswith("run_")]:
            del logging.root.manager.loggerDict[name]


def cycle(is_mended):
    def forever(loader):
        while True:
            yield from loader

    model, loader = (
        Model(lambda model, _: next(model.unlabelled)),
        DataLoader(range(10**5), None, collate_fn=lambda _: block(0.5)),
    )
    model.unlabelled = (forever if is_mended else itertools.cycle)(loader)
    return diagnose(model)


def cache(is_mended):
    model = Model(lambda model, output: model.mask_for(output.detach()))
    model.mask_for = lru_cache(4 if is_mended else None)(lambda output: block(0.5))
    return diagnose(model)


def hooks(is_mended):
    def registers(model, output):
        mask = block(0.5)
        handle = model.net.register_forward_hook(lambda *_: None if mask is not None else 0)
        if is_mended:
            handle.remove()

    return diagnose(registers)


def threads(is_mended):
    def starts(model, output):
        (thread := threading.Thread(target=int if is_mended else is_over.wait)).start()
        started.add(thread)
        if is_mended:
            thread.join()

    is_over, started = threading.Event(), weakref.WeakSet()
    try:
        return diagnose(starts, steps=300)
    finally:
        is_over.set()
        for thread in list(started):
            thread.join()


@pytest.mark.long
@pytest.mark.parametrize("row", ROWS)
def test_the_leak_gets_the_rows_advice(row):
    guard = globals()[row.replace(" ", "_")](is_mended=False)
    assert "leak" in kinds(guard)
    assert ROWS[row].advice in [each.advice for each in guard.diagnoses]


def test_a_list_that_the_user_has_put_on_a_stock_module_is_not_the_librarys():
    model = Model()
    model.net[0].seen = []
    model.net[0].register_forward_hook(lambda layer, *_: layer.seen.append(block(0.5)))
    top = diagnose(model).diagnoses[0]
    assert top.holder.startswith("model.net[0].seen") and top.advice.startswith("clear ")


def test_a_list_that_a_librarys_module_keeps_is_the_librarys():
    model = Model(lambda model, _: model.recorder(block(0.5)))
    model.recorder = RecordingObserver()
    assert diagnose(model).diagnoses[0].advice.startswith("torch.RecordingObserver keeps this data internally")


@pytest.mark.libraries
@pytest.mark.parametrize("row", ROWS)
def test_following_the_advice_ends_it(row):
    assert "leak" not in kinds(globals()[row.replace(" ", "_")](is_mended=True))
