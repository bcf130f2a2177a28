"""A Trainer on real gloo processes."""

from functools import partial
from pathlib import Path

import pytest
import torch

from guardtrain import latest_checkpoint
from tests import launchers
from tests.launchers import ENV, JOBS, seen_by, two_nodes
from tests.processes import run_forked
from tests.report.tab.support import lines_of, view_of
from tests.training import Model, curves, fit, texts

pytestmark = pytest.mark.slow

JOB = "two_ranks.py"
torchrun = partial(launchers.torchrun, JOB)
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < (2, 7), reason="FSDP2 of torch 2.6 does not run on a CPU")


@pytest.mark.long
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
    ranks = lines_of(view_of("logs"), "host ranks")
    assert list(ranks) == ["rank 1", "rank 0"] and max(ranks["rank 1"].values()) > own + 40
    assert max(ranks["rank 1"]) == 99 and "on rank 1" in view_of("logs")["cells"]["Verdict"]
    assert max(lines_of(view_of("logs"), "host stack")["model.kept"].values()) > 40
    assert "model.kept" not in lines_of(view_of("logs", rank=0), "host stack")
    (tmp_path / "whole").mkdir()
    monkeypatch.chdir(tmp_path / "whole")
    torchrun("whole")
    torch.testing.assert_close(torch.load("weights.pt"), torch.load(tmp_path / "weights.pt"), rtol=0, atol=0)


@pytest.mark.long
def test_ranks_change_rung_together():
    torchrun("compile")
    assert [seen_by(rank)["rung"] for rank in (0, 1)] == ["aot_eager", "aot_eager"]
    assert ["fallback", 1] in seen_by(0)["events"]


@pytest.mark.long
def test_a_part_that_leaks_on_one_rank_steps_down_on_all():
    torchrun("parts")
    assert [seen_by(rank)["rungs"] for rank in (0, 1)] == [{"net.0": "user", "net.3": "aot_eager"}] * 2


@pytest.mark.long
@needs_fsdp2
def test_fsdp2_stops_with_a_sharded_checkpoint():
    torchrun("fsdp")
    assert [seen_by(rank)["error"] for rank in (0, 1)] == ["MemoryLimitReached"] * 2
    assert seen_by(0)["holders"] == ["model.kept"]
    newest = Path(latest_checkpoint("saved"))
    assert str(newest) == seen_by(1)["checkpoint"]
    shard = newest / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert latest_checkpoint("saved") != str(newest)


@pytest.mark.long
def test_after_ddp_spawn_the_parent_has_the_events():
    run_forked(JOBS / JOB, "spawn", env=ENV)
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


def test_a_rank_whose_vote_fails_hangs_nobody_and_saves_and_stops_alone_at_its_limit():
    assert torchrun("unheard", check=False).returncode != 0
    assert seen_by(1)["error"] == "MemoryLimitReached"
    assert torch.load(seen_by(1)["checkpoint"])["global_step"] == seen_by(1)["step"]
    logged = texts("logs/version_0")
    assert any("**stop**" in text and "model.kept" in text for text in logged)
    assert any("cannot agree, since the guard failed on rank 1" in text for text in logged)


@pytest.mark.long
def test_two_nodes_save_and_stop_together_where_no_other_gloo_group_could_connect():
    two_nodes(JOB, "nodes")
    first, second = seen_by(0), seen_by(1)
    assert (first["error"], first["holders"]) == ("MemoryLimitReached", ["model.kept"])
    assert all(first[key] == second[key] for key in ("error", "step", "checkpoint", "holders"))
    assert torch.load(first["checkpoint"])["global_step"] == first["step"]
    assert ["leak", 1] in first["events"] and "notice" not in [kind for kind, _ in first["events"]]


def test_a_logger_and_a_progress_bar_on_rank_0_alone_hang_no_stage():
    torchrun("unlike")
    assert [seen_by(rank)["events"] for rank in (0, 1)] == [[], []]
    assert len(curves("logs/version_0")["memory/host/used_mib"]) == seen_by(1)["step"] == 25


def test_ranks_that_would_resume_from_different_steps_all_refuse_before_a_step():
    fit(Model(), steps=2).save_checkpoint("node0/own.ckpt")
    torchrun("own_folders")
    for rank in (0, 1):
        assert seen_by(rank)["error"] == "ValueError" and not Path(f"steps{rank}.txt").exists()
        assert "rank 0 from step 2 (" in seen_by(rank)["message"]
        assert "rank 1 from no checkpoint" in seen_by(rank)["message"]


def test_rank_0_reckons_with_all_of_a_split_optimizers_state():
    torchrun("zero")
    assert seen_by(0)["foreseen"] == pytest.approx(Path(seen_by(0)["checkpoint"]).stat().st_size, rel=0.05)


@needs_fsdp2
def test_a_sharded_strategy_with_a_url_is_told_at_the_start_and_writes_no_stray_folder():
    torchrun("fsdp_url")
    assert seen_by(0)["events"][0] == ["notice", 0] and "cannot save to a URL" in seen_by(0)["first_message"]
    assert (seen_by(0)["error"], seen_by(0)["checkpoint"]) == ("MemoryLimitReached", None)
    assert not Path("memory:").exists()


@pytest.mark.long
@needs_fsdp2
def test_a_sharded_save_that_fails_on_one_rank_still_ends_in_a_stop_and_leaves_nothing():
    torchrun("fsdp_full_disk")
    assert [(seen_by(rank)["error"], seen_by(rank)["checkpoint"]) for rank in (0, 1)] == [
        ("MemoryLimitReached", None)
    ] * 2
    assert "No space left" in seen_by(0)["message"] and not list(Path("saved").glob("*.ckpt*"))
