"""Measure what a save of the program's state adds to a process with large data, and what it writes.

The dataset is a list of ten million tuples. The replay buffer is a deque of 1 GiB of small tensors, which the first
step fills. Linux only.
"""

import argparse
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

import lightning.pytorch as L
import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from guardtrain import MemoryGuard

MIB = 2**20
SAMPLES = 10_000_000
BUFFER_BYTES = 2**30
OWN = threading.local()  # which is none of the fit's state


def own_mib():
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / MIB


class Files(Dataset):
    def __init__(self):
        self.samples = [(f"images/{number}.png", number % 1000) for number in range(SAMPLES)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return torch.tensor([float(self.samples[index][1])])


class Agent(L.LightningModule):
    def __init__(self, item_bytes):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.item_bytes = item_bytes
        self.buffer = deque(maxlen=BUFFER_BYTES // item_bytes)

    def training_step(self, batch, batch_idx):
        while len(self.buffer) < self.buffer.maxlen:
            self.buffer.append(torch.ones(self.item_bytes // 4))
        return self.net(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-9)


class Watch(threading.Thread):
    """Notes the highest level of memory, until it is told that it is over."""

    def __init__(self):
        super().__init__()
        self.before = self.peak = own_mib()
        self.began = time.perf_counter()
        self.is_over = threading.Event()
        self.start()

    def run(self):
        while not self.is_over.wait(0.005):
            self.peak = max(self.peak, own_mib())


class SavesOnce(L.Callback):
    """Saves after the third step. The state is written before the next batch."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_start(self, trainer, module):
        OWN.began = time.perf_counter()

    def on_train_epoch_start(self, trainer, module):
        print(f"reading the program as the fit starts: {time.perf_counter() - OWN.began:.1f} s")

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            OWN.watch = Watch()
            trainer.save_checkpoint(self.folder / "own.ckpt")

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            watch = OWN.watch
            watch.is_over.set()
            watch.join()
            added = watch.peak - watch.before
            written = sum(path.stat().st_size for path in self.folder.rglob("*.rank0")) / MIB
            print(f"the save: {time.perf_counter() - watch.began:.1f} s, {written:,.0f} MiB written")
            print(f"it added {added:.0f} MiB to {watch.before:,.0f} MiB, which is {added / watch.before:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--item-kib", type=int, default=16, help="the size of each tensor in the buffer")
    item_bytes = 1024 * parser.parse_args().item_kib
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [SavesOnce(Path(folder)), MemoryGuard(resume=True, dirpath=folder)]
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = L.Trainer(max_steps=5, accelerator="cpu", callbacks=callbacks, enable_model_summary=False, **quiet)
        trainer.fit(Agent(item_bytes), DataLoader(Files(), batch_size=8))


if __name__ == "__main__":
    main()
