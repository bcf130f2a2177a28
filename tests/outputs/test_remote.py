"""A log at a URL, on fsspec's file system in memory."""

import threading

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.summary.writer import event_file_writer

from guardtrain import MemoryGuard
from guardtrain.outputs import tensorboard
from tests.outputs.support import USED
from tests.training import Model, curves, fit

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


def test_the_curve_goes_in_a_few_appends_and_never_takes_the_lock_that_the_users_logging_needs(tmp_path, monkeypatch):
    opened, flushed_by, writer = [], set(), event_file_writer._AsyncWriter
    open_file, flush = MemoryFileSystem._open, writer.flush
    monkeypatch.setattr(MemoryFileSystem, "_open", lambda *a, **k: opened.append(k.get("mode")) or open_file(*a, **k))
    monkeypatch.setattr(writer, "flush", lambda self: flushed_by.add(threading.current_thread().name) or flush(self))
    monkeypatch.setattr(tensorboard, "_REMOTE_SECONDS", 10**6)
    monkeypatch.setattr("guardtrain.outputs.background_writer.ROUND_SECONDS", 0.01)
    monkeypatch.setattr("guardtrain.outputs.background_writer.PATIENCE_SECONDS", 600)
    fit(Model(), MemoryGuard(), steps=150, logger=TensorBoardLogger(f"memory://{tmp_path.name}", name="", version=0))
    assert "guardtrain-log" not in flushed_by and 0 < opened.count("ab") < 20
    MemoryFileSystem().get(f"/{tmp_path.name}/version_0", "copy", recursive=True)
    logged = curves("copy")
    assert [step for step, _ in logged[USED]] == list(range(150)) and len(logged["loss"]) == 3
