"""The ready files in configs/, through LightningCLI and through GUARDTRAIN."""

import os
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from guardtrain import MemoryGuard, MemoryMonitor, latest_checkpoint
from tests.log.support import report_json
from tests.training import ROOT, Model, fit, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
CONFIGS = ROOT / "configs"
FOR_CLI = sorted(path.stem for path in CONFIGS.glob("*.yaml") if path.stem != "guard")
SHORT = ["--trainer.max_steps=3", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def namespace(request):
    return request.param


@pytest.fixture(autouse=True)
def without_lasting_effects(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    environment = dict(os.environ)
    yield
    torch.use_deterministic_algorithms(False)
    os.environ.clear()
    os.environ.update(environment)


def run_cli(namespace, *arguments, run=True):
    demos = import_module(f"{namespace}.demos.boring_classes")
    cli = import_module(f"{namespace}.cli").LightningCLI
    return cli(demos.DemoModel, demos.BoringDataModule, args=[*["fit"] * run, *map(str, arguments), *SHORT], run=run)


def guard_of(trainer):
    (guard,) = [each for each in trainer.callbacks if isinstance(each, (MemoryGuard, MemoryMonitor))]
    return guard


@pytest.mark.parametrize("name", FOR_CLI)
def test_each_config_runs_and_keeps_the_users_callbacks(name, namespace):
    Path("mine.yaml").write_text("trainer:\n  callbacks:\n    - class_path: LearningRateMonitor\n")
    trainer = run_cli(namespace, "--config", "mine.yaml", "--config", CONFIGS / f"{name}.yaml").trainer
    guard = guard_of(trainer)
    assert "LearningRateMonitor" in [type(each).__name__ for each in trainer.callbacks]
    assert isinstance(guard, MemoryMonitor) == (name == "monitor_only")
    assert guard.rung == ("inductor" if name == "compile_with_fallback" else "eager")
    assert torch.are_deterministic_algorithms_enabled() == (name == "deterministic_debugging")
    assert (report_json(".")["ended"], guard.events) == ("finished", [])


def test_the_debugging_config_repeats_a_run():
    first, second = (run_cli("lightning.pytorch", "-c", CONFIGS / "deterministic_debugging.yaml") for _ in range(2))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert not torch.backends.cudnn.benchmark


def test_the_config_that_the_cli_saves_runs_again_and_suits_the_switch(namespace, monkeypatch):
    first = run_cli(namespace, "-c", CONFIGS / "long_job.yaml").trainer
    saved = Path(first.log_dir, "config.yaml")
    assert guard_of(run_cli(namespace, "-c", saved).trainer)._options == guard_of(first)._options
    monkeypatch.setenv("GUARDTRAIN", str(saved))
    assert guard_of(fit(Model(), steps=1))._options == guard_of(first)._options


@pytest.mark.parametrize("rung", ['"True"', "TRUE", "Default"])
def test_the_cli_takes_a_config_as_people_save_it(namespace, rung):
    plain = CONFIGS / "compile_with_fallback.yaml"
    typed = plain.read_text().replace("compile: default", f"compile: {rung}").replace("1GiB", '"1073741824"')
    Path("saved.yaml").write_bytes(typed.replace("aot_eager", "AOT_Eager").replace("\n", "\r\n").encode("utf-8-sig"))
    one, other = (
        guard_of(run_cli(namespace, "-c", each, run=False).trainer)._options for each in (plain, "saved.yaml")
    )
    assert one == other


@pytest.mark.parametrize(("text", "spill"), [("false", False), ('"False"', False), ("/some/folder", "/some/folder")])
def test_the_cli_takes_spill_as_a_flag_or_a_folder(text, spill):
    guard = f"{{class_path: guardtrain.MemoryGuard, init_args: {{spill: {text}}}}}"
    Path("spill.yaml").write_text(f"trainer: {{callbacks: [{guard}]}}")
    flags = ["--trainer.callbacks+=guardtrain.MemoryGuard", f"--trainer.callbacks.spill={spill}"]
    for arguments in (["-c", "spill.yaml"], flags):
        assert guard_of(run_cli("lightning.pytorch", *arguments, run=False).trainer)._options.spill == spill


def test_the_cli_names_an_unknown_key(namespace, capsys):
    Path("typo.yaml").write_text((CONFIGS / "long_job.yaml").read_text().replace("max_growth", "max_grwoth"))
    with pytest.raises(SystemExit):
        run_cli(namespace, "-c", "typo.yaml")
    assert "max_grwoth" in capsys.readouterr().err


def test_the_cli_takes_options_on_the_command_line_and_a_site_callback(namespace, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "callbacks")
    monkeypatch.setenv("GUARDTRAIN", "1")
    flags = ["--trainer.callbacks+=guardtrain.MemoryGuard", "--trainer.callbacks.on_event=slurm_requeue.RequeueOnStop"]
    options = guard_of(run_cli(namespace, *flags, "--trainer.callbacks.max_growth=1GiB").trainer)._options
    assert (options.max_growth.amount, type(options.on_event).__name__) == (2**30, "RequeueOnStop")


@pytest.mark.parametrize("name", [*FOR_CLI, "guard"])
def test_each_config_suits_the_switch_which_names_what_it_leaves_out(name, monkeypatch, caplog):
    monkeypatch.setenv("GUARDTRAIN", str(CONFIGS / f"{name}.yaml"))
    assert isinstance(guard_of(fit(Model(), steps=2)), MemoryMonitor) == (name == "monitor_only")
    assert report_json(".")["ended"] == "finished"
    left_out = {"long_job": "ModelCheckpoint", "deterministic_debugging": "seed_everything, trainer.deterministic"}
    assert f"and not {left_out[name]}" in caplog.text if name in left_out else "and not" not in caplog.text


def test_the_example_runs_the_long_job_to_a_checkpoint(monkeypatch):
    script = str(ROOT / "examples/lightning_cli.py")
    every_step = "--trainer.callbacks.every_n_train_steps=1"
    monkeypatch.setattr(sys, "argv", [script, "fit", "--config", str(CONFIGS / "long_job.yaml"), every_step, *SHORT])
    runpy.run_path(script, run_name="__main__")
    assert "step=3" in latest_checkpoint("checkpoints")


def test_the_manuals_config_files_work(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "callbacks")
    page = (ROOT / "docs/reference/configuration.md").read_text()
    flat, for_cli = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    Path("cli.yaml").write_text(for_cli)
    assert guard_of(run_cli("lightning.pytorch", "-c", "cli.yaml").trainer)._options.on_event.max_restarts == 3
    Path("guard.yaml").write_text(flat)
    monkeypatch.setenv("GUARDTRAIN", "guard.yaml")
    assert guard_of(make_trainer()).rung == "inductor:max-autotune"
