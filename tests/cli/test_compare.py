import dataclasses
import json
import runpy
import sys
import tempfile
from collections import UserDict
from pathlib import Path

import psutil
import pytest
import torch

from guardtrain.cli import main
from guardtrain.cli.child import ChildFailed, call_in_child
from guardtrain.cli.compare import command as compare
from guardtrain.cli.compare import measure_rung
from guardtrain.cli.compare.table import RungResult, render
from guardtrain.cli.compare.workload import load, moved, tensors_within
from guardtrain.cli.errors import CommandError
from tests.installed import need_module
from tests.processes import run_forked

EXAMPLES = Path(__file__).parents[2] / "examples"
LEAKY = (EXAMPLES / "compare_leaky_backend.py").read_text()
FAULTY_BACKENDS = """
import os, signal
print("noise that must stay out of the JSON")

@register_backend
def broken(graph, inputs):
    raise ValueError("no kernel for this")

@register_backend
def crashing(graph, inputs):
    os.kill(os.getpid(), signal.SIGKILL)
"""
LIGHTNING = """
import {namespace} as L
from torch.utils.data import DataLoader

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.kept, self.outputs = build()[0], [], []

    def training_step(self, batch, batch_idx):
        loss = self.net(batch.pop("x")).square().mean()
        self.log("loss", loss, batch_size=4)
        if not torch.is_grad_enabled():
            self.kept.append(torch.ones(32 * 1024))
        self.outputs.append(torch.ones(16 * 1024))
        return loss

    def on_train_epoch_end(self):
        self.outputs.clear()

    on_validation_epoch_end = on_train_epoch_end

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {{"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}}

def lit():
    return Model(), DataLoader([{{"x": torch.randn(64)}}] * 12, batch_size=4)
"""


@pytest.fixture(autouse=True)
def undo_what_loading_a_file_does(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))


