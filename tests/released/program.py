"""A program written against ed2cd36. It uses each public name, argument, flag, exit status, tag and JSON key of it.

It imports nothing else from this project. Mend the library when it fails, and never this file.
"""

import contextlib
import dataclasses
import io
import json
import os
from importlib.metadata import entry_points
from pathlib import Path

import lightning.pytorch as L
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import guardtrain
from guardtrain import (
    AutoCompile,
    Diagnosis,
    Event,
    Guard,
    MemoryGuard,
    MemoryLimitReached,
    MemoryMonitor,
    MemoryProfiler,
    latest_checkpoint,
    profile_lines,
    trace,
)

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
EVENT_KEYS = ["kind", "step", "rank", "message", "diagnosis", "checkpoint"]
DIAGNOSIS_KEYS = ["cause", "device", "holder", "location", "bytes_per_step", "steps_left", "advice"]
OPTIONS = {"compile": None, "fallback": None, "max_growth": "12MiB", "device_limit": "90%", "ignore": ["model.cache*"]}


class Model(L.LightningModule):
    def __init__(self, leaks=False):
        super().__init__()
        self.net, self.leaks, self.kept = torch.nn.Linear(4, 1), leaks, []

    def training_step(self, batch, batch_idx):
        if self.leaks:
            self.kept.append(torch.ones(2**18))
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(model, *callbacks, steps, ckpt_path=None):
    trainer = L.Trainer(accelerator="cpu", callbacks=list(callbacks), max_steps=steps, logger=False, **QUIET)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(20, 4)), ckpt_path=ckpt_path)
    return trainer


def command(*arguments):
    (script,) = entry_points(group="console_scripts", name="guardtrain")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            status = script.load()(list(arguments))
        except SystemExit as stop:
            status = stop.code
    return status, printed.getvalue()


def tags(folder):
    found = EventAccumulator(folder).Reload().Tags()
    return {*found["scalars"], *found["tensors"], *found["images"]}


def guard_a_trainer():
    seen = []
    guard = MemoryGuard(**OPTIONS, host_limit="90%", on_limit="warn", dirpath="leaky", on_event=seen.append)
    fit(Model(leaks=True), guard, steps=80)
    assert seen == guard.events and [event.kind for event in seen] == ["growth", "leak"]
    assert (guard.rung, guard.state_key) == ("eager", "MemoryGuard")
    assert {"format", "job", "saved", "verdict"} <= set(guard.state_dict())
    event, (top,) = seen[-1], guard.diagnoses
    assert isinstance(event, Event) and isinstance(top, Diagnosis)
    assert (top.cause, top.device, top.holder) == ("retained_tensors", "cpu", "model.kept")
    assert top.location.startswith("program.py:") and top.steps_left > 0 and top.advice
    assert Event(*(getattr(event, key) for key in EVENT_KEYS)).message == event.message
    assert Diagnosis(*(getattr(top, key) for key in DIAGNOSIS_KEYS)).bytes_per_step == top.bytes_per_step
    assert dataclasses.replace(event, rank=1).rank == 1
    host = {f"memory/host/{name}_mib" for name in ("used", "rss", "workers", "limit")}
    texts = {"guard/events/text_summary", "guard/at_a_glance", "guard/chart", "guard/record"}
    assert {*host, *texts, "memory/steps_left", "compile/rung", "compile/graphs"} <= tags("leaky")


def stop_and_resume():
    assert latest_checkpoint("saved", Path("elsewhere")) is None
    try:
        fit(Model(), MemoryGuard(host_limit="2MiB", on_limit="stop", dirpath="saved"), steps=5)
    except MemoryLimitReached as stop:
        assert isinstance(stop, RuntimeError) and stop.checkpoint == latest_checkpoint("saved")
    assert fit(Model(), MemoryGuard(), steps=3, ckpt_path=latest_checkpoint("saved")).global_step == 3
    assert len(list(Path("saved").glob("guard-step=*.ckpt"))) == 1


