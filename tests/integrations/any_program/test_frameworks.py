"""Unedited programs with transformers.Trainer and with Accelerate, under `guardtrain run`."""

import functools
import re
import sys

import pytest

from tests.integrations.any_program.test_watching import leaks_in
from tests.launchers import ENV, JOBS, free_port
from tests.log.support import read_summary, report, report_json
from tests.processes import run_python

pytestmark = pytest.mark.hub

RUN = ["-m", "guardtrain", "run", "--", sys.executable]
STEADY_HEAP = {**ENV, "MALLOC_MMAP_THRESHOLD_": "65536"}


def fine_tune(leak):
    return [JOBS / "hugging_face_trainer.py", leak]


def two_ranks(leak):
    """`--multi_gpu` has Accelerate launch through torchrun. The script itself asks for the CPU."""
    place = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", *place]
    return [*launch, JOBS / "accelerate_loop.py", leak]


def weights_in(done):
    return re.findall(r"weights (\w{64})", done.stdout)


@functools.cache
def bare_weights(program):
    weights = weights_in(run_python(*program("none"), env=STEADY_HEAP))
    assert weights
    return weights


@pytest.mark.parametrize(("program", "epochs"), [(fine_tune, [39, 79]), (two_ranks, [79, 159])])
def test_a_healthy_program_is_silent(program, epochs):
    done = run_python(*RUN, *program("none"), env=STEADY_HEAP)
    assert re.findall(r"guardtrain[^:\n]*: (\w+ \w+)", done.stderr) == ["monitoring the", "the command"]
    assert weights_in(done) == bare_weights(program)
    assert report("guardtrain", "--check")[0] == 0 and report_json("guardtrain")["ended"] == "finished"
    assert read_summary("guardtrain").decisive.series.epochs == epochs


@pytest.mark.parametrize(
    ("leak", "holder", "line"),
    [
        ("trainer", "main.trainer.predictions", "self.predictions.append("),
        ("model", "main.model.seen", "model.seen.append("),
        ("callback", "main.trainer.callback_handler.callbacks[1].weights", "self.weights.append("),
    ],
)
def test_a_leak_in_a_fine_tune_is_named(leak, holder, line):
    done = run_python(*RUN, *fine_tune(leak), env=STEADY_HEAP)
    ((found, text),) = leaks_in(report_json("guardtrain"))
    assert found == holder and text.startswith(line) and f"Held by:  {holder}" in done.stderr
    assert weights_in(done) == bare_weights(fine_tune)


def test_a_leak_on_two_ranks_is_named_by_each():
    done = run_python(*RUN, *two_ranks("leak"), env=STEADY_HEAP)
    assert leaks_in(report_json("guardtrain")) == [("main.samples", "samples.append(output.detach().repeat(4096, 1))")]
    assert all(f"guardtrain [rank {rank}]: host memory is leaking" in done.stderr for rank in (0, 1))
    assert set(read_summary("guardtrain").by_rank("host")) == {0, 1}
    assert weights_in(done) == bare_weights(two_ranks)
