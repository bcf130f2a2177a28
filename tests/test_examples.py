"""The examples of the guard itself, as a user would run them."""

import re

import pytest

from tests.processes import run_forked
from tests.training import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_the_demo_meets_recompiles_and_goes_on_with_dynamic_shapes():
    output = run_forked(ROOT / "examples/demo.py").stdout
    assert "Finished 260 steps on 'aot_eager'" in output
    assert re.search(r"fallback .* with dynamic shapes.* keeps recompiling", output)
    assert "tensorboard --logdir runs" in output


def test_the_plain_loop_names_its_own_variable():
    assert "held by: train.features" in run_forked(ROOT / "examples/plain_loop.py").stdout


@pytest.mark.long
def test_the_long_job_is_stopped_and_still_finishes():
    launch = [
        "-m",
        "torch.distributed.run",
        "--start-method=fork",
        "--run-path",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--max-restarts=5",
    ]
    done = run_forked(*launch, ROOT / "examples/long_job.py", "--epochs=3", env={"MASTER_ADDR": "127.0.0.1"})
    assert "MemoryLimitReached" in done.stderr
    assert "finished at step 300" in done.stdout
