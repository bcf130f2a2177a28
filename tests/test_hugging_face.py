"""The example that fine-tunes a pretrained model, which it downloads."""

import pytest

from tests.log.support import report, report_json
from tests.processes import run_python
from tests.training import MIB, ROOT

pytestmark = pytest.mark.hub
EXAMPLE = ROOT / "examples/finetune_distilgpt2.py"


def test_the_guard_is_silent_when_healthy():
    done = run_python(EXAMPLE, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    told = report_json("lightning_logs")
    assert "guardtrain:" not in done.stdout + done.stderr
    assert (told["ended"], told["events"], told["last_step"]) == ("finished", [], 99)
    assert told["curves"]["memory/host/workers_mib"]["peak"] > 0


def test_a_heap_that_the_logits_fragment_is_trimmed_and_is_no_leak():
    """Whether this heap fragments is luck, and the guard has to be right either way. tests/jobs has one that does."""
    done = run_python(EXAMPLE)
    assert "guardtrain:" not in done.stdout + done.stderr
    told = report_json("lightning_logs")
    assert told["ended"] == "finished"
    events = {(event["kind"], event["diagnosis"]["cause"]) for event in told["events"]}
    assert events in (set(), {("growth", "allocator"), ("release", "allocator")})


def test_the_planted_leak_is_named():
    done = run_python(EXAMPLE, "--leak")
    assert "Held by:  model.predictions" in done.stdout + done.stderr
    diagnosis = report_json("lightning_logs")["diagnoses"][0]
    assert (diagnosis["cause"], diagnosis["holder"]) == ("retained_tensors", "model.predictions")
    assert diagnosis["location"].startswith("finetune_distilgpt2.py:")
    assert diagnosis["bytes_per_step"] == pytest.approx(9.2 * MIB, rel=0.1)
    assert report("lightning_logs", "--check")[0] == 1
