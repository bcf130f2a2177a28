"""Does the guard save a leaking job before a parent kills it at a memory cap?

The parent polls its child's unreclaimable memory every millisecond, and its peak RSS too, so that no spike slips
between polls. The model's checkpoint is a quarter of the cap. The child knows the cap only as `host_limit`.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 2**20
CAP_MIB = 1280


def train(rate_mib: float, guarded: bool) -> None:
    import lightning.pytorch as L
    import torch

    from guardtrain import MemoryGuard, MemoryLimitReached

    torch.set_num_threads(1)

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.ones(CAP_MIB // 4 * MIB // 4), requires_grad=False)
            self.net = torch.nn.Linear(16, 16)
            self.kept = []

        def training_step(self, batch, batch_idx):
            if not self.kept:
                Path("start").write_text(str(memory_of("self")[0]))
            self.kept.append(torch.ones(int(rate_mib * MIB) // 4))
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.parameters(), lr=1e-3)

    model, callbacks = Model(), [MemoryGuard(host_limit=CAP_MIB * MIB)] if guarded else []
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    try:
        L.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet).fit(model, torch.randn(5000, 4, 16))
    except MemoryLimitReached as stop:
        result = {"checkpoint": Path(stop.checkpoint).stat().st_size, "leaked": len(model.kept) * rate_mib * MIB}
        Path("result").write_text(json.dumps(result))


def memory_of(pid: int | str) -> tuple[int, int]:
    """Unreclaimable memory now, and at its peak."""
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    anonymous, shared, files, peak = (
        1024 * int(status.get(key, 0)) for key in ("RssAnon", "RssShmem", "RssFile", "VmHWM")
    )
    return anonymous + shared, peak - files


def supervise(rate_mib: float, guarded: bool) -> bool:
    """Run one job, print its row, and say whether it ended as it should."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "errors"), "w+") as errors:
        command = [sys.executable, Path(__file__).resolve(), "--child", str(rate_mib), str(int(guarded))]
        child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
        result, peak = Path(folder, "result"), 0
        while child.poll() is None:
            # Once the job has stopped, its exit unmaps files, which would pass for a peak.
            reading = max(memory_of(child.pid))
            peak = peak if result.exists() else max(peak, reading)
            if peak > CAP_MIB * MIB:
                child.kill()
                child.wait()
            time.sleep(0.001)
        name = f"{rate_mib:5g} MiB a step, {'guarded' if guarded else 'unguarded'}"
        if peak > CAP_MIB * MIB or not result.exists():
            errors.seek(0)
            print(f"{name}: {'killed' if peak > CAP_MIB * MIB else 'failed: ' + errors.read()[-2000:]}", flush=True)
            return peak > CAP_MIB * MIB and not guarded
        seen = json.loads(result.read_text())
        room = CAP_MIB * MIB - int(Path(folder, "start").read_text()) - seen["checkpoint"]
        print(f"{name}: saved, peak {peak / MIB:.0f} of {CAP_MIB} MiB, used {seen['leaked'] / room:.0%} of the room")
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.5, 2, 10, 40, 100])
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--child", nargs=2, type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        train(args.child[0], bool(args.child[1]))
        return 0
    saved = [supervise(rate, guarded=True) for rate in args.rates for _ in range(args.repeats)]
    killed = [supervise(rate, guarded=False) for rate in args.rates]
    print(f"guarded jobs saved: {sum(saved)} of {len(saved)}; unguarded jobs killed: {sum(killed)} of {len(killed)}")
    return 0 if all(saved + killed) else 1


if __name__ == "__main__":
    sys.exit(main())
