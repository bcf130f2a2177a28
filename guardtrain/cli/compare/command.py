"""Find which compile setting is fastest here, and whether any leaks."""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from guardtrain.cli.child import ChildFailed, call_in_child
from guardtrain.cli.compare.table import RungResult, render
from guardtrain.cli.errors import CommandError
from guardtrain.common.sizes import KIB, MIB
from guardtrain.common.text import terminal_text

_DEFAULT_TIMEOUT_SECONDS = 600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="FILE.py:FUNCTION",
        help="a function that returns (module, example_inputs), or (LightningModule, DataLoader)",
    )
    parser.add_argument(
        "--rungs",
        metavar="a,b,c",
        help="the modes and backends to compare (default: eager, inductor's modes, and other backends that work here)",
    )
    parser.add_argument("--device", metavar="D", help="the device to run on (default: cuda if there is one, else cpu)")
    parser.add_argument("--forward-only", action="store_true", help="run in eval mode, without gradients")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    parser.add_argument(
        "--timeout",
        type=float,
        default=_DEFAULT_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="the time limit for each setting (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Measure each rung in a process of its own, and print the results. A rung that fails is a row like any other."""
    target = _parse_target(arguments.target)
    rungs = _parse_rungs(arguments.rungs)
    if not 0 < arguments.timeout < math.inf:
        raise CommandError(f"--timeout={arguments.timeout:g} is not a time limit. Give a number of seconds above 0.")
    plan = _plan({**target, "rungs": rungs, "device": arguments.device}, arguments.timeout)
    results = []
    with tqdm(plan["rungs"], unit="setting", file=sys.stderr, leave=False) as bar:

        def refresh_clock() -> None:
            if sys.stderr.isatty():  # a log would get a line each second
                bar.refresh()

        for rung in bar:
            bar.set_description(terminal_text(rung))
            request = {**target, "rung": rung, "device": plan["device"], "forward_only": arguments.forward_only}
            results.append(_measure(request, arguments.timeout, on_wait=refresh_clock))
    if arguments.json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        print(render(results, plan["eager"]))
    return 0


def _plan(request: dict[str, Any], timeout_seconds: float) -> Any:
    """Have a child process check the user's input, and choose the rungs and the device."""
    timeout_seconds = max(timeout_seconds, _DEFAULT_TIMEOUT_SECONDS)  # a short limit is meant for the rungs alone
    try:
        return call_in_child("guardtrain.cli.compare.measure_rung:plan", request, timeout_seconds=timeout_seconds)
    except ChildFailed as error:
        raise CommandError(str(error)) from None


def _measure(request: dict[str, Any], timeout_seconds: float, *, on_wait: Callable[[], object]) -> RungResult:
    """Have a child process measure one rung."""
    try:
        measured = call_in_child(
            "guardtrain.cli.compare.measure_rung:measure", request, timeout_seconds=timeout_seconds, on_wait=on_wait
        )
    except ChildFailed as error:
        return RungResult(request["rung"], error=str(error))
    return RungResult(
        request["rung"],
        compile_seconds=round(measured["compile_seconds"], 3),
        step_ms=round(1000 * measured["step_seconds"], 4),
        peak_mib=round(measured["peak_bytes"] / MIB, 1),
        growth_kib_per_step=round(measured["growth_bytes_per_step"] / KIB, 1) or 0.0,  # not -0.0
        leaks=measured["leaks"],
    )


def _parse_target(target: str) -> dict[str, str]:
    path, _, function = target.rpartition(":")
    if not path or not function.isidentifier():
        raise CommandError(f"{target!r} does not name a function. Use FILE.py:FUNCTION, such as model.py:build.")
    file = Path(path).expanduser()
    if not file.is_file():
        raise CommandError(f"there is no file {path!r}. Give the path of a Python file before the colon.")
    return {"path": str(file.absolute()), "function": function}


def _parse_rungs(text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise CommandError(f"--rungs={text!r} names no compile setting. Use a list such as eager,default,aot_eager.")
    return list(dict.fromkeys(names))
