"""A run as the data that the page shows. Every string is put on the page as text."""

from collections.abc import Iterable
from typing import Any

from guardtrain.common.cards import Card, format_count
from guardtrain.common.text import terminal_text
from guardtrain.events import Diagnosis
from guardtrain.log.format.curves import Window
from guardtrain.report import printout
from guardtrain.report.headline import headline_of
from guardtrain.report.markdown import CODE_ROWS
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab.charts import Charts

_MOST_EVENTS = 1000  # of earlier events, only the leaks that stand are shown


def key_of(summary: RunSummary) -> str:
    """Return the key by which the page asks for a run."""
    first = summary.stages[0]
    return terminal_text(f"{first.job}-{first.first_time:.6f}")


def as_row(summary: RunSummary, name: str | None = None) -> dict[str, Any]:
    """Return a run's row in the table of runs."""
    headline = headline_of(summary)
    cells = printout.table_row(summary, headline, name)
    return {
        "id": key_of(summary),
        "cells": {title: terminal_text(text) for title, text in cells.items()},
        "tone": headline.tone,
    }


def of_run(summary: RunSummary, most_points: int, window: Window | None = None) -> dict[str, Any]:
    """Return a run's facts, cards and charts. A curve has about `most_points`, and as many more within `window`."""
    charts = Charts(summary, most_points, window)
    stage_rows = printout.stage_rows(summary)
    restarts = len(summary.main_stages) - 1
    facts = stage_rows[restarts:] + summary.levels + [("Note", note) for note in summary.notes]
    earlier_fits = Card(format_count(restarts, "earlier attempt"), tuple(stage_rows[:restarts]))
    return {
        "facts": _rows(facts),
        "attempts": _card(earlier_fits),
        "diagnoses": [_card(printout.diagnosis_card(diagnosis)) for diagnosis in _growing_without_leak(summary)],
        "events": _events(summary),
        "background": charts.background(),
        "charts": charts.all(),
    }


def _growing_without_leak(summary: RunSummary) -> list[Diagnosis]:
    """Return the diagnoses of what still grows, less those that a leak's card tells of."""
    of_leaks = {(leak.diagnosis.cause, leak.diagnosis.holder) for leak in summary.leaks if leak.diagnosis}
    growing = [diagnosis for diagnosis in summary.diagnoses if diagnosis.steps_left is not None]
    return [diagnosis for diagnosis in growing if (diagnosis.cause, diagnosis.holder) not in of_leaks]


def _events(summary: RunSummary) -> list[dict[str, Any]]:
    devices = summary.devices
    main_stages = summary.main_stages
    standing = set(map(id, summary.leaks))
    events = printout.events_to_show(summary)
    shown = []
    for number, (stage, event) in enumerate(events, start=1):
        stands = id(event) in standing
        is_recent = number > len(events) - _MOST_EVENTS
        if not (is_recent or stands):
            continue
        holder = event.diagnosis.holder if event.diagnosis else None
        is_charted = bool(devices) and stage in main_stages
        details = {
            "number": number,
            "kind": terminal_text(event.kind),
            "place": terminal_text(printout.event_place(stage, event)),
            "step": event.step,
            "rank": event.rank,
            "holder": terminal_text(holder or ""),
            "chart": event.charted_on(devices) if is_charted else None,
            "stands": stands,
        }
        shown.append(_card(event.card) | details)
    return shown


def _card(card: Card) -> dict[str, Any]:
    return {"headline": terminal_text(card.headline), "rows": _rows(card.rows)}


def _rows(rows: Iterable[tuple[str, str]]) -> list[tuple[str, str, bool]]:
    """Return each row's name and value, and whether the value is code."""
    return [(terminal_text(name), terminal_text(value), name in CODE_ROWS) for name, value in rows]
