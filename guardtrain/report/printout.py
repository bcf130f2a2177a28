"""What `guardtrain report` prints: a run as text or as JSON. The Memory tab shares the words."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from datetime import datetime
from itertools import groupby
from typing import Any

from guardtrain.common.cards import Card, format_duration
from guardtrain.common.sizes import format_size
from guardtrain.common.text import terminal_text
from guardtrain.events import Diagnosis, Event
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog
from guardtrain.report.headline import headline_of, passes_check
from guardtrain.report.levels import level_rows, ranks_worst_first
from guardtrain.report.present import card_of, forecast_of
from guardtrain.report.summary import RunSummary

REPORT_FORMAT = 1


def as_text(summary: RunSummary) -> str:
    """Return the report on one run: its headline, its stages and levels, its diagnoses and its events."""
    forecast = forecast_of(summary.decisive)
    rows = [("Outlook", forecast.text)] if forecast else []
    rows += [("Run", short_path(summary.decisive.folder)), *stage_rows(summary)]
    rows += level_rows(summary, ranks_worst_first(summary)[0])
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
        where = "" if stage.folder == summary.decisive.folder else f" in {short_path(stage.folder)}"
        ranks = f" on {stage.world_size} ranks" if stage.world_size > 1 else ""
        rows.append((name, f"from step {_first_step_run(stage):,}{ranks}{where}; {stage.ending} ({_period(stage)})"))
    return rows


def _first_step_run(stage: StageLog) -> int:
    """Return the first step that the stage trained.

    A checkpoint may be saved before Lightning has counted the step that just ended. The log of the resumed fit then
    starts at that step, and only its resume event has the next.
    """
    following = stage.first_step + 1
    resumes = (event for event in stage.events if event.kind == "resume")
    is_counted_late = any(event.card.headline.endswith(f" at step {following:,}.") for event in resumes)
    return following if is_counted_late else stage.first_step


def diagnosis_card(diagnosis: Diagnosis) -> Card:
    where = "host" if diagnosis.device == "cpu" else diagnosis.device
    rate = f", {format_size(diagnosis.bytes_per_step)} a step" if diagnosis.bytes_per_step else ""
    rows = [
        ("Held by", diagnosis.holder),
        ("Line", diagnosis.location),
        ("File", diagnosis.path),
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
    rows = () if event.kind == "growth" else card_of(event).rows
    return Card(f"{event.kind}: {event.card.headline}", rows).text


def _section(title: str, items: list[str]) -> str:
    lines = [line for item in items for line in item.split("\n")]
    return "\n  ".join([title, *lines])


def as_data(summary: RunSummary) -> dict[str, Any]:
    """Return the report on one run as the plain data of `--json`. docs/reference/report.md describes its keys."""
    decisive = summary.decisive
    forecast = forecast_of(decisive)
    curves = _curve_figures(summary)
    for evaluation in summary.evaluations:
        for tag, figures in _curve_figures(evaluation).items():
            curves[f"{evaluation.decisive.kind}/{tag}"] = figures
    data = {
        "format": REPORT_FORMAT,
        "run": decisive.folder,
        "verdict": headline_of(summary).text,
        "passes_check": passes_check(summary),
        "forecast": forecast._asdict() if forecast else None,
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


def short_path(folder: str) -> str:
    """Return a folder's path relative to the working folder, if it lies within that."""
    inside = os.path.join(os.getcwd(), "").replace(os.sep, "/")
    return (folder + "/").removeprefix(inside).rstrip("/") or "."


def _period(stage: StageLog) -> str:
    seconds = stage.last_time - stage.first_time
    until = f"until {clock_time(stage.last_time)}"
    return f"{format_duration(seconds)}, {until}" if math.isfinite(seconds) else until


def clock_time(seconds: float) -> str:
    """Write a time as this machine's clock shows it."""
    try:
        return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
    except (OverflowError, ValueError, OSError):
        return "an unknown time"
