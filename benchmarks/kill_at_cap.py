"""Under a memory cap, is a leaking job's work saved, and is a job that fits left to finish?

A parent polls its child's unreclaimable memory every millisecond, and its peak RSS too, so that no spike slips
between polls, and kills it at the cap. The child knows the cap only as `host_limit`. Linux only.
"""

import argparse
import ctypes.util
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MIB = 2**20
CAP_MIB = 1280
MID_SAVE = "killed_in_mid_save"


class Outcome(NamedTuple):
    end: str
    steps: int
    saved: int
    used_share: float
    saves: int


def memory_of(pid: int | str) -> tuple[int, int]:
    """Unreclaimable memory now, and at its peak."""
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    anonymous, shared, files, peak = (
        1024 * int(status.get(key, 0)) for key in ("RssAnon", "RssShmem", "RssFile", "VmHWM")
    )
    return anonymous + shared, peak - files


def start(name: str, guarded: bool, folder: str, malloc: str | None = None) -> subprocess.Popen:
    command = [sys.executable, Path(__file__).resolve().with_name("capped_jobs.py"), name, str(CAP_MIB * guarded)]
    environment = {**os.environ, "LD_PRELOAD": malloc} if malloc else None
    with open(Path(folder, "errors"), "w") as errors:
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors)


def step_saved(folder: str) -> int:
    """Of the checkpoint that a restart would take, once all of it has loaded."""
    import torch

    from guardtrain import latest_checkpoint

    path = latest_checkpoint(folder)
    return torch.load(path, weights_only=True)["global_step"] if path else 0


def supervise(name: str, guarded: bool, malloc: str | None) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        child, ending, peak = start(name, guarded, folder, malloc), Path(folder, "end"), 0
        while child.poll() is None and peak <= CAP_MIB * MIB:
            reading = max(memory_of(child.pid))
            # Once the job has ended, its exit unmaps files, which would pass for a peak.
            peak = peak if ending.exists() else max(peak, reading)
            time.sleep(0.001)
        child.kill()
        child.wait()
        if peak <= CAP_MIB * MIB and not ending.exists():
            sys.exit(f"{name} failed: {Path(folder, 'errors').read_text()[-2000:]}")
        progress = [json.loads(line) for line in Path(folder, "progress").read_text().splitlines()]
        levels = [each["used"] for each in progress if "used" in each]
        return Outcome(
            "killed" if peak > CAP_MIB * MIB else ending.read_text(),
            len(levels) - 1,
            step_saved(folder),
            (levels[-1] - levels[0]) / (CAP_MIB * MIB - levels[0]),
            sum(each.get("event") == "checkpoint" for each in progress),
        )


def compare(name: str, is_doomed: bool, repeats: int, malloc: str | None) -> list[bool]:
    """Print a row for each guarded run, and say which ended as they should."""
    plain, passed = supervise(name, False, malloc), []
    if plain.end != ("killed" if is_doomed else "finished"):
        sys.exit(f"{name} is at fault: unguarded, it {plain.end}")
    for run in (supervise(name, True, malloc) for _ in range(repeats)):
        passed.append(run.saved >= 0.7 * plain.steps if is_doomed else run.end == "finished")
        kept = f", {run.saved / plain.steps:.0%} of its steps saved, {run.used_share:.0%} of the room used" * is_doomed
        print(f"{'ok  ' if passed[-1] else 'FAIL'} {name:32} {run.end}{kept}, {run.saves} safety saves", flush=True)
    return passed


def kill_in_mid_save(dice: random.Random) -> tuple[bool, bool]:
    """Whether the kill fell within the job's second save, and whether a checkpoint loads."""
    with tempfile.TemporaryDirectory() as folder:
        child, marks = start(MID_SAVE, True, folder), {}  # when each save's mark was first seen, and last
        while len(marks) < 2 and child.poll() is None:
            for mark in Path(folder).glob("guardtrain/*.unfinished"):
                marks[mark] = (marks.get(mark, [time.monotonic()])[0], time.monotonic())
            time.sleep(0.001)
        began, ended = next(iter(marks.values()))
        time.sleep(dice.uniform(0, ended - began))
        child.kill()
        child.wait()
        return any(Path(folder).glob("guardtrain/*.unfinished")), step_saved(folder) > 0


def main() -> int:
    from capped_jobs import DOOMED, FITTING

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the jobs whose name contains one of these")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kills", type=int, default=50, help=f"for {MID_SAVE}")
    parser.add_argument("--malloc", choices=["jemalloc", "tcmalloc_minimal"])
    args = parser.parse_args()
    malloc = args.malloc and (ctypes.util.find_library(args.malloc) or parser.error(f"{args.malloc} is not installed"))
    chosen = [each for each in (*DOOMED, *FITTING, MID_SAVE) if any(part in each for part in args.names or [""])]
    if not chosen:
        parser.error(f"no job's name contains {' or '.join(args.names)}")
    results = {
        title: [ok for name in chosen if name in jobs for ok in compare(name, jobs is DOOMED, args.repeats, malloc)]
        for title, jobs in (("doomed jobs saved", DOOMED), ("fitting jobs finished", FITTING))
    }
    dice, kills = random.Random(0), []
    while MID_SAVE in chosen and sum(is_within for is_within, _ in kills) < args.kills:
        kills.append(kill_in_mid_save(dice))
    results["kills in a save that left a checkpoint"] = [loads for is_within, loads in kills if is_within or not loads]
    print("; ".join(f"{title}: {sum(passed)} of {len(passed)}" for title, passed in results.items() if passed))
    return 0 if all(map(all, results.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
