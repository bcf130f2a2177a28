"""Does a leaking script end under `guardtrain run` with the weights that it has with no leak and no guard?"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("restarted_job.py").absolute()
ROOM_MIB = 200
# The script's flags, and what it leaks.
CASES = {
    "no workers": ([], {"LEAK_MIB": "1.7"}),
    "two workers": (["--workers=2"], {"LEAK_MIB": "1.7"}),
    "two ranks": (["--devices=2"], {"LEAK_MIB": "1.7"}),
    "killed": ([], {"LEAK_MIB": "1.7"}),
    "a stream": (["--stream"], {"LEAK_MIB": "1.7"}),
    "two folds": (["--folds=2"], {"LEAK_MIB": "1.4"}),
    "leaking workers": (["--workers=2", "--epochs=1"], {"WORKER_LEAK_MIB": str(10.2 * ROOM_MIB / 600)}),
}


def run(command, folder, leaks, *, kills=0):
    """Its output. It kills the script after each of its first `kills` safety checkpoints."""
    env = {**os.environ, **leaks, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    lines = []
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        for line in job.stdout:
            lines.append(line)
            if kills and "saved a checkpoint, and the job goes on" in line:
                kills -= 1
                for script in psutil.Process(job.pid).children():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        script.kill()
    if job.returncode:
        sys.exit("".join(lines))
    return "".join(lines)


def weights(output):
    return dict(re.findall(r"^fold (\d+) (\w+)$", output, re.M))


def measure(name, accelerator):
    flags, leaks = CASES[name]
    script = [sys.executable, str(SCRIPT), f"--accelerator={accelerator}", *flags]
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as guarded:
        whole = run(script, plain, {})
        limit = int(re.search(r"^used (\d+)", whole, re.M)[1]) + ROOM_MIB * 2**20
        Path(guarded, "guard.yaml").write_text(f"host_limit: {limit}\nspill: false")
        command = [sys.executable, "-m", "guardtrain", "run", "--config=guard.yaml", "--", *script]
        output = run(command, guarded, leaks, kills=2 * (name == "killed"))
    is_same = bool(weights(whole)) and weights(output) == weights(whole)
    restarts, redone = re.search(r"Restarts: (\d+)(?:, with (\d+))?", output).groups(default="0")
    killed, seen = output.count("was killed while"), re.search(r"^seen (\d+) (\d+)", output, re.M).groups()
    samples = f", {seen[0]} samples of which {seen[1]} differ" if restarts == "0" else ""
    print(f"{name}: {restarts} restarts ({killed} kills), {redone} steps redone{samples}, ", end="")
    print("the same weights" if is_same else "OTHER WEIGHTS", flush=True)
    return is_same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--accelerator", default="cpu")
    args = parser.parse_args()
    outcomes = [measure(name, args.accelerator) for name in args.names]
    sys.exit(not all(outcomes))
