"""The results of a comparison, as a table and as advice."""

import json
import math
from dataclasses import dataclass

from guardtrain.common.text import terminal_text
from guardtrain.profiling.tables import Table

_LEAST_GAIN = 0.03  # a smaller gain in step time is noise, and no reason to compile
_SAME_LEAK_FACTOR = 1.25  # a rung that grows by at most this times eager's growth adds no leak of its own
_HEADER = ["setting", "compile s", "step ms", "peak MiB", "growth KiB/step", "leaks", "pays off after"]


@dataclass(frozen=True)
class RungResult:
    """The result of measuring one rung. The fields are those of the JSON. A rung with an `error` has no figures."""

    rung: str
    compile_seconds: float | None = None
    step_ms: float | None = None
    peak_mib: float | None = None
    growth_kib_per_step: float | None = None
    leaks: bool | None = None
    error: str | None = None


def render(results: list[RungResult], eager_name: str | None) -> str:
    """Return the table, the reason of each failure, and the advice. `eager_name` is the rung to compare with."""
    ran = [result for result in results if result.error is None]
    eager = next((result for result in ran if result.rung == eager_name), None)
    table = Table(_HEADER, [_cells(result, eager) for result in results])
    failures = [f"{result.rung} failed: {result.error}" for result in results if result.error is not None]
    paragraphs = [table.text(), "\n".join(failures), "\n".join(_advice(ran, eager))]
    return terminal_text("\n\n".join(filter(None, paragraphs)))


def _cells(result: RungResult, eager: RungResult | None) -> list[str]:
    if result.error is not None:
        return [result.rung, "-", "failed", "-", "-", "-", "-"]
    return [
        result.rung,
        f"{result.compile_seconds:,.1f}",
        f"{result.step_ms:,.2f}",
        f"{result.peak_mib:,.0f}",
        f"{result.growth_kib_per_step:,.1f}",
        "YES" if result.leaks else "no",
        _payoff_cell(result, eager),
    ]


def _payoff_cell(result: RungResult, eager: RungResult | None) -> str:
    if eager is None or result is eager:
        return "-"
    steps = _payoff_steps(result, eager)
    return "never" if steps is None else f"{steps:,} steps"


def _payoff_steps(result: RungResult, eager: RungResult) -> int | None:
    """Return the steps after which the time saved equals the time spent compiling, or None if no time is saved."""
    if not eager.step_ms or not result.step_ms:
        return None
    if result.step_ms > eager.step_ms * (1 - _LEAST_GAIN):
        return None
    compile_ms = 1000 * (result.compile_seconds or 0)
    return math.ceil(compile_ms / (eager.step_ms - result.step_ms))


def _advice(ran: list[RungResult], eager: RungResult | None) -> list[str]:
    """Return the lines that name the leaks, and recommend the fastest rung that adds none."""
    if not ran:
        return ["No compile setting ran."]
    lines = []
    models_growth = 0.0
    if eager is not None and eager.leaks:
        models_growth = eager.growth_kib_per_step or 0.0
        lines.append(
            "The model leaks in eager too, so no setting will fix it. MemoryGuard will name what holds the memory."
        )
    sound = []
    for result in ran:
        growth = result.growth_kib_per_step or 0
        if result.leaks and growth > models_growth * _SAME_LEAK_FACTOR:
            lines.append(f"{result.rung} leaks {growth:,.0f} KiB a step.")
        else:
            sound.append(result)
    if not sound:
        return [*lines, "Every setting that ran leaks. Compare with eager, to see if compiling is the cause."]
    fastest = min(sound, key=lambda result: result.step_ms or 0)
    return lines + _recommendation(fastest, eager, has_compiled=len(ran) > 1)


def _recommendation(fastest: RungResult, eager: RungResult | None, *, has_compiled: bool) -> list[str]:
    """Return the reason for or against compiling with `fastest`, and the code to paste."""
    code = f"MemoryGuard(compile={json.dumps(fastest.rung)})"
    if eager is None:
        reason = f"{fastest.rung} is the fastest without a leak. Compare with eager, to see when it pays off."
    elif (steps := _payoff_steps(fastest, eager)) is None:
        reason = "Compiling does not pay off here." if has_compiled else "Only eager ran."
        code = "MemoryGuard()"
    else:
        speed = (eager.step_ms or 0) / (fastest.step_ms or 1)
        reason = f"{fastest.rung} runs at {speed:.2f} times eager's speed, and pays off after {steps:,} steps."
    return [reason, "", f"    {code}"]
