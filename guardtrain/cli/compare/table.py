"""The rows of a comparison, as a table and as advice."""

import json
import math
from dataclasses import dataclass

from guardtrain.common.text import terminal_text
from guardtrain.profiling.tables import Table

_NOISE = 0.03  # a smaller gain in step time is no reason to compile
_SAME_LEAK = 1.25


@dataclass(frozen=True)
class Row:
    """One rung's result. The fields are those of the JSON; a rung with an `error` has no figures."""

    rung: str
    compile_seconds: float | None = None
    step_ms: float | None = None
    peak_mib: float | None = None
    growth_kib_per_step: float | None = None
    leaks: bool | None = None
    error: str | None = None


def payoff_steps(row: Row, eager: Row | None) -> int | None:
    """The steps after which the time saved equals the time spent compiling. None if no time is saved."""
    if eager is None or not eager.step_ms or not row.step_ms or row.step_ms > eager.step_ms * (1 - _NOISE):
        return None
    return math.ceil(1000 * (row.compile_seconds or 0) / (eager.step_ms - row.step_ms))


def render(rows: list[Row], eager_name: str | None) -> str:
    eager = next((row for row in rows if row.rung == eager_name and row.error is None), None)
    header = ["rung", "compile s", "step ms", "peak MiB", "growth KiB/step", "leaks", "pays off after"]
    table = Table(header, [_cells(row, eager) for row in rows])
    failures = [f"{row.rung} failed: {row.error}" for row in rows if row.error is not None]
    parts = [table.text(), "\n".join(failures), _advice(rows, eager)]
    return terminal_text("\n\n".join(filter(None, parts)))


def _cells(row: Row, eager: Row | None) -> list[str]:
    if row.error is not None:
        return [row.rung, "-", "failed", "-", "-", "-", "-"]
    steps = payoff_steps(row, eager)
    payoff = "-" if eager is None or row is eager else "never" if steps is None else f"{steps:,} steps"
    figures = f"{row.compile_seconds:,.1f} {row.step_ms:,.2f} {row.peak_mib:,.0f} {row.growth_kib_per_step:,.1f}"
    return [row.rung, *figures.split(), "YES" if row.leaks else "no", payoff]


def _advice(rows: list[Row], eager: Row | None) -> str:
    ran = [row for row in rows if row.error is None]
    if not ran:
        return "No rung ran."
    lines, own_growth = [], 0.0
    if eager is not None and eager.leaks:
        own_growth = eager.growth_kib_per_step or 0.0
        lines.append(
            "The model leaks in eager too, so no rung will cure it. MemoryGuard will name what holds the memory."
        )
    sound = [row for row in ran if not row.leaks or (row.growth_kib_per_step or 0) <= own_growth * _SAME_LEAK]
    lines += [f"{row.rung} leaks {row.growth_kib_per_step:,.0f} KiB a step." for row in ran if row not in sound]
    if not sound:
        return "\n".join([*lines, "Every rung that ran leaks. Compare with eager, to see if compiling is the cause."])
    best = min(sound, key=lambda row: row.step_ms or 0)
    steps = payoff_steps(best, eager)
    if eager is None:
        lines.append(f"{best.rung} is the fastest without a leak. Compare with eager, to see when it pays off.")
    elif steps is None:
        lines.append("Compiling does not pay off here." if len(ran) > 1 else "No compiled rung ran.")
        return "\n".join([*lines, "", "    MemoryGuard()"])
    else:
        speed = (eager.step_ms or 0) / (best.step_ms or 1)
        lines.append(f"{best.rung} runs at {speed:.2f} times eager's speed, and pays off after {steps:,} steps.")
    return "\n".join([*lines, "", f"    MemoryGuard(compile={json.dumps(best.rung)})"])
