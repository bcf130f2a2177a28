"""How fast is a spill, and does a job that keeps ten times its room finish under a cap? Linux only.

python -m benchmarks.spill [speed] [cap]
"""

import contextlib
import ctypes.util
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.kill_at_cap import MIB, memory_of

KIB = 1024
ROOM_MIB = 200
TIMES_THE_ROOM = 10
SPILLS = 16
SPILL_MIB = 256


def make(kind: str, size: int):
    import numpy as np
    import torch

    if kind == "array":
        return np.ones(size // 4, np.float32)
    return torch.ones(size // 4).numpy() if kind == "lent" else torch.ones(size // 4)


def seconds_to_write(folder: str, content: bytes, *, sync: bool) -> float:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        began = time.perf_counter()
        file.write(content)
        if sync:
            os.fdatasync(file.fileno())
        return time.perf_counter() - began


def speed(kind: str, size: int) -> None:
    """Spill the same amount again and again, each time beside a plain write of as many bytes."""
    from guardtrain.spill.disk import find_disk
    from tests.spill.support import Keeper, moved_by, spill, spill_files

    folder = find_disk(None).folder
    keeper = Keeper()
    mib = min(SPILL_MIB, size // 64)  # at most 16,384 objects a spill
    content = os.urandom(MIB) * mib
    rates = {"spill": [], "synced": [], "cached": []}
    for _ in range(SPILLS):
        keeper.kept += [make(kind, size) for _ in range(mib * MIB // size)]
        outcome = spill(keeper, folder)
        assert moved_by(outcome) == mib * MIB
        rates["spill"].append(mib / outcome.seconds)
        rates["synced"].append(mib / seconds_to_write(folder, content, sync=True))
        rates["cached"].append(mib / seconds_to_write(folder, content, sync=False))
    spilling, synced, cached = map(statistics.median, rates.values())
    first, last = (statistics.median(part) for part in (rates["spill"][:4], rates["spill"][-4:]))
    print(
        f"{kind:6} {size // KIB:5} KiB: {spilling:4.0f} MiB/s (first {first:4.0f}, last {last:4.0f}), "
        f"{spilling / synced:.2f} of a synced write, {spilling / cached:.2f} of a write to the page cache; "
        f"{SPILLS * mib:,} MiB in {len(spill_files(folder)):,} mappings",
        flush=True,
    )


def train(kind: str, size: int) -> None:
    """Keep ten times the room, and check it at the end. The parent reads the cap from the first line."""
    import lightning.pytorch as L
    import torch

    from guardtrain import MemoryGuard, MemoryLimitReached
    from tests.training import QUIET, Model, batches

    per_step = max(1, 2 * MIB // size)
    steps = TIMES_THE_ROOM * ROOM_MIB * MIB // (per_step * size)

    def keep(model, output):
        for _ in range(per_step):
            model.kept.append(make(kind, size))
            model.kept[-1][-1] = len(model.kept)

    torch.optim.Adam([torch.zeros(1)])  # which imports much
    cap = memory_of("self")[0] + ROOM_MIB * MIB
    print(cap, flush=True)
    model = Model(keep)
    trainer = L.Trainer(max_steps=steps, callbacks=[MemoryGuard(host_limit=cap)], accelerator="cpu", **QUIET)
    with contextlib.suppress(MemoryLimitReached):
        trainer.fit(model, batches(steps))
    print(len(model.kept) * size / (ROOM_MIB * MIB), flush=True)
    sys.stdin.readline()  # reading it all back raises the peak of RSS, so the parent stops looking at that first
    assert all(value[-1] == number for number, value in enumerate(model.kept, 1))


def under_a_cap(kind: str, size: int, malloc: str) -> str:
    """Kill the job if its memory, or the peak of it, passes the cap."""
    environment = {**os.environ, "LD_PRELOAD": ctypes.util.find_library(malloc) or "", "PYTHONPATH": os.getcwd()}
    command = [sys.executable, "-m", "benchmarks.spill", "--train", kind, str(size)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=environment, **pipes) as job,
    ):
        cap = int(job.stdout.readline())
        os.set_blocking(job.stdout.fileno(), False)
        began = time.monotonic()
        highest = 0
        kept = b""
        while job.poll() is None and not (kept := job.stdout.readline()):
            highest = max(highest, *memory_of(job.pid))
            if highest > cap:
                job.kill()
            time.sleep(0.001)
        job.stdin.close()
        end = {0: "finished" if float(kept or 0) >= TIMES_THE_ROOM else "stopped", -9: "KILLED"}.get(
            job.wait(), "FAILED"
        )
    print(
        f"{kind:6} {size // KIB:5} KiB, lib{malloc:17} {end} in {time.monotonic() - began:3.0f} s, "
        f"{(cap - highest) / MIB:.0f} MiB under the cap at its highest, "
        f"with {float(kept or 0):.1f} times its room kept",
        flush=True,
    )
    return end


def main(parts: list[str]) -> int:
    if "speed" in parts:
        for kind, size in [("tensor", 4 * MIB), ("array", 4 * MIB), ("tensor", 256 * KIB), ("lent", 64 * KIB)]:
            speed(kind, size)
        speed("tensor", 4 * KIB)
    jobs = [("tensor", 2 * MIB, "c"), ("array", 64 * KIB, "c"), ("lent", 256 * KIB, "c"), ("tensor", 16 * KIB, "c")]
    jobs += [(kind, size, malloc) for malloc in ("jemalloc", "tcmalloc_minimal") for kind, size, _ in jobs[:2]]
    tiny = [("array", 4 * KIB, "c"), ("tensor", 4 * KIB, "c"), ("tensor", 4 * KIB, "jemalloc")]
    if "cap" not in parts:
        return 0
    ends = {under_a_cap(*job) for job in jobs}
    ends_of_tiny = {under_a_cap(*job) for job in tiny}  # their own objects fill the room, so they may be stopped
    return ends != {"finished"} or not ends_of_tiny <= {"finished", "stopped"}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], int(sys.argv[3]))
    else:
        sys.exit(main(sys.argv[1:] or ["speed", "cap"]))
