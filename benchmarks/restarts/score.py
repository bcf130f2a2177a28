"""Run a script by itself, and then leaking under `guardtrain run`, and compare the results. README.md has the rules."""

import argparse
import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

HERE = Path(__file__).resolve().parent
CACHE = Path(tempfile.gettempdir(), f"guardtrain-restarts-{os.getuid()}")
LIMIT_MIB = 800
STACKS_ROOM_MIB = 450  # A stack's limit lies this far above what it takes by itself.
SLACK_MIB = 100
PATIENCE_SECONDS = 900
REFUSED = 70
ON_SEVERAL_RANKS = [
    "ema_dict_callback",
    "kl_warmup_counter",
    "nonpersistent_buffer",
    "replay_buffer",
    "torchmetrics_epoch",
]


class Outcome(NamedTuple):
    """This is how a run ended. Its status is None if it ran out of time, and its peak is that of one process."""

    status: int | None
    result: dict | None
    output: str
    starts: int
    peak_mib: float
    has_checkpoint: bool


def own_mib(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**20


def environment(leak: str, ranks: int) -> dict[str, str]:
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {
        **os.environ,
        "LEAK": leak,
        "RANKS": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(HERE), *map(os.path.abspath, inherited)]),
    }


def watch(job: psutil.Popen, script: Path) -> tuple[int, float]:
    """Wait for the job. Return how often it started the script, and the most MiB that one of its processes had."""
    attempts = set()
    peak = 0.0
    deadline = time.monotonic() + PATIENCE_SECONDS
    while job.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(psutil.Error):
            attempts |= {child.pid for child in job.children() if str(script) in child.cmdline()}
            peak = max(peak, *map(own_mib, [job, *job.children(recursive=True)]))
        time.sleep(0.2)
    return len(attempts), peak


def run(script: Path, wrapper: list[str], env: dict[str, str], keep: Path | None = None) -> Outcome:
    """Run the script in an empty folder. If `keep` is given, copy that folder and the output to a new one below it."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        folder = Path(name)
        command = [*wrapper, sys.executable, str(script)]
        job = psutil.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        starts, peak = watch(job, script)
        status = job.poll()
        if status is None:
            job.terminate()
            job.wait()
        log.seek(0)
        output = log.read()
        if keep:
            kept = shutil.copytree(folder, keep / f"{script.stem}-{folder.name}", symlinks=True)
            Path(kept, "output.txt").write_text(output)
        path = folder / "result.json"
        result = json.loads(path.read_text()) if path.exists() else None
        return Outcome(status, result, output, starts, peak, any(folder.rglob("*.ckpt")))


def cache_file(script: Path, ranks: int) -> Path:
    """Return where the script's own outcome is cached. The name changes with its source and with any package."""
    sources = [script, HERE / "common.py"]
    for pattern in ("*/**/*.py", "*/**/*.yaml"):
        sources += sorted(script.parent.glob(pattern))
    packages = sorted(f"{package.name} {package.version}" for package in importlib.metadata.distributions())
    key = [sys.version, ranks, packages, *(source.read_text() for source in sources)]
    return CACHE / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"


def run_by_itself(script: Path, ranks: int, *, is_fresh: bool = False) -> Outcome:
    """Return the outcome with no leak and no guard. It comes from the cache unless a fresh one is asked for."""
    path = cache_file(script, ranks)
    if not is_fresh:
        with contextlib.suppress(OSError, ValueError):
            return Outcome(*json.loads(path.read_text()))
    env = environment("", ranks)
    env.pop("GUARDTRAIN", None)
    outcome = run(script, [], env)
    if has_finished(outcome):
        CACHE.mkdir(mode=0o700, exist_ok=True)
        path.write_text(json.dumps(outcome))
    return outcome


def has_finished(outcome: Outcome) -> bool:
    return outcome.status == 0 and outcome.result is not None


def describe_failure(outcome: Outcome) -> str:
    errors = re.findall(r"^(?:\[rank\d+\]: )?[\w.]*(?:Error|Exception)\b.*", outcome.output, re.MULTILINE)
    lines = errors or outcome.output.strip().splitlines()
    return "; ".join([f"status {outcome.status}", *lines[-1:]])


