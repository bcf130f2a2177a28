import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from guardtrain import AutoCompile, MemoryGuard, MemoryMonitor
from tests.processes import run_forked
from tests.training import Model, batches, curves, fit, keep_a_block, kinds, make_trainer, texts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
TAGS = {*(f"memory/host/{name}_mib" for name in ("used", "rss", "workers", "limit")), "compile/rung", "compile/graphs"}


def steps_of(curve):
    return [step for step, _ in curve]


@pytest.mark.parametrize("callback", [MemoryGuard, MemoryMonitor])
def test_every_step_has_a_point_on_the_axis_of_the_loss(callback):
    logger = TensorBoardLogger("logs")
    fit(
        Model(),
        callback(),
        steps=30,
        epoch=25,
        validation=2,
        accumulate_grad_batches=2,
        logger=logger,
        log_every_n_steps=10,
    )
    logged = curves(logger.log_dir)
    assert set(logged) >= TAGS
    assert steps_of(logged["memory/host/used_mib"]) == list(range(30))
    assert steps_of(logged["loss"]) == [9, 19, 29]
    assert not Path("guardtrain").exists()


def test_two_optimizers_do_not_double_the_axis():
    class Twice(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (self.net[0], self.net[3])]

    fit(Twice(), MemoryGuard(dirpath="log"), steps=20)
    assert steps_of(curves("log")["memory/host/used_mib"]) == list(range(10))


def test_a_leak_has_its_card_and_its_forecast_in_the_log():
    fit(Model(keep_a_block), MemoryGuard(max_growth="12MiB"), steps=120, epoch=20, logger=TensorBoardLogger("logs"))
    assert sum("is leaking" in text and "model.kept" in text for text in texts("logs/lightning_logs/version_0")) == 1
    assert curves("logs/lightning_logs/version_0")["memory/steps_left"][-1][1] > 0


def test_other_loggers_get_the_scalars_at_their_interval_and_the_guard_writes_its_own_file():
    logger = CSVLogger("logs")
    fit(Model(), MemoryGuard(), steps=20, logger=logger, log_every_n_steps=10)
    with open(Path(logger.log_dir, "guard_metrics.csv")) as file:
        assert [row["step"] for row in csv.DictReader(file) if row["tag"] == "memory/host/used_mib"] == ["9", "19"]
    assert steps_of(curves("guardtrain")["memory/host/used_mib"]) == list(range(20))


def test_without_a_logger_it_guards_and_writes_nothing(tmp_path):
    guard = MemoryGuard(max_growth="12MiB")
    fit(Model(keep_a_block), guard, steps=100)
    assert "leak" in kinds(guard)
    assert list(tmp_path.iterdir()) == []


def test_the_monitor_never_intervenes_and_pairs_with_auto_compile():
    monitor, compiler = MemoryMonitor(dirpath="log"), AutoCompile(compile="aot_eager")
    fit(Model(keep_a_block), monitor, compiler, steps=200)
    used = curves("log")["memory/host/used_mib"]
    assert used[-1][1] - used[5][1] > 40  # of 97 MiB, since some may fill holes that other tests left
    assert (monitor.events, compiler.events, compiler.rung) == ([], [], "aot_eager")


def test_a_test_after_the_fit_keeps_the_fits_curves_and_results():
    model, guard, logger = Model(keep_a_block), MemoryGuard(max_growth="12MiB"), TensorBoardLogger("logs")
    trainer = fit(model, guard, steps=100, logger=logger)
    results = (guard.events[:], guard.diagnoses[:])
    trainer.test(model, batches(3))
    logged = curves(logger.log_dir)
    assert (len(logged["memory/host/used_mib"]), len(logged["test/memory/host/used_mib"])) == (100, 3)
    assert (guard.events, guard.diagnoses) == results
    make_trainer(guard, max_steps=1).fit(Model(), batches(1))
    assert (guard.events, guard.diagnoses) == ([], [])


def test_the_card_starts_on_a_line_of_its_own_under_a_progress_bar():
    program = """
from lightning.pytorch.callbacks import TQDMProgressBar
from guardtrain import MemoryGuard
from tests.training import Model, fit, keep_a_block
import sys
sys.stderr = sys.stdout
fit(Model(keep_a_block), MemoryGuard(max_growth="12MiB"), TQDMProgressBar(), steps=100, enable_progress_bar=True)
"""
    lines = run_forked("-c", program).stdout.splitlines()
    assert sum(line.startswith("guardtrain: host memory") for line in lines) == 1
