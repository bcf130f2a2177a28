"""A run's story as text and as JSON."""

import json
import math
import os
from dataclasses import asdict
from datetime import datetime
from typing import Any

from guardtrain.events import Diagnosis, Event
from guardtrain.outputs.cards import about, card, format_duration
from guardtrain.outputs.markdown import split_card
from guardtrain.outputs.story import Part, Story
from guardtrain.outputs.text import terminal_text
from guardtrain.sizes import format_size

REPORT_FORMAT = 1


def short_path(folder: str) -> str:
    """Relative to the working folder, if it lies within."""
    inside = os.path.join(os.getcwd(), "").replace(os.sep, "/")
    return (folder + "/").removeprefix(inside).rstrip("/") or "."


def overview(story: Story) -> list[tuple[str, str]]:
    rows = [("Run", short_path(story.decisive.folder))]
    for part in story.parts:
        name = "Resumed" if part.stage == "fit" and part.resumed else part.stage.capitalize()
        where = "" if part.folder == story.decisive.folder else f" in {short_path(part.folder)}"
        ranks = f" on {part.world_size} ranks" if part.world_size > 1 else ""
        rows.append((name, f"from step {part.first_step:,}{ranks}{where}; {part.ending} ({_period(part)})"))
    return [*rows, *story.levels, *(("Note", note) for note in story.notes)]


def event_place(part: Part, event: Event) -> str:
    stage = "" if part.stage == "fit" else f"{part.stage} "
    return f"{stage}step {event.step:,}" + (f", rank {event.rank}" if part.world_size > 1 or event.rank else "")


def diagnosis_card(diagnosis: Diagnosis) -> tuple[str, list[tuple[str, str]]]:
    where = "host" if diagnosis.device == "cpu" else diagnosis.device
    left = None if diagnosis.steps_left is None else f"{about(diagnosis.steps_left)} steps to the limit, when diagnosed"
    rows = [("Held by", diagnosis.holder), ("Line", diagnosis.location), ("Outlook", left), ("Fix", diagnosis.advice)]
    rate = f", {format_size(diagnosis.bytes_per_step)} a step" if diagnosis.bytes_per_step else ""
    return f"{diagnosis.cause} in {where} memory{rate}", [(name, value) for name, value in rows if value]


def as_text(story: Story) -> str:
    blocks = [card(story.verdict, overview(story))]
    if diagnoses := story.diagnoses:
        blocks.append(_section("Diagnoses", [card(*diagnosis_card(each)) for each in diagnoses]))
    if story.events:
        told = [(part, event) for part in story.parts for event in part.events]
        blocks.append(_section("Events", [f"{event_place(*each)}, {_brief(each[1])}" for each in told]))
    return terminal_text("\n\n".join(blocks))


def as_json(story: Story) -> str:
    last = story.decisive
    tags = sorted({tag for part in story.main_parts for tag in part.curves})
    report = {
        "format": REPORT_FORMAT,
        "run": last.folder,
        "verdict": story.verdict,
        "ended": last.ended,
        "error": last.error,
        "last_step": story.main_parts[-1].last_step,
        "leaks": [asdict(event) for event in story.leaks],
        "events": [{**asdict(event), "stage": part.stage} for part in story.parts for event in part.events],
        "diagnoses": [asdict(each) for each in story.diagnoses],
        "curves": {tag: _extremes(story, tag) for tag in tags},
        "parts": [{name: getattr(part, name) for name in _PART_FIELDS} for part in story.parts],
        "notes": story.notes,
    }
    return json.dumps(report, indent=2)


_PART_FIELDS = ("folder", "job", "stage", "resumed", "world_size", "first_step", "last_step", "ended", "error")


def _extremes(story: Story, tag: str) -> dict[str, Any]:
    curves = story.curves(tag)
    step, peak = max((curve.peak for curve in curves), key=lambda point: point[1])
    return {"first": curves[0].points[0][1], "last": curves[-1].last[1], "peak": peak, "peak_step": step}


def _brief(event: Event) -> str:
    headline, rows = split_card(event.message)
    # The rows of a growth are repeated by its leak or its diagnosis.
    return card(f"{event.kind}: {headline}", [] if event.kind == "growth" else rows)


def _section(title: str, items: list[str]) -> str:
    return "\n  ".join([title, *(line for item in items for line in item.split("\n"))])


def _period(part: Part) -> str:
    seconds = part.last_time - part.first_time
    try:
        last = datetime.fromtimestamp(part.last_time).strftime("%Y-%m-%d %H:%M:%S")
    except (OverflowError, ValueError, OSError):
        last = "an unknown time"
    return f"{format_duration(seconds)}, until {last}" if math.isfinite(seconds) else f"until {last}"
