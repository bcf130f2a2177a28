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
from guardtrain.cli.compare.table import Row, render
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
        "--rungs", metavar="a,b,c", help="default: eager, three modes, and other backends that work here"
    )
    parser.add_argument("--device", metavar="D", help="default: cuda if there is one, else cpu")
    parser.add_argument("--forward-only", action="store_true", help="run in eval mode, without gradients")
    parser.add_argument("--json", action="store_true", help="print a list of rows in place of the table")
    parser.add_argument(
        "--timeout",
        type=float,
        default=_DEFAULT_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="the time limit of each rung (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    source, rungs = _parse_target(arguments.target), _parse_rungs(arguments.rungs)
    if not 0 < arguments.timeout < math.inf:
        raise CommandError(f"--timeout={arguments.timeout:g} is not a time limit. Give a number of seconds above 0.")
    request = {**source, "rungs": rungs, "device": arguments.device}
    try:
        patience = max(arguments.timeout, _DEFAULT_TIMEOUT_SECONDS)
        plan = call_in_child("guardtrain.cli.compare.measure_rung:plan", request, timeout_seconds=patience)
    except ChildFailed as error:
        raise CommandError(str(error)) from None
    rows = []
    with tqdm(plan["rungs"], unit="rung", file=sys.stderr, leave=False) as bar:
        keep_time = bar.refresh if sys.stderr.isatty() else lambda: None  # a log would get a line each second
        for rung in bar:
            bar.set_description(terminal_text(rung))
            trial = {**source, "rung": rung, "device": plan["device"], "forward_only": arguments.forward_only}
            rows.append(_measure(trial, arguments.timeout, keep_time))
    if arguments.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    else:
        print(render(rows, plan["eager"]))
    return 0


def _measure(trial: dict[str, Any], timeout_seconds: float, on_wait: Callable[[], object]) -> Row:
    try:
        result = call_in_child(
            "guardtrain.cli.compare.measure_rung:measure", trial, timeout_seconds=timeout_seconds, on_wait=on_wait
        )
    except ChildFailed as error:
        return Row(trial["rung"], error=str(error))
    return Row(
        trial["rung"],
        compile_seconds=round(result["compile_seconds"], 3),
        step_ms=round(1000 * result["step_seconds"], 4),
        peak_mib=round(result["peak_bytes"] / MIB, 1),
        growth_kib_per_step=round(result["growth_bytes_per_step"] / KIB, 1) or 0.0,  # not -0.0
        leaks=result["leaks"],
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
    names = list(dict.fromkeys(filter(None, (name.strip() for name in text.split(",")))))
    if not names:
        raise CommandError(f"--rungs={text!r} names no rung. Use a list such as eager,default,aot_eager.")
    return names
