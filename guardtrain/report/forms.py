"""A run's summary as text and as JSON."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from datetime import datetime
from itertools import groupby
from typing import Any

from guardtrain.common.cards import Card, about, format_duration
from guardtrain.common.sizes import MIB, format_size
from guardtrain.common.text import terminal_text
from guardtrain.events import Diagnosis, Event
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog
from guardtrain.report.headline import Headline, verdict_of
from guardtrain.report.last_growth import net_growth
from guardtrain.report.summary import RunSummary

REPORT_FORMAT = 1


def short_path(folder: str) -> str:
    """Relative to the working folder, if it lies within."""
    inside = os.path.join(os.getcwd(), "").replace(os.sep, "/")
    return (folder + "/").removeprefix(inside).rstrip("/") or "."


def endings(summary: RunSummary) -> list[tuple[str, str]]:
    """A row for each stage."""
    rows = []
    for part in summary.parts:
        name = "Resumed" if part.stage == "fit" and part.resumed else part.stage.capitalize()
        where = "" if part.folder == summary.decisive.folder else f" in {short_path(part.folder)}"
        ranks = f" on {part.world_size} ranks" if part.world_size > 1 else ""
        rows.append((name, f"from step {part.first_step:,}{ranks}{where}; {part.ending} ({_period(part)})"))
    return rows


def event_place(part: StageLog, event: Event) -> str:
    stage = "" if part.stage == "fit" else f"{part.stage} "
    return f"{stage}step {event.step:,}" + (f", rank {event.rank}" if part.world_size > 1 or event.rank else "")


def folded(events: Iterable[LoggedEvent]) -> Iterator[LoggedEvent]:
    """Safety checkpoints in a row are told as their last, which has replaced the others."""
    for is_checkpoint, alike in groupby(events, lambda each: each.kind == "checkpoint"):
        *earlier, last = alike
        if is_checkpoint and earlier:
            row = ("Before", f"{len(earlier):,} more, from step {earlier[0].step:,} on")
            yield replace(last, card=Card.of(last.card.headline, [*last.card.rows, row]))
        else:
            yield from (*earlier, last)


def diagnosis_card(diagnosis: Diagnosis) -> Card:
    where = "host" if diagnosis.device == "cpu" else diagnosis.device
    left = None if diagnosis.steps_left is None else f"{about(diagnosis.steps_left)} steps to the limit, when diagnosed"
    rows = [("Held by", diagnosis.holder), ("Line", diagnosis.location), ("File", diagnosis.path)]
    rows += [("Outlook", left), ("Fix", diagnosis.advice)]
    rate = f", {format_size(diagnosis.bytes_per_step)} a step" if diagnosis.bytes_per_step else ""
    return Card.of(f"{diagnosis.cause} in {where} memory{rate}", rows)


def as_text(summary: RunSummary) -> str:
    rows = [("Run", short_path(summary.decisive.folder)), *endings(summary), *summary.levels]
    blocks = [Card.of(verdict_of(summary).text, [*rows, *(("Note", note) for note in summary.notes)]).text]
    if diagnoses := summary.diagnoses:
        blocks.append(_section("Diagnoses", [diagnosis_card(each).text for each in diagnoses]))
    if summary.events:
        told = [(part, event) for part in summary.parts for event in folded(part.events)]
        blocks.append(_section("Events", [f"{event_place(*each)}, {_brief(each[1])}" for each in told]))
    return terminal_text("\n\n".join(blocks))


def as_data(summary: RunSummary) -> dict[str, Any]:
    """As `--json` has it."""
    last = summary.decisive
    curves = _extremes(summary)
    for each in summary.evaluations:
        curves |= {f"{each.decisive.stage}/{tag}": figures for tag, figures in _extremes(each).items()}
    return {
        "format": REPORT_FORMAT,
        "run": last.folder,
        "verdict": verdict_of(summary).text,
        "ended": last.ended,
        "alive": last.alive,
        "phase": last.phase,
        "error": last.error,
        "last_step": summary.main_parts[-1].last_step,
        "leaks": [asdict(event.event) for event in summary.leaks],
        "events": [{**asdict(event.event), "stage": part.stage} for part in summary.parts for event in part.events],
        "diagnoses": [asdict(each) for each in summary.diagnoses],
        "curves": curves,
        "parts": [{name: getattr(part, name) for name in _PART_FIELDS} for part in summary.parts],
        "notes": summary.notes,
    }


_PART_FIELDS = ("folder", "job", "stage", "resumed", "world_size", "first_step", "last_step", "ended", "error")


def table_row(summary: RunSummary, verdict: Headline, folder: str | None = None) -> dict[str, str]:
    """Its line among all runs, with the worst rank's figures. A device's follow the host's, after its name."""
    last, peaks, growths = summary.decisive, [], []
    for device in summary.devices:
        stages = [each.by_rank(device).items() for each in (summary, *summary.evaluations)]
        curves = [(rank, curve) for ranks in stages for rank, pieces in list(ranks)[:1] for curve in pieces]
        (peak, rank), growth = max((each.peak[1], rank) for rank, each in curves), max(net_growth(c) for _, c in curves)
        name, on_rank = "" if device == "host" else f"{device} ", f" (rank {rank})" * (summary.decisive.world_size > 1)
        peaks.append(name + format_size(peak * MIB) + on_rank)
        growths.append(name + (f"+{format_size(growth * MIB)}" if growth >= 1 else "none"))
    return {
        "Run": (folder or short_path(last.folder)) + f" ({last.name})" * bool(last.name),
        "Started": _clock_time(summary.parts[0].first_time),
        "State": summary.decisive.state,
        "Step": f"{summary.main_parts[-1].last_step:,}",
        "Peak": ", ".join(peaks),
        "Growth": ", ".join(growths),
        "Verdict": verdict.text,
    }


def as_table(summaries: Iterable[RunSummary]) -> str:
    rows = [table_row(each, verdict_of(each)) for each in summaries]
    lines = [list(rows[0]), *([terminal_text(cell).replace("\n", "\\n") for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _extremes(summary: RunSummary) -> dict[str, dict[str, float]]:
    extremes = {}
    for tag in sorted({tag for part in summary.main_parts for tag in part.series.curves}):
        curves, (step, peak) = summary.curves(tag), summary.peak(tag)
        extremes[tag] = {"first": curves[0].first[1], "last": curves[-1].last[1], "peak": peak, "peak_step": step}
    return extremes


def _brief(event: LoggedEvent) -> str:
    # The rows of a growth are repeated by its leak or its diagnosis.
    return Card(f"{event.kind}: {event.card.headline}", () if event.kind == "growth" else event.card.rows).text


def _section(title: str, items: list[str]) -> str:
    return "\n  ".join([title, *(line for item in items for line in item.split("\n"))])


def _period(part: StageLog) -> str:
    seconds, last = part.last_time - part.first_time, _clock_time(part.last_time)
    return f"{format_duration(seconds)}, until {last}" if math.isfinite(seconds) else f"until {last}"


def _clock_time(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
    except (OverflowError, ValueError, OSError):
        return "an unknown time"
