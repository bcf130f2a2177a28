"""The guard's files at a URL, on a file system in memory that cannot append, as GCS cannot."""

import csv
import io

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from guardtrain import MemoryGuard
from guardtrain.log.write import csv_table, writers
from guardtrain.log.write import run_log as tensorboard
from tests.log.support import USED, read_summary, report_json
from tests.training import Model, curves, fit, keep_a_block

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


@pytest.fixture
def uploads(monkeypatch):
    """The paths of the guard's files, once for each time that one is written."""
    written, open_file = [], MemoryFileSystem._open

    def open_without_appending(system, path, mode="rb", *args, **kwargs):
        if "guard" in path.rpartition("/")[2] and mode != "rb":
            written.append(path)
            mode = "wb"
        return open_file(system, path, mode, *args, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "_open", open_without_appending)
    monkeypatch.setattr("guardtrain.log.write.background_writer.PATIENCE_SECONDS", 600)
    for module in (tensorboard, csv_table):
        monkeypatch.setattr(module, "UPLOAD_SECONDS", 10**6)
    return written


@pytest.fixture
def bucket(uploads):
    yield "memory://bucket"
    MemoryFileSystem().rm("/bucket", recursive=True)


def downloaded_curves(url):
    MemoryFileSystem().get(url, "copy", recursive=True)
    return curves("copy")


def rows_of(url):
    with fsspec.open(url, "rb") as file:
        return list(csv.DictReader(io.StringIO(file.read().decode())))


def test_the_whole_curve_goes_in_a_few_uploads(bucket, uploads, monkeypatch):
    monkeypatch.setattr("guardtrain.log.write.background_writer.ROUND_SECONDS", 0.01)
    fit(Model(), MemoryGuard(), steps=150, logger=TensorBoardLogger(bucket, name="", version=0))
    logged = downloaded_curves(f"{bucket}/version_0")
    assert [step for step, _ in logged[USED]] == list(range(150)) and len(logged["loss"]) == 3
    assert 0 < len(uploads) < 20
    assert report_json(bucket)["run"].endswith("bucket/version_0")


def test_a_long_log_goes_on_in_new_files_and_is_still_one_run(bucket, uploads, monkeypatch):
    monkeypatch.setattr(writers, "_LARGEST_UPLOAD", 2000)

    def write_the_log(model, output):
        guard._session._events.log.flush()

    fit(Model(write_the_log), guard := MemoryGuard(dirpath=bucket), steps=100)
    assert len(set(uploads)) > 3
    (stage,) = read_summary(bucket).stages
    assert stage.ended == "finished"
    assert [step for step, _ in stage.series.curves[USED].points] == list(range(100))
    assert [step for step, _ in downloaded_curves(bucket)[USED]] == list(range(100))


def test_the_csv_files_keep_every_row_of_every_fit(bucket, uploads):
    logger, events = CSVLogger(bucket, name="", version=0), []
    for _ in range(2):
        guard = MemoryGuard(max_growth="12MiB", dirpath="log")
        fit(Model(keep_a_block), guard, steps=80, epoch=20, logger=logger, log_every_n_steps=10)
        events += [event.kind for event in guard.events]
    assert [row["kind"] for row in rows_of(f"{logger.log_dir}/guard_events.csv")] == events and len(events) > 2
    steps = [int(row["step"]) for row in rows_of(f"{logger.log_dir}/guard_metrics.csv") if row["tag"] == USED]
    assert steps == 2 * list(range(9, 80, 10))
    assert sum(path.endswith("guard_metrics.csv") for path in uploads) == 4  # each fit's first rows, and its end
