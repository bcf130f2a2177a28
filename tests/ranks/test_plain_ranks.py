"""`Guard` on real gloo processes that differ, die, or share a limit."""

import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from guardtrain import latest_checkpoint
from guardtrain.common.sizes import GIB, MIB
from tests.launchers import no_launcher, seen_by
from tests.training import texts

pytestmark = pytest.mark.slow

run = partial(no_launcher, "plain_ranks.py")


@pytest.mark.long
def test_healthy_steps_have_no_collective_and_few_requests_and_leave_no_keys():
    run("healthy", env={"SLURM_MEM_PER_NODE": "8192"})
    for seen in map(seen_by, (0, 1)):
        assert seen["told"] == [] and seen["keys"][0] == seen["keys"][1]
        assert 0 < seen["asked"] < 400 / 4


def test_uneven_inputs_finish_in_silence():
    run("uneven")
    assert [seen_by(rank)["told"] for rank in (0, 1)] == [[], []]


def test_a_rank_that_leaks_after_another_has_run_out_of_inputs_says_so_and_saves_alone():
    run("uneven_and_leaking")
    told = seen_by(1)["told"]
    assert any("cannot agree" in text and "uneven inputs" in text for _, _, text in told)
    assert told[-1][0] == "stop" and latest_checkpoint("guardtrain") in told[-1][2]
    assert set(torch.load(latest_checkpoint("guardtrain"))) == {"weight", "bias"}
    assert sum("**stop**" in text for text in texts("guardtrain")) == 1


def test_once_they_have_parted_rank_0_saves_for_a_rank_that_leaks_though_its_save_ends_in_a_barrier():
    run("uneven_epochs_and_a_save_on_rank_0")
    saved = [text for kind, _, text in seen_by(0)["told"] if kind == "checkpoint"]
    assert "on rank 1" in saved[-1] and latest_checkpoint("guardtrain") in saved[-1]
    assert set(torch.load(latest_checkpoint("guardtrain"))) == {"weight", "bias"}
    assert any("cannot agree" in text for _, _, text in seen_by(1)["told"]) and seen_by(1)["told"][-1][0] == "stop"


def test_a_rank_that_cannot_wait_for_the_next_meeting_saves_alone_and_clears_up_if_the_job_finishes():
    run("sudden_leak")
    assert ["checkpoint", 1] in [each[:2] for each in seen_by(0)["told"]] and seen_by(1)["error"] is None
    assert latest_checkpoint("guardtrain") is None


def test_a_guard_on_one_rank_alone_says_so_and_hangs_nobody():
    run("guard_on_one")
    ((kind, _, text),) = seen_by(0)["told"]
    assert (kind, seen_by(0)["error"]) == ("notice", None) and "only 1 of 2 have a guard" in text


def test_when_a_rank_is_killed_the_other_fails_in_the_jobs_own_collective_and_never_waits():
    assert [each.returncode for each in run("killed_in_a_step", check=False)] == [0, -signal.SIGKILL]
    assert seen_by(0) == {"error": "RuntimeError", "checkpoint": None, "told": [], "pauses": []}


def test_nor_does_it_wait_for_one_that_is_killed_in_a_save_whose_file_is_kept():
    assert [each.returncode for each in run("killed_in_a_save", check=False)] == [0, -signal.SIGKILL]
    assert seen_by(0)["error"] and not list(Path("guardtrain").glob("*.unfinished"))
    assert set(torch.load(latest_checkpoint("guardtrain"))) == {"weight", "bias"}


def test_a_save_that_fails_on_one_rank_before_a_collective_hangs_nobody_and_they_still_stop_together():
    run("full_disk_before_collectives")
    assert seen_by(0)["checkpoint"] == seen_by(1)["checkpoint"] == latest_checkpoint("guardtrain") is not None
    told = " ".join(text for _, _, text in seen_by(1)["told"])
    assert "on rank 1, OSError" in told and "passing events" in told and "cannot agree" not in told


def test_a_nodes_ranks_count_themselves_and_share_slurms_limit_by_what_each_uses():
    run("under_slurm", env={"SLURM_MEM_PER_NODE": "4096"})
    seen = [seen_by(rank) for rank in (0, 1)]
    assert seen[0]["used"] > seen[1]["used"] + 150 * MIB
    for each, other in zip(seen, reversed(seen), strict=True):
        assert each["sharers"] == 2 and each["others"] == pytest.approx(other["used"], abs=30 * MIB)
        assert each["room"] == pytest.approx(4 * GIB - seen[0]["used"] - seen[1]["used"], abs=30 * MIB)


def test_a_rank_that_writes_nothing_keeps_room_only_for_a_writer_in_its_own_cgroup():
    run("in_cgroups")
    needs = [[round(seen_by(rank)[name]["needs"] / MIB) for rank in (0, 1)] for name in ("apart", "shared")]
    assert needs == [[40, 0], [40, 40]]
    assert seen_by(0)["apart"]["kinds"] == ["checkpoint"]
