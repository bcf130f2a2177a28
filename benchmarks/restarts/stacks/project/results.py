"""The result of a project is all that it has logged below the working folder, and its test of the best checkpoint."""

import csv
from collections import defaultdict
from pathlib import Path

from common import FOLDER, digest, write
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

RUNS = FOLDER / "runs"


def users_files(pattern):
    """List the files below the working folder that match the pattern, except the guard's own."""
    paths = sorted(FOLDER.rglob(pattern))
    return [path for path in paths if not path.name.startswith(("by-guardtrain.", "guard_", "guard-"))]


def read_tables(paths):
    """Return the steps and values of every column, in the order in which they were written."""
    columns = defaultdict(list)
    for path in paths:
        for row in csv.DictReader(path.read_text().splitlines()):
            step = row.pop("step")
            for name, value in row.items():
                if value and not name.startswith("memory/"):
                    columns[name].append(f"{value} at step {step}")
    return columns


def read_events(paths):
    """Return the steps and values of every scalar, in the order in which they were written."""
    curves = defaultdict(list)
    for path in paths:
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value") and not value.tag.startswith("memory/"):
                    curves[value.tag].append(f"{value.simple_value} at step {event.step}")
    # Lightning writes this placeholder again whenever a stage starts, which changes no curve.
    curves["hp_metric"] = sorted(set(curves["hp_metric"]))
    return curves


def count_run_folders(paths):
    """Count the dated folders that hold any of these files. One with only a copy of the config is no run."""
    return len({path.relative_to(RUNS).parts[0] for path in paths if path.is_relative_to(RUNS)})


def test_and_write(trainer, model, datamodule):
    """Test the best checkpoint of a finished fit, and write the result."""
    last_weights = digest(model)
    best = trainer.checkpoint_callback.best_model_path
    test = trainer.test(model, datamodule=datamodule, ckpt_path=best, verbose=False)
    tables = users_files("metrics.csv")
    events = users_files("*tfevents*")
    checkpoints = users_files("*.ckpt")
    write(
        weights=last_weights,
        step=trainer.global_step,
        best=Path(best).name,
        test=test,
        checkpoints=[path.name for path in checkpoints],
        run_folders=count_run_folders([*tables, *events, *checkpoints]),
        csv_runs=len(tables),
        tensorboard_runs=len({path.parent for path in events}),
        csv=read_tables(tables),
        tensorboard=read_events(events),
    )
