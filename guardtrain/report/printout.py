"""What `guardtrain report` prints: a run as text or as JSON, and a table of runs. The Memory tab shares the words."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from datetime import datetime
from itertools import groupby
from typing import Any

import numpy as np

from guardtrain.common.cards import Card, about, format_duration
from guardtrain.common.sizes import MIB, format_size
from guardtrain.common.text import terminal_text
from guardtrain.events import Diagnosis, Event
from guardtrain.log.format.curves import SPILLED, Curve, main_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog
from guardtrain.report.headline import Headline, headline_of
from guardtrain.report.spills import with_spilled
from guardtrain.report.summary import RunSummary

REPORT_FORMAT = 1


def as_text(summary: RunSummary) -> str:
    """Return the report on one run: its headline, its stages and levels, its diagnoses and its events."""
    rows = [("Run", _short_path(summary.decisive.folder)), *stage_rows(summary), *summary.levels]
    rows += [("Note", note) for note in summary.notes]
    blocks = [Card.of(headline_of(summary).text, rows).text]
    if diagnoses := summary.diagnoses:
        blocks.append(_section("Diagnoses", [diagnosis_card(diagnosis).text for diagnosis in diagnoses]))
    if events := events_to_show(summary):
        blocks.append(_section("Events", [f"{event_place(stage, event)}, {_brief(event)}" for stage, event in events]))
    return terminal_text("\n\n".join(blocks))


def stage_rows(summary: RunSummary) -> list[tuple[str, str]]:
    """Return a row for each stage, which says where it began and how it ended."""
    rows = []
    for stage in summary.stages:
        name = "Resumed" if stage.is_fit and stage.resumed else stage.kind.capitalize()
        where = "" if stage.folder == summary.decisive.folder else f" in {_short_path(stage.folder)}"
        ranks = f" on {stage.world_size} ranks" if stage.world_size > 1 else ""
        rows.append((name, f"from step {stage.first_step:,}{ranks}{where}; {stage.ending} ({_period(stage)})"))
    return rows


def diagnosis_card(diagnosis: Diagnosis) -> Card:
    where = "host" if diagnosis.device == "cpu" else diagnosis.device
    rate = f", {format_size(diagnosis.bytes_per_step)} a step" if diagnosis.bytes_per_step else ""
    outlook = None
    if diagnosis.steps_left is not None:
        outlook = f"{about(diagnosis.steps_left)} steps to the limit, when diagnosed"
    rows = [
        ("Held by", diagnosis.holder),
        ("Line", diagnosis.location),
        ("File", diagnosis.path),
        ("Outlook", outlook),
        ("Fix", diagnosis.advice),
    ]
    return Card.of(f"{diagnosis.cause} in {where} memory{rate}", rows)


def events_to_show(summary: RunSummary) -> list[tuple[StageLog, LoggedEvent]]:
    """Return each event with its stage. Safety checkpoints in a row are shown as the last, which replaced them."""
    return [(stage, event) for stage in summary.stages for event in _with_checkpoints_folded(stage.events)]


def _with_checkpoints_folded(events: Iterable[LoggedEvent]) -> Iterator[LoggedEvent]:
    for is_checkpoint, alike in groupby(events, lambda event: event.kind == "checkpoint"):
        *earlier, last = alike
        if is_checkpoint and earlier:
            row = ("Before", f"{len(earlier):,} more, from step {earlier[0].step:,} on")
            yield replace(last, card=Card.of(last.card.headline, [*last.card.rows, row]))
        else:
            yield from earlier
            yield last


def event_place(stage: StageLog, event: Event) -> str:
    """Return the step of an event in words, with its stage and its rank where those are not obvious."""
    place = f"step {event.step:,}"
    if not stage.is_fit:
        place = f"{stage.kind} {place}"
    if stage.world_size > 1 or event.rank:
        place += f", rank {event.rank}"
    return place


def _brief(event: LoggedEvent) -> str:
    # The rows of a growth are repeated by its leak or its diagnosis.
    rows = () if event.kind == "growth" else event.card.rows
    return Card(f"{event.kind}: {event.card.headline}", rows).text


def _section(title: str, items: list[str]) -> str:
    lines = [line for item in items for line in item.split("\n")]
    return "\n  ".join([title, *lines])


def as_data(summary: RunSummary) -> dict[str, Any]:
    """Return the report on one run as the plain data of `--json`. docs/reference/report.md describes its keys."""
    decisive = summary.decisive
    curves = _curve_figures(summary)
    for evaluation in summary.evaluations:
        for tag, figures in _curve_figures(evaluation).items():
            curves[f"{evaluation.decisive.kind}/{tag}"] = figures
    data = {
        "format": REPORT_FORMAT,
        "run": decisive.folder,
        "verdict": headline_of(summary).text,
        "ended": decisive.ended,
        "alive": decisive.alive,
        "phase": decisive.phase,
        "error": decisive.error,
        "last_step": summary.main_stages[-1].last_step,
        "leaks": [asdict(event.event) for event in summary.leaks],
        "events": [{**asdict(event.event), "stage": stage.kind} for stage in summary.stages for event in stage.events],
        "diagnoses": [asdict(diagnosis) for diagnosis in summary.diagnoses],
        "curves": curves,
        "parts": [_stage_data(stage) for stage in summary.stages],
        "notes": summary.notes,
    }
    if summary.most_spilled:
        data["most_spilled_mib"] = summary.most_spilled
    return data


def _stage_data(stage: StageLog) -> dict[str, Any]:
    return {
        "folder": stage.folder,
        "job": stage.job,
        "stage": stage.kind,
        "resumed": stage.resumed,
        "world_size": stage.world_size,
        "first_step": stage.first_step,
        "last_step": stage.last_step,
        "ended": stage.ended,
        "error": stage.error,
    }


def _curve_figures(summary: RunSummary) -> dict[str, dict[str, float]]:
    figures = {}
    for tag in sorted(summary.tags):
        curves = summary.curves(tag)
        peak = summary.peak(tag)
        figures[tag] = {
            "first": curves[0].first.value,
            "last": curves[-1].last.value,
            "peak": peak.value,
            "peak_step": peak.step,
        }
    return figures


def as_table(summaries: Iterable[RunSummary]) -> str:
    """Return the table of `--all`, with a line for each run."""
    rows = [table_row(summary, headline_of(summary)) for summary in summaries]
    lines = [list(rows[0])]
    lines += [[terminal_text(cell).replace("\n", "\\n") for cell in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def table_row(summary: RunSummary, headline: Headline, folder: str | None = None) -> dict[str, str]:
    """Return the cells of a run's line among all runs, by column. `folder` replaces the path of the run's folder."""
    decisive = summary.decisive
    name = folder or _short_path(decisive.folder)
    if decisive.name:
        name += f" ({decisive.name})"
    figures = [_peak_and_growth(summary, device) for device in summary.devices]
    return {
        "Run": name,
        "Started": _clock_time(summary.stages[0].first_time),
        "State": decisive.state,
        "Step": f"{summary.main_stages[-1].last_step:,}",
        "Peak": ", ".join(peak for peak, _ in figures),
        "Growth": ", ".join(growth for _, growth in figures),
        "Verdict": headline.text,
    }


def _peak_and_growth(summary: RunSummary, device: str) -> tuple[str, str]:
    """Return the worst rank's peak and growth in words. A device's figures follow its name."""
    curves: list[tuple[int, Curve]] = []
    growing: list[Curve] = []
    for stages in (summary, *summary.evaluations):
        if by_rank := stages.by_rank(device):
            worst_rank = next(iter(by_rank))
            curves += [(worst_rank, curve) for curve in by_rank[worst_rank]]
            growing += by_rank[worst_rank] if worst_rank or device != "host" else _had_nothing_been_spilled(stages)
    peak, peak_rank = max((curve.peak.value, rank) for rank, curve in curves)
    growth = max(map(_net_growth, growing))
    name = "" if device == "host" else f"{device} "
    on_rank = f" (rank {peak_rank})" if summary.decisive.world_size > 1 else ""
    grown = f"+{format_size(growth * MIB)}" if growth >= 1 else "none"
    return name + format_size(peak * MIB) + on_rank, name + grown


def _had_nothing_been_spilled(summary: RunSummary) -> list[Curve]:
    curves = (with_spilled(stage.curve(main_tag("host")), stage.curve(SPILLED)) for stage in summary.main_stages)
    return [curve for curve in curves if curve]


def _net_growth(curve: Curve) -> float:
    """Return the lowest value of the last tenth of the steps, less that of the second, which is past the warm-up."""
    first = curve.first.step
    span = curve.last.step - first
    second, third, last = np.searchsorted(curve.steps, [first + span * share for share in (0.1, 0.2, 0.9)])
    second_tenth = curve.values[second : max(second + 1, third)]
    return float(curve.values[last:].min() - second_tenth.min())


def _short_path(folder: str) -> str:
    """Return a folder's path relative to the working folder, if it lies within that."""
    inside = os.path.join(os.getcwd(), "").replace(os.sep, "/")
    return (folder + "/").removeprefix(inside).rstrip("/") or "."


def _period(stage: StageLog) -> str:
    seconds = stage.last_time - stage.first_time
    until = f"until {_clock_time(stage.last_time)}"
    return f"{format_duration(seconds)}, {until}" if math.isfinite(seconds) else until


def _clock_time(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
    except (OverflowError, ValueError, OSError):
        return "an unknown time"
