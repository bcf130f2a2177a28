"""Is stopped at once, with a checkpoint of 100 MiB. It prints what the save added to its peak, and the step saved."""

import os
import sys
from pathlib import Path

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from benchmarks.kill_at_cap import memory_of
from guardtrain import MemoryGuard, MemoryLimitReached
from tests.training import MIB, Model, block, fit


class Upload(AbstractBufferedFile):
    """Buffers as the files of s3fs and gcsfs do."""

    def _upload_chunk(self, final=False):
        with open(self.path, "ab") as file:
            file.write(self.buffer.getbuffer())


class Bucket(LocalFileSystem):
    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("bucket://"))

    def _open(self, path, mode="rb", block_size=None, **options):
        return Upload(self, path, mode, block_size or 50 * MIB) if mode == "wb" else super()._open(path, mode)


class Annotating(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint({**checkpoint, "note": "the user's"}, path)


class Measured(Model):
    def on_save_checkpoint(self, checkpoint):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.before = memory_of("self")[0]


def main(way):
    def measure(event):
        print(memory_of("self")[1] - model.before)

    fsspec.register_implementation("bucket", Bucket)
    model = Measured()
    model.register_buffer("table", block(100))
    plugins = {"async": [AsyncCheckpointIO()], "own": [Annotating()], "own_async": [AsyncCheckpointIO(Annotating())]}
    folder = f"bucket://{os.getcwd()}" if way == "url" else "."
    try:
        fit(model, MemoryGuard(host_limit="2MiB", dirpath=folder, on_event=measure), plugins=plugins.get(way))
    except MemoryLimitReached as stop:
        saved = torch.load(stop.checkpoint.removeprefix("bucket://"))
        print(saved["global_step"], "note" in saved)


if __name__ == "__main__":
    main(sys.argv[1])