def differences(got: Any, expected: Any, path: str = "") -> Iterator[str]:
    """Yield a description of every value that differs, with the keys that lead to it."""
    if isinstance(got, dict) and isinstance(expected, dict):
        for key in sorted(got.keys() | expected.keys()):
            yield from differences(got.get(key), expected.get(key), f"{path} {key}".strip())
    elif isinstance(got, list) and isinstance(expected, list):
        if len(got) != len(expected):
            yield f"{path}: {len(got)} items, not {len(expected)}"
            return
        for index, pair in enumerate(zip(got, expected, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif got != expected:
        yield f"{path}: {got}, not {expected}"


def judge_repeat(script: Path, args: argparse.Namespace) -> tuple[str, str]:
    """Return the verdict on the script itself, which has to give one result in two runs, and the reason."""
    results = []
    for _ in range(2):
        plain = run_by_itself(script, args.ranks, is_fresh=True)
        if not has_finished(plain):
            return "BROKEN", describe_failure(plain)
        results.append(plain.result)
    if found := "; ".join(differences(*results)):
        return "VARIES", found
    return "same", f"it takes {plain.peak_mib:.0f} MiB"


def judge_guard(script: Path, args: argparse.Namespace) -> tuple[str, str]:
    """Return the verdict on the guard, and the reason."""
    plain = run_by_itself(script, args.ranks)
    if not has_finished(plain):
        return "BROKEN", f"it fails by itself: {describe_failure(plain)}"
    limit = round(plain.peak_mib) + STACKS_ROOM_MIB if args.stacks else LIMIT_MIB
    wrapper = [sys.executable, "-m", "guardtrain", "run", "--host-limit", f"{limit}MiB", "--"]
    leak = "" if script.parent.name == "too_big" else args.leak
    got = run(script, wrapper, environment(leak, args.ranks), args.keep)
    is_marked = "\nMAY_BE_REFUSED = True" in script.read_text()
    may_be_refused = args.leak != "tensors" and (is_marked or args.ranks > 1)
    verdict, reason = compare(got, plain, limit, args.leak, may_be_refused=may_be_refused)
    return verdict, f"starts: {got.starts:<2} {reason}"


def compare(got: Outcome, plain: Outcome, limit: int, leak: str, *, may_be_refused: bool) -> tuple[str, str]:
    """Return the verdict on a guarded run, and the reason."""
    if got.status == REFUSED and got.result is None and got.has_checkpoint:
        last_lines = " | ".join(got.output.strip().splitlines()[-3:])
        return "refused" if may_be_refused else "REFUSED", last_lines
    if not has_finished(got):
        return "FAILED", describe_failure(got)
    if found := "; ".join(differences(got.result, plain.result)):
        return "WRONG", found
    if got.peak_mib > limit + SLACK_MIB:
        return "OVER", f"it took {got.peak_mib:.0f} MiB, with a limit of {limit}"
    if leak == "tensors" and got.starts > 1:
        return "RESTARTED", ""
    if leak == "native" and got.starts < 2:
        return "UNTESTED", f"it took {got.peak_mib:.0f} MiB, with a limit of {limit}"
    return "same", ""


def choose_scripts(args: argparse.Namespace) -> list[Path]:
    if args.stacks:
        folders = ["stacks"]
    elif args.leak == "tensors":
        folders = ["too_big", "scripts"]
    else:
        folders = ["scripts"]
    names = args.names or (ON_SEVERAL_RANKS if args.ranks > 1 else [""])
    paths = [path for folder in folders for path in sorted((args.root.resolve() / folder).glob("*.py"))]
    return [path for path in paths if any(name in path.stem for name in names)]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="take only the scripts whose name contains one of these")
    parser.add_argument("--leak", choices=["native", "objects", "tensors"], default="native")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--stacks", action="store_true", help="take the programs of stacks/")
    group.add_argument("--ranks", type=int, default=1, help="run on this many CPU ranks, by default five scripts")
    parser.add_argument("--twice", action="store_true", help="run twice with no guard, to check the scripts")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy the guarded runs' files and output there")
    parser.add_argument("--root", type=Path, default=HERE, help="the folder that has scripts/")
    parser.add_argument("--jobs", type=int, default=2, help="how many scripts run at once")
    return parser


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    scripts = choose_scripts(args)
    if not scripts:
        parser.error("no script matches")
    judge = judge_repeat if args.twice else judge_guard

    def score(script: Path) -> str:
        verdict, reason = judge(script, args)
        print(f"{verdict:9} {script.stem:36} {reason[:300]}".rstrip(), flush=True)
        return verdict

    with ThreadPoolExecutor(args.jobs) as pool:
        counts = Counter(pool.map(score, scripts))
    print(f"of {len(scripts)}: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return 1 if any(map(str.isupper, counts)) else 0


if __name__ == "__main__":
    sys.exit(main())
