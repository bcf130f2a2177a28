import io
import runpy
from importlib import import_module
from pathlib import Path

import pytest
import torch
from markdown import markdown
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from guardtrain import MemoryProfiler
from guardtrain.common.faults import Feature
from guardtrain.patching import lookup
from guardtrain.patching.table import Row
from tests.installed import need_module

EXAMPLES = Path(__file__).parents[2] / "examples"
Block = runpy.run_path(str(EXAMPLES / "trace_block.py"))["Block"]


def fit(profiler, *, namespace="lightning.pytorch", net=None, fail_at=None, **options):
    lightning = import_module(namespace)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net or Block()

        def training_step(self, batch, batch_idx):
            loss = self.net(batch).sum()
            if batch_idx == fail_at:
                raise MemoryError
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logger = lightning.loggers.TensorBoardLogger("logs", name="", version="")
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"logger": logger, "max_epochs": 1, "accelerator": "cpu", **quiet, **options}
    lightning.Trainer(callbacks=[profiler], **options).fit(Model(), DataLoader(torch.randn(6, 100)))


def read_log(folder):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0, "images": 0}).Reload()


def texts(folder, tag):
    events = read_log(folder).Tensors(f"profile/{tag}/text_summary")
    return {event.step: event.tensor_proto.string_val[0].decode() for event in events}


def cells(table):
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:])
    return {row[0]: [int(cell.replace(",", "")) for cell in row[1:]] for row in rows}


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_the_chosen_steps_are_logged_with_the_reference_figures(namespace):
    need_module(namespace)
    fit(MemoryProfiler(steps=[3, 0]), namespace=namespace)
    tables = texts("logs", "by_module")
    assert list(tables) == [0, 3]
    assert cells(tables[0])["net.fc.2"][:3] == [1024, 131_584, 2 * 131_072 + 4]
    assert cells(tables[3])["net.fc.2"][:3] == [1024, 131_584, 0]
    assert cells(texts("logs", "summary")[3])["optimizer state"] == [569_356, 569_356]
    assert cells(texts("logs", "by_op")[3])["aten.sum"][0] == 4  # the loss belongs to forward
    assert "trace&#95;block.py:" in texts("logs", "by_line")[3]
    assert len(list(Path("logs").glob("events.*"))) == 1


def test_the_chart_is_an_image_with_a_bar_for_each_module():
    fit(MemoryProfiler(steps=1))
    (event,) = read_log("logs").Images("profile/modules")
    image = Image.open(io.BytesIO(event.encoded_image_string))
    first_pixels = [image.getpixel((330, y)) != (255, 255, 255) for y in range(30, image.height)]
    bars = "".join("#" if is_drawn else " " for is_drawn in first_pixels).split()
    assert (event.step, len(bars)) == (1, len(cells(texts("logs", "by_module")[1])))


def test_a_step_is_all_of_its_accumulated_batches():
    fit(MemoryProfiler(steps=range(1, 10**12)), accumulate_grad_batches=2)
    tables = texts("logs", "by_module")
    assert {step: cells(table)["net.norm"][0] for step, table in tables.items()} == {1: 816, 2: 816}


@pytest.mark.slow
@pytest.mark.parametrize(("dirpath", "folder"), [(None, "root/guardtrain/profile"), (Path("mine"), "mine")])
def test_without_a_tensorboard_logger_it_writes_its_own_log(dirpath, folder):
    fit(MemoryProfiler(steps=[1, 2], dirpath=dirpath), logger=False, default_root_dir="root")
    assert list(texts(folder, "by_module")) == [1, 2]


@pytest.mark.slow
def test_a_compiled_model_is_eager_for_the_traced_step_only():
    torch.compiler.reset()
    calls, net = [], Block()
    net.compile(backend=lambda graph, inputs: lambda *args: calls.append(1) or graph(*args))
    fit(MemoryProfiler(steps=2), net=net)
    assert len(calls) == 5
    assert cells(texts("logs", "by_module")[2])["net.fc.3"][:2] == [2048, 1024]


def test_a_step_that_fails_is_logged_and_tracing_ends():
    with pytest.raises(MemoryError):
        fit(MemoryProfiler(steps=1), fail_at=1)
    assert cells(texts("logs", "by_module")[1])["net.fc.3"][:2] == [2048, 0]
    assert torch._C._len_torch_dispatch_stack() == 0


def test_module_names_stay_text():
    net = nn.Sequential()
    net.add_module("__a__|<b>", nn.Linear(100, 2))
    fit(MemoryProfiler(steps=0), net=net)
    html = markdown(texts("logs", "by_module")[0], extensions=["tables"])
    assert "<b>" not in html
    assert "<strong>" not in html
    assert ">net.&#95;&#95;a&#95;&#95;&#124;&#60;b&#62;</td>" in html


def test_steps_that_never_come_are_reported():
    with pytest.warns(UserWarning, match=r"traced nothing.*steps=\[50\]"):
        fit(MemoryProfiler(steps=50))


@pytest.mark.parametrize("steps", [[], range(0), range(-1, 2), -1, [1, 2.5], "3", True, None])
def test_bad_steps_are_refused(steps):
    with pytest.raises(ValueError, match="whole numbers from 0 up"):
        MemoryProfiler(steps=steps)


def test_a_bad_dirpath_is_refused():
    with pytest.raises(ValueError, match="dirpath=3 is not a path"):
        MemoryProfiler(steps=0, dirpath=3)


def test_the_example():
    runpy.run_path(str(EXAMPLES / "profile_steps.py"), run_name="__main__")
    assert list(texts("lightning_logs/version_0", "by_module")) == [0, 5]


def test_with_a_private_name_missing_it_warns_once_and_the_job_runs(monkeypatch):
    monkeypatch.delenv("GUARDTRAIN_STRICT")
    monkeypatch.setattr(lookup, "TABLE", (Row("torch.nn:Module", "", (Feature.TRACING,), reads="_moved"),))
    with pytest.warns(UserWarning, match=r"is off for this run.*no torch\.nn\.Module\._moved") as caught:
        fit(MemoryProfiler(steps=0, dirpath="profile"))
    assert not [warning for warning in caught if "traced nothing" in str(warning.message)]
    assert not Path("profile").exists()
