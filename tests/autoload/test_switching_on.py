import signal
import subprocess
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path

import pytest
import torch

from guardtrain import AutoCompile, MemoryGuard, MemoryMonitor
from guardtrain.integrations.lightning.hooks import SessionCallback
from tests.log.support import USED, report, report_json
from tests.processes import run_forked, run_python
from tests.training import QUIET, Model, batches, fit, keep_a_block, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
NAMESPACES = ["lightning.pytorch", "pytorch_lightning"]

UNEDITED = """
import pathlib, time
import pytorch_lightning as pl
import torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.history = torch.nn.Linear(4, 1), []

    def training_step(self, batch, batch_idx):
        self.history.append(torch.ones(2**18))
        if self.global_step == 200:
            pathlib.Path("stuck").touch()
            time.sleep(600)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

pl.Trainer(accelerator="cpu", max_epochs=100).fit(Model(), torch.utils.data.DataLoader(torch.ones(20, 4)))
"""

TWO_RANKS = """
import guardtrain, pathlib
from tests.training import Model, fit

class Guarded(Model):
    def configure_callbacks(self):
        return guardtrain.MemoryMonitor(dirpath="own")

for model in (Guarded(), Model()):
    trainer = fit(model, steps=3, epoch=6, devices=2, strategy="ddp")
    with open(f"rank{trainer.global_rank}.txt", "a") as file:
        print([type(each).__name__ for each in trainer.callbacks], file=file)
"""


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("GUARDTRAIN", "1")


def guards(trainer):
    return [each for each in trainer.callbacks if isinstance(each, SessionCallback)]


@pytest.mark.long
def test_an_unedited_script_that_is_killed_gives_a_report_that_names_the_holder():
    Path("train.py").write_text(UNEDITED)
    with (
        open("output.txt", "w") as output,
        subprocess.Popen([sys.executable, "train.py"], stdout=output, stderr=output) as job,
    ):
        try:
            # The last points must arrive though no further step comes to push them out.
            deadline = time.monotonic() + 300
            while not Path("stuck").exists() or report_json("lightning_logs")["last_step"] < 199:
                assert job.poll() is None and time.monotonic() < deadline, Path("output.txt").read_text()
                time.sleep(0.2)
        finally:
            job.send_signal(signal.SIGKILL)
    told = report_json("lightning_logs")
    assert (job.returncode, told["ended"], told["diagnoses"][0]["holder"]) == (-9, "unfinished", "model.history")
    assert told["curves"][USED]["last"] - told["curves"][USED]["first"] > 190
    status, text = report("lightning_logs", "--check")
    assert status == 1 and "model.history" in text and "train.py:12" in text


@pytest.mark.parametrize("value", [None, "", "0", " Off ", "false", "NO"])
def test_off_adds_nothing(value, monkeypatch):
    monkeypatch.delenv("GUARDTRAIN") if value is None else monkeypatch.setenv("GUARDTRAIN", value)
    assert make_trainer().callbacks == []


def test_unset_it_imports_nothing_more(monkeypatch):
    monkeypatch.delenv("GUARDTRAIN")
    program = """
import sys, importlib, typing
before = set(sys.modules)
from guardtrain.autoload.switch import from_environment
print(from_environment(), sorted(set(sys.modules) - before))
"""
    assert (
        run_python("-c", program).stdout == "[] ['guardtrain', 'guardtrain.autoload', 'guardtrain.autoload.switch']\n"
    )


@pytest.mark.parametrize("namespace", NAMESPACES)
@pytest.mark.parametrize("value", ["1", " True "])
def test_on_guards_either_namespace_even_without_a_logger(namespace, value, monkeypatch):
    monkeypatch.setenv("GUARDTRAIN", value)
    trainer = import_module(namespace).Trainer(max_steps=3, accelerator="cpu", **QUIET)
    trainer.fit(import_module(f"{namespace}.demos.boring_classes").BoringModel())
    assert [isinstance(each, MemoryGuard) for each in trainer.callbacks] == [True]
    assert report_json("guardtrain")["last_step"] == 2


