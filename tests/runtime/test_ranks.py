"""Real gloo processes, on 127.0.0.1."""

import json
import socket
from pathlib import Path

import pytest
import torch

from guardtrain import latest_checkpoint
from tests.processes import run_forked
from tests.training import ROOT, curves, texts

JOB = ROOT / "tests/jobs/two_ranks.py"
ENV = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def torchrun(mode, *flags, check=True):
    if not hasattr(torch.distributed.Store, "list_keys"):
        ENV["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"], flags = "1", (*flags, "--standalone")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}", "--local-addr=127.0.0.1"]
    # Forked, a rank does not have to import Lightning again.
    launch = ["-m", "torch.distributed.run", "--start-method=fork", "--run-path", "--nproc-per-node=2"]
    return run_forked(*launch, *place, *flags, JOB, mode, env=ENV, check=check)


def seen_by(rank):
    return json.loads(Path(f"rank{rank}.json").read_text())


def test_restarts_carry_a_job_with_one_leaking_rank_to_the_uninterrupted_weights(tmp_path, monkeypatch):
    done = torchrun("restart", "--max-restarts=6")
    expected = [f"{epoch} {batch}" for epoch in range(4) for batch in range(50)]
    assert [Path(f"steps{rank}.txt").read_text().splitlines() for rank in (0, 1)] == [expected, expected]
    assert "guardtrain [rank 1]: host memory is leaking" in done.stderr
    assert set(Path("on_event0.txt").read_text().split()) == {"checkpoint", "stop"}
    assert {"leak", "stop"} <= set(Path("on_event1.txt").read_text().split())
    assert any("rank 1" in text and "model.kept" in text for text in texts("logs/version_0"))
    logged = curves("logs/version_0")
    assert [step for step, _ in logged["memory/host/used_mib"]] == list(range(100))
    worst, own = (max(value for _, value in logged[f"memory/host/{tag}_mib"]) for tag in ("used_worst_rank", "used"))
    assert worst > own + 40
    (tmp_path / "whole").mkdir()
    monkeypatch.chdir(tmp_path / "whole")
    torchrun("whole")
    torch.testing.assert_close(torch.load("weights.pt"), torch.load(tmp_path / "weights.pt"), rtol=0, atol=0)


def test_ranks_change_rung_together():
    torchrun("compile")
    assert [seen_by(rank)["rung"] for rank in (0, 1)] == ["aot_eager", "aot_eager"]
    assert ["fallback", 1] in seen_by(0)["events"]


@pytest.mark.skipif(torch.__version__ < (2, 7), reason="FSDP2 of torch 2.6 does not run on a CPU")
def test_fsdp2_stops_with_a_sharded_checkpoint():
    torchrun("fsdp")
    assert [seen_by(rank)["error"] for rank in (0, 1)] == ["MemoryLimitReached"] * 2
    assert seen_by(0)["holders"] == ["model.kept"]
    assert Path(latest_checkpoint("saved")).is_dir()


def test_after_ddp_spawn_the_parent_has_the_events():
    run_forked(JOB, "spawn", env=ENV)
    seen = seen_by(0)
    assert (seen["error"], seen["holders"]) == ("ProcessRaisedException", ["model.kept"])
    assert ["leak", 1] in seen["events"]
    assert [kind for kind, _ in seen["events"]].count("stop") == 1


def test_a_rank_whose_allocation_fails_saves_alone_and_logs_its_own_last_event():
    assert torchrun("raise", check=False).returncode != 0
    assert any("**oom**" in text and "rank 1" in text for text in texts("logs/version_0"))
    assert torch.load(latest_checkpoint("saved"))["global_step"] == 5


def test_it_does_not_save_where_a_hook_would_wait_for_the_other_ranks():
    assert torchrun("raise_and_wait", check=False).returncode != 0
    assert any("would wait for the other ranks" in text for text in texts("logs/version_0"))
    assert not list(Path("saved").glob("*.ckpt*"))


def test_a_rank_that_a_validation_run_fills_saves_and_stops_alone():
    assert torchrun("validation", check=False).returncode != 0
    assert seen_by(1)["error"] == "MemoryLimitReached"
    assert torch.load(latest_checkpoint("saved"))["global_step"] == 25


def test_a_rank_whose_vote_fails_hangs_nobody_and_still_stops_at_its_limit():
    assert torchrun("unheard", check=False).returncode != 0
    assert seen_by(1)["error"] == "MemoryLimitReached" and latest_checkpoint("saved") is None
    assert any("can no longer save together" in text and "model.kept" in text for text in texts("logs/version_0"))