def call_in_fork(function, arguments, **options):
    """As `call_in_child`, without the seconds that importing torch takes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_text(json.dumps([function, arguments]))
        run_forked("-c", f"from guardtrain.cli.child import serve; serve({folder!r})")
        reply = json.loads(Path(folder, "reply").read_text())
    if "error" in reply:
        raise ChildFailed(reply["error"])
    return reply["value"]


@pytest.fixture(autouse=True)
def fork_where_possible(monkeypatch):
    """The eager rung and the one that crashes are still measured in a real child."""

    def call(function, arguments, **options):
        is_real = arguments.get("rung") in ("eager", "crashing")
        return (call_in_child if is_real else call_in_fork)(function, arguments, **options)

    monkeypatch.setattr(compare, "call_in_child", call)


def write(text, name="compared.py"):
    Path(name).write_text(text)
    return str(Path(name).absolute())


def returning(value):
    return write(f"import torch\nfrom torch import nn\ndef build():\n    return {value}\n")


@pytest.mark.long
def test_a_leak_a_failure_and_a_crash_are_each_a_row(capsys):
    path = write(LEAKY + FAULTY_BACKENDS)
    assert main(["compare", f"{path}:build", "--rungs", "aot_eager, leaky,broken,crashing", "--json"]) == 0
    output = capsys.readouterr()
    sound, leaky, broken, crashing = json.loads(output.out)
    assert list(sound) == ["rung", "compile_seconds", "step_ms", "peak_mib", "growth_kib_per_step", "leaks", "error"]
    assert (sound["rung"], sound["leaks"], sound["error"]) == ("aot_eager", False, None)
    assert min(sound["compile_seconds"], sound["step_ms"], sound["peak_mib"]) > 0
    assert leaky["leaks"]
    assert leaky["growth_kib_per_step"] == pytest.approx(256, rel=0.02)
    assert (broken["error"], broken["leaks"]) == ("ValueError: no kernel for this", None)
    assert crashing["error"].startswith("crashed with SIGKILL")
    assert "/4 [" in output.err


@pytest.mark.long
def test_the_example_gives_a_table_and_a_line_to_paste(capsys):
    assert main(["compare", f"{EXAMPLES}/compare_models.py:cnn", "--rungs", "eager", "--forward-only"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:2] + lines[1].split()[-2:] == ["eager", "0.0", "no", "-"]
    assert lines[-1].strip() == "MemoryGuard()"


def test_the_example_resnet_never_shrinks_its_image():
    model, inputs = runpy.run_path(str(EXAMPLES / "compare_models.py"))["resnet"]()
    assert model[:-2](inputs).shape[2:] == inputs.shape[2:]


@pytest.mark.slow
def test_default_rungs_are_the_modes_what_works_and_what_the_file_registers():
    request = {"path": write(LEAKY + FAULTY_BACKENDS), "function": "build", "rungs": None, "device": "cpu"}
    rungs = call_in_fork("guardtrain.cli.compare.measure_rung:plan", request)["rungs"]
    modes = ["inductor", "inductor:reduce-overhead", "inductor:max-autotune"]
    assert rungs == ["eager", *modes, "aot_eager", "broken", "crashing", "leaky"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("namespace", "rung", "forward_only", "kib"),
    [("lightning.pytorch", "leaky", False, 256), ("pytorch_lightning", "eager", True, 128)],
)
def test_a_lightning_module_runs_in_its_own_trainer(namespace, rung, forward_only, kib):
    need_module(namespace)
    path = write(LEAKY + LIGHTNING.format(namespace=namespace))
    request = {"path": path, "function": "lit", "rung": rung, "device": "cpu", "forward_only": forward_only}
    result = call_in_fork("guardtrain.cli.compare.measure_rung:measure", request)
    assert result["leaks"]
    assert result["growth_bytes_per_step"] == pytest.approx(kib * 1024, rel=0.05)


@pytest.mark.slow
def test_a_rung_out_of_time_is_a_row(capsys):
    assert main(["compare", f"{EXAMPLES}/compare_models.py:cnn", "--rungs", "eager", "--timeout", "0.01"]) == 0
    assert "eager failed: timed out after 0.01 s" in capsys.readouterr().out


@pytest.mark.slow
def test_a_child_that_hangs_is_ended_with_all_that_it_started(tmp_path):
    source = "import subprocess, pathlib\ndef hang():\n    child = subprocess.Popen(['sleep', '600'])\n"
    write(source + "    pathlib.Path('pid').write_text(str(child.pid))\n    child.wait()\n", "hanging.py")
    sys.path.insert(0, str(tmp_path))
    started = []

    def interrupt_once_started():
        if Path("pid").exists():
            started.append(psutil.Process(int(Path("pid").read_text())))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call_in_child("hanging:hang", {}, timeout_seconds=300, on_wait=interrupt_once_started)
    _, left = psutil.wait_procs(started, timeout=2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


@pytest.mark.slow
def test_a_child_that_exits_gives_its_last_words(tmp_path):
    write("import os\ndef leave():\n    os.write(2, b'first\\nlast\\n')\n    os._exit(3)\n", "leaving.py")
    sys.path.insert(0, str(tmp_path))
    with pytest.raises(ChildFailed, match=r"exit status 3; its last output was: last$"):
        call_in_child("leaving:leave", {}, timeout_seconds=300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compared.py"], "'compared.py' does not name a function"),
        (["missing.py:build"], "there is no file 'missing.py'"),
        (["compared.py:build", "--rungs", " ,"], "names no compile setting"),
        (["compared.py:build", "--timeout", "nan"], "--timeout=nan is not a time limit"),
        (["compared.py:build"], "compared.py:build returned a value of type int. Return (module, example_inputs)"),
    ],
)
def test_a_mistake_is_a_one_line_error(arguments, message, capsys):
    returning("3")
    assert main(["compare", *arguments]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ("nn.ReLU()", {}, "returned a value of type ReLU"),
        ("nn.ReLU(), 'text'", {}, r"returned \(ReLU, str\), whose inputs hold no tensor"),
        ("1 / 0", {}, "failed at line 4 with ZeroDivisionError"),
        ("None", {"function": "make"}, "has no function 'make'. It has: build"),
        ("None", {"device": "tpu"}, "--device='tpu' is not a device of this machine. Use cpu"),
        ("nn.ReLU(), torch.ones(1)", {"rungs": ["aot_egaer"]}, "Did you mean 'aot_eager'"),
        ("torch.compile(nn.ReLU(), backend='eager'), torch.ones(1)", {}, "compiled already"),
    ],
)
def test_the_plan_names_what_is_wrong(value, options, message):
    with pytest.raises(CommandError, match=message):
        measure_rung.plan(
            **{"path": returning(value), "function": "build", "rungs": ["eager"], "device": None, **options}
        )


@pytest.mark.parametrize(
    ("inputs", "count", "names"),
    [("X", 1, []), ("(X, X)", 2, []), ("{'input1': X, 'input2': X}", 0, ["input1", "input2"]), ("{'image': X}", 1, [])],
)
def test_example_inputs_become_forwards_arguments(inputs, count, names):
    workload = load(returning(f"nn.Bilinear(1, 1, 1), {inputs.replace('X', 'torch.ones(1)')}"), "build")
    assert (len(workload.args), list(workload.kwargs)) == (count, names)


def test_inputs_are_moved_as_leaves():
    (result,) = moved(({"x": [torch.ones(1, requires_grad=True) * 2], "n": 3},), torch.device("meta"))
    (tensor,) = result["x"]
    assert (result["n"], tensor.is_meta, tensor.is_leaf, tensor.requires_grad) == (3, True, True, True)


def test_tensors_are_found_and_moved_in_a_frozen_dataclass_and_in_any_mapping():
    batch = dataclasses.make_dataclass("Batch", ["x"], frozen=True)(torch.ones(1))
    inputs = moved([batch, UserDict(x=torch.ones(1))], torch.device("meta"))
    assert [tensor.is_meta for tensor in tensors_within(inputs)] == [True, True]


def row(name, step_ms, growth=0.0):
    return RungResult(name, 0.0 if name == "eager" else 10.0, step_ms, 300.0, growth, growth > 0)


@pytest.mark.parametrize(
    ("rows", "advice", "last_line"),
    [
        ([row("eager", 10), row("a", 8), row("b", 5, 256)], "pays off after 5,000 steps", 'MemoryGuard(compile="a")'),
        ([row("eager", 10), row("a", 9.9)], "Compiling does not pay off", "MemoryGuard()"),
        ([row("eager", 10, 64), row("a", 8, 65), row("b", 5, 320)], "leaks in eager too", 'MemoryGuard(compile="a")'),
        ([row("a", 8), row("b", 9)], "a is the fastest without a leak", 'MemoryGuard(compile="a")'),
        ([row("a", 8, 256)], "a leaks 256 KiB a step", "Every setting that ran leaks."),
        ([RungResult("a", error="\x1b[2Jgone")], "a failed: \\x1b[2Jgone", "No compile setting ran."),
    ],
)
def test_the_advice_is_the_fastest_rung_that_adds_no_leak(rows, advice, last_line):
    text = render(rows, "eager")
    assert advice in text
    assert text.splitlines()[-1].strip().startswith(last_line)