@pytest.mark.parametrize("kind", [MemoryGuard, MemoryMonitor, lambda: AutoCompile(compile="eager")])
@pytest.mark.parametrize("place", ["trainer", "model", "appended later"])
def test_it_gives_way_to_the_scripts_own(kind, place, caplog):
    own, model = kind(), Model()
    trainer = make_trainer(*[own] * (place == "trainer"), max_steps=2)
    if place == "model":
        model.configure_callbacks = lambda: own
    if place == "appended later":
        trainer.validate(model, batches(1))
        trainer.callbacks.append(own)
    trainer.fit(model, batches(2))
    assert guards(trainer) == [own]
    assert f"has its own {type(own).__name__}" in caplog.text
    assert Path("guardtrain").exists() == (place == "appended later")


def test_a_list_of_callbacks_that_several_trainers_share_has_one_guard_each_time():
    shared = [import_module(NAMESPACES[0]).Callback()]  # Lightning appends to this very list
    for fold in range(3):
        trainer = import_module(NAMESPACES[0]).Trainer(
            callbacks=shared, max_steps=2, default_root_dir=f"{fold}", **QUIET
        )
        trainer.fit(Model(), batches(2))
        assert len(guards(trainer)) == 1 and len(report_json(fold)["parts"]) == 1


@pytest.mark.long
def test_every_rank_decides_alike():
    Path("train.py").write_text(TWO_RANKS)
    run_forked("train.py")
    assert Path("rank0.txt").read_text() == Path("rank1.txt").read_text() == "['MemoryMonitor']\n['AddedMemoryGuard']\n"
    assert report_json("guardtrain")["parts"][0]["world_size"] == 2


@pytest.mark.parametrize("first", ["switch", "own", "none"])
@pytest.mark.parametrize("second", ["switch", "own", "both", "none"])
def test_a_checkpoint_resumes_however_the_guard_comes_and_goes(first, second, monkeypatch):
    def run(way, **options):
        monkeypatch.setenv("GUARDTRAIN", "1" if way in ("switch", "both") else "0")
        return fit(Model(), *[MemoryGuard()] * (way in ("own", "both")), epoch=2, logger=True, **options)

    run(first, steps=2).save_checkpoint("last.ckpt")
    assert list(torch.load("last.ckpt", weights_only=True)["callbacks"]) == ["MemoryGuard"] * (first != "none")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert run(second, steps=4, ckpt_path="last.ckpt").global_step == 4
    if second != "none":
        assert report_json(".")["parts"][-1]["resumed"] == (first != "none")
        assert not any("Please add the following callbacks" in str(each.message) for each in caught)


def test_a_file_gives_the_options(monkeypatch):
    Path("my guard.yaml").write_text("compile: aot_eager\nfallback: []\nmax_growth: 12 MiB\ndirpath: here\n")
    monkeypatch.setenv("GUARDTRAIN", "my guard.yaml")
    (guard,) = guards(fit(Model(keep_a_block), steps=80, epoch=20))
    assert (guard.rung, report_json("here")["diagnoses"][0]["holder"]) == ("aot_eager", "model.kept")


def test_a_bad_value_stops_the_trainer_from_being_built(monkeypatch):
    monkeypatch.setenv("GUARDTRAIN", "2")
    with pytest.raises(ValueError, match=r"GUARDTRAIN='2': the file cannot be read .* Use 1, 0, or the path"):
        make_trainer()


@pytest.mark.parametrize("namespace", NAMESPACES)
@pytest.mark.parametrize("first_runs_first", [True, False])
def test_it_leaves_a_trainer_that_it_was_not_made_for(namespace, first_runs_first, monkeypatch):
    def make():
        return lightning.Trainer(callbacks=shared, max_steps=2, accelerator="cpu", **QUIET)

    def run(trainer):
        trainer.fit(import_module(f"{namespace}.demos.boring_classes").BoringModel())
        return len(guards(trainer))

    lightning = import_module(namespace)
    shared = [lightning.Callback()]  # Lightning appends to this very list
    first = make()
    monkeypatch.delenv("GUARDTRAIN")
    assert not first_runs_first or run(first) == 1
    assert (run(make()), run(first), len(shared)) == (0, 1, 1)
