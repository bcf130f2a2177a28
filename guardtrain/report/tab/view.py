"""A run as the data that the page shows. Every string is put on the page as text."""

import math
import posixpath
from collections.abc import Iterable
from typing import Any

from guardtrain.common.cards import Card, format_count
from guardtrain.common.text import terminal_text
from guardtrain.events import Diagnosis
from guardtrain.log.format.curves import Window
from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.read.index import Unreadable
from guardtrain.report import printout, table
from guardtrain.report.levels import level_rows, ranks_worst_first
from guardtrain.report.markdown import CODE_ROWS
from guardtrain.report.present import card_of, forecast_of
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab.charts import Charts
from guardtrain.report.tab.marks import ShownEvent

_MOST_EVENTS = 1000  # of earlier events, only the leaks that stand are shown


def key_of(stage: StageLog) -> str:
    """Return the key by which the page asks for the run that has this stage. A run goes by its first stage's."""
    return terminal_text(f"{stage.job}-{stage.first_time:.6f}")


def as_row(summary: RunSummary, name: str | None = None) -> dict[str, Any]:
    """Return a run's row in the table of runs."""
    return _row(key_of(summary.stages[0]), table.row_of(summary, name))


def of_unreadable(log: Unreadable, name: str | None = None) -> dict[str, Any]:
    """Return the row of a log that cannot be read, which is its whole view too."""
    key = "unreadable-" + terminal_text(posixpath.basename(log.path))
    return _row(key, table.row_of_unreadable(log, name)) | {"version": terminal_text(log.why)}


def of_run(
    summary: RunSummary, most_points: int, window: Window | None = None, rank: int | None = None
) -> dict[str, Any]:
    """Return how a run stands, its cards, and the view of that rank or else of the worst."""
    ranks = ranks_worst_first(summary)
    decisive = summary.decisive
    forecast = forecast_of(decisive)
    restarts = len(summary.main_stages) - 1
    earlier_fits = Card(format_count(restarts, "earlier attempt"), tuple(printout.stage_rows(summary)[:restarts]))
    return {
        "present": terminal_text(f"The {decisive.kind} {decisive.ending}."),
        "outlook": terminal_text(forecast.text) if forecast else None,
        "attempts": _card(earlier_fits),
        "diagnoses": list(map(_diagnosis, _growing_without_leak(summary))),
        "events": list(map(_event, _shown_events(summary))),
        "ranks": ranks,
        **of_rank(summary, rank if rank in ranks else ranks[0], ranks, most_points, window),
    }


def of_rank(
    summary: RunSummary, rank: int, ranks: list[int], most_points: int, window: Window | None = None
) -> dict[str, Any]:
    """Return one rank's facts and charts. A curve has about `most_points`, and as many more within `window`."""
    charts = Charts(summary, _shown_events(summary), rank=rank, ranks=ranks, most_points=most_points, window=window)
    facts = printout.stage_rows(summary)[len(summary.main_stages) - 1 :]
    facts += level_rows(summary, rank)
    facts += [("Note", note) for note in summary.notes]
    return {"rank": rank, "facts": _rows(facts), "background": charts.background(), "charts": charts.all()}


def _row(key: str, row: table.Row) -> dict[str, Any]:
    return {
        "id": key,
        "cells": {title: terminal_text(text) for title, text in row.cells.items()},
        "figures": {title: figure if math.isfinite(figure) else 0 for title, figure in row.figures.items()},
        "tone": row.tone,
        "hasLeak": row.has_leak,
    }


def _growing_without_leak(summary: RunSummary) -> list[Diagnosis]:
    """Return the diagnoses of what still grows, less those that a leak's card tells of."""
    of_leaks = {(leak.diagnosis.cause, leak.diagnosis.holder) for leak in summary.leaks if leak.diagnosis}
    growing = [diagnosis for diagnosis in summary.diagnoses if diagnosis.steps_left is not None]
    return [diagnosis for diagnosis in growing if (diagnosis.cause, diagnosis.holder) not in of_leaks]


def _shown_events(summary: RunSummary) -> list[ShownEvent]:
    standing = set(map(id, summary.leaks))
    events = [
        ShownEvent(number, stage, event, stands=id(event) in standing)
        for number, (stage, event) in enumerate(printout.events_to_show(summary), start=1)
    ]
    return [shown for shown in events if shown.stands or shown.number > len(events) - _MOST_EVENTS]


def _diagnosis(diagnosis: Diagnosis) -> dict[str, Any]:
    key = terminal_text(f"{diagnosis.cause} {diagnosis.holder} {diagnosis.device}")
    return _card(printout.diagnosis_card(diagnosis)) | {"key": key}


def _event(shown: ShownEvent) -> dict[str, Any]:
    event = shown.event
    holder = event.diagnosis.holder if event.diagnosis else None
    # The page keeps a card open by this key. Its number shifts when an earlier event of another rank arrives.
    key = f"{shown.stage.first_time} {event.kind} {event.step} {event.rank} {holder} {event.card.headline}"
    return _card(card_of(event)) | {
        "key": terminal_text(key),
        "number": shown.number,
        "kind": terminal_text(event.kind),
        "place": terminal_text(printout.event_place(shown.stage, event)),
        "holder": terminal_text(holder or ""),
        "stands": shown.stands,
    }


def _card(card: Card) -> dict[str, Any]:
    return {"headline": terminal_text(card.headline), "rows": _rows(card.rows)}


def _rows(rows: Iterable[tuple[str, str]]) -> list[tuple[str, str, bool]]:
    """Return each row's name and value, and whether the value is code."""
    return [(terminal_text(name), terminal_text(value), name in CODE_ROWS) for name, value in rows]
