"""A run as the data that the page shows. Every string is put on the page as text."""

from typing import Any

from guardtrain.common.cards import Card, format_count
from guardtrain.common.text import terminal_text
from guardtrain.report import forms as report
from guardtrain.report.headline import verdict_of
from guardtrain.report.markdown import CODE_ROWS
from guardtrain.report.summary import RunSummary
from guardtrain.report.tab.charts import Charts, Window

_MOST_EVENTS = 1000


def key_of(summary: RunSummary) -> str:
    first = summary.parts[0]
    return terminal_text(f"{first.job}-{first.first_time:.6f}")


def as_row(summary: RunSummary, name: str | None = None) -> dict[str, Any]:
    verdict = verdict_of(summary)
    cells = report.table_row(summary, verdict, name)
    return {
        "id": key_of(summary),
        "cells": {title: terminal_text(text) for title, text in cells.items()},
        "tone": verdict.tone,
    }


def of_run(summary: RunSummary, most_points: int, window: Window = None) -> dict[str, Any]:
    charts, devices, leaks = Charts(summary, most_points, window), summary.devices, summary.leaks
    told = [(part, event) for part in summary.parts for event in report.folded(part.events)]
    standing = set(map(id, leaks))
    events = [
        _card(event.card)
        | {
            "number": number,
            "kind": terminal_text(event.kind),
            "place": terminal_text(report.event_place(part, event)),
            "step": event.step,
            "rank": event.rank,
            "holder": terminal_text(event.diagnosis.holder or "") if event.diagnosis else "",
            "chart": event.charted_on(devices) if devices and part in summary.main_parts else None,
            "stands": id(event) in standing,
        }
        for number, (part, event) in enumerate(told, start=1)
        if number > len(told) - _MOST_EVENTS or id(event) in standing
    ]
    told_of = {(each.diagnosis.cause, each.diagnosis.holder) for each in leaks if each.diagnosis}
    others = [
        each for each in summary.diagnoses if (each.cause, each.holder) not in told_of and each.steps_left is not None
    ]
    endings, restarts = report.endings(summary), len(summary.main_parts) - 1
    facts = [*endings[restarts:], *summary.levels, *(("Note", each) for each in summary.notes)]
    return {
        "facts": _card(Card("", tuple(facts)))["rows"],
        "attempts": _card(Card(format_count(restarts, "earlier attempt"), tuple(endings[:restarts]))),
        "diagnoses": [_card(report.diagnosis_card(each)) for each in others],
        "events": events,
        "background": charts.background(),
        "charts": list(charts.all()),
    }


def _card(card: Card) -> dict[str, Any]:
    rows = [(terminal_text(name), terminal_text(value), name in CODE_ROWS) for name, value in card.rows]
    return {"headline": terminal_text(card.headline), "rows": rows}
