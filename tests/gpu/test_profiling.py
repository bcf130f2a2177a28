import io
import json
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from guardtrain import profile_lines, trace
from guardtrain.cli import main
from tests.profiling.test_tracing import Checkpointed

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_traced_peak_is_near_the_allocators():
    # No biases: the kernel that sums their gradients takes scratch memory inside itself, which a trace does not see.
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(1024, 1024, bias=False), nn.GELU()))).cuda()
    inputs = torch.randn(4096, 1024, device="cuda")
    model(inputs).sum().backward()  # cuBLAS takes its workspaces, which no operator returns
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with trace(model) as traced:
        model(inputs).sum().backward()
    peak = traced.peak("cuda")
    assert peak.total - peak.parameters == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.01)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_is_attributed_on_the_devices_thread(reentrant):
    model = Checkpointed(reentrant).cuda()
    with trace(model) as traced:
        for _ in range(2):
            with torch.autocast("cuda"):
                loss = model(torch.randn(4, 8, device="cuda", requires_grad=True)).sum()
            loss.backward()
    made = [(each.module, each.dtype) for each in traced.allocations if each.op == "aten.tanh_backward"]
    assert made == [(f"blocks.{block}.1", torch.float16) for block in (3, 2, 1, 0)] * 2


def test_profile_lines_has_device_columns():
    stream = io.StringIO()

    @profile_lines(file=stream)
    def make():
        return torch.ones(2**20, device="cuda") + 1

    make()
    assert "device kept" in stream.getvalue()
    assert stream.getvalue().splitlines()[-2].split()[4:12] == ["0", "B", "0", "B", "8.00", "MiB", "4.00", "MiB"]


def test_compare_clears_cuda_graphs(capsys):
    main(["compare", f"{EXAMPLES}/compare_models.py:cnn", "--rungs", "eager,reduce-overhead", "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert [(row["error"], row["leaks"]) for row in rows] == [(None, False)] * 2
    inputs = runpy.run_path(str(EXAMPLES / "compare_models.py"))["cnn"]()[1]
    assert all(row["peak_mib"] > inputs.nbytes / 2**20 for row in rows)


def test_doctor_measures_the_context(capsys):
    main(["doctor"])
    output = capsys.readouterr().out
    assert torch.cuda.get_device_name(0) in output
    assert "iB on cuda:0" in output