def use_the_other_callbacks():
    monitor, compiler = MemoryMonitor(dirpath="healthy"), AutoCompile(compile="aot_eager", fallback=["eager"])
    fit(Model(), monitor, compiler, steps=3)
    assert (monitor.events, monitor.diagnoses, compiler.rung) == ([], [], "aot_eager")
    assert compiler.state_key == "AutoCompile"
    fit(Model(), MemoryProfiler(steps=[1], dirpath="profile"), steps=3)
    assert any(tag.startswith("profile/by_module") for tag in tags("profile"))
    os.environ["GUARDTRAIN"] = "1"
    try:
        for namespace in ("lightning.pytorch", "pytorch_lightning"):
            (factory,) = entry_points(group=f"{namespace}.callbacks_factory", name="guardtrain")
            assert isinstance(factory.load()()[0], MemoryGuard)
    finally:
        del os.environ["GUARDTRAIN"]


def guard_a_loop():
    model, seen = torch.nn.Linear(4, 1), []
    options = {**OPTIONS, "host_limit": "2MiB", "on_limit": "stop", "dirpath": "loop", "on_event": seen.append}
    guard = Guard(model, save=lambda path: torch.save(model.state_dict(), path), total_steps=9, **options)
    with contextlib.suppress(MemoryLimitReached), guard:
        guard.epoch_end()
        guard.step()
    assert ([event.kind for event in guard.events], guard.diagnoses, guard.rung) == (["stop"], [], "eager")
    assert set(torch.load(seen[0].checkpoint)) == {"weight", "bias"}


def profile():
    model, listing = torch.nn.Sequential(torch.nn.Linear(4, 8)), io.StringIO()
    with trace(model) as traced:
        model(torch.ones(2, 4)).sum().backward()
    made = next(each for each in traced.allocations if each.module == "0")
    assert (made.phase, made.nbytes, tuple(made.shape), made.dtype) == ("forward", 64, (2, 8), torch.float32)
    assert made.op and str(made.device) == "cpu" and made.location.startswith("program.py:") and not made.alive
    assert all(str(traced.table(by=by)) for by in ("module", "op", "line"))

    @profile_lines(file=listing)
    def allocate():
        return torch.ones(2**18)

    assert allocate().numel() == 2**18 and "torch.ones(2**18)" in listing.getvalue()
    assert profile_lines(lambda: 3, file=listing)() == 3


def use_the_command():
    assert command("--version") == (0, f"guardtrain {guardtrain.__version__}\n")
    assert [command("report", folder, "--check")[0] for folder in ("healthy", "leaky", "missing")] == [0, 1, 2]
    status, printed = command("report", "leaky", "--json", "--html", "report.html")
    told = json.loads(printed)
    assert (status, told["format"]) == (0, 1) and "model.kept" in Path("report.html").read_text()
    assert {"run", "verdict", "ended", "error", "last_step", "notes"} <= set(told)
    assert {*EVENT_KEYS, "stage"} <= set(told["events"][0]) and set(EVENT_KEYS) <= set(told["leaks"][0])
    assert set(DIAGNOSIS_KEYS) <= set(told["diagnoses"][0])
    assert {"first", "last", "peak", "peak_step"} <= set(told["curves"]["memory/host/used_mib"])
    part_keys = {"folder", "job", "stage", "resumed", "world_size", "first_step", "last_step", "ended", "error"}
    assert part_keys <= set(told["parts"][0])
    # These two start processes that take seconds, so tests/cli runs them. Here their flags are held.
    for name, flags in {"compare": "--rungs --device --forward-only --json --timeout", "doctor": ""}.items():
        status, printed = command(name, "--help")
        assert status == 0 and all(flag in printed for flag in flags.split())


def main():
    for use in (guard_a_trainer, stop_and_resume, use_the_other_callbacks, guard_a_loop, profile, use_the_command):
        use()


if __name__ == "__main__":
    main()
