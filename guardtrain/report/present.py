"""How a job stands now. Only a job that still runs has a forecast, which is counted from its latest step."""

from typing import NamedTuple

from guardtrain.common.cards import Card, about, format_duration
from guardtrain.common.sizes import MIB, format_size
from guardtrain.log.format.curves import STEPS_LEFT, device_title, size_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.stage_log import StageLog


class Forecast(NamedTuple):
    """When one rank will reach a limit.

    Attributes:
        device: ``"host"`` or the kind of device whose memory runs out, or None for another resource.
        steps: The steps that are left.
        seconds: The time that they will take, if that is known.
        text: The same as a sentence.
    """

    rank: int
    device: str | None
    steps: float
    seconds: float | None
    text: str


def forecast_of(stage: StageLog) -> Forecast | None:
    """Return the forecast of the rank that will reach a limit first."""
    if not stage.alive:
        return None
    forecasts = (forecast_of_rank(stage.of_rank(rank)) for rank in sorted(stage.ranks))
    return min(filter(None, forecasts), key=lambda forecast: forecast.steps, default=None)


def forecast_of_rank(stage: StageLog) -> Forecast | None:
    """Return the forecast of the rank whose series the stage has."""
    terms = stage.series.forecast
    left = stage.series.curves.get(STEPS_LEFT)
    if not (stage.alive and terms and left):
        return None
    steps = max(0.0, left.last.step + left.last.value - stage.last_step)
    seconds = steps * terms.seconds_a_step if terms.seconds_a_step else None
    when = f"in about {about(steps)} steps" if steps >= 2 else "at any step now"
    if seconds is not None and steps >= 2:
        when += f" ({format_duration(seconds)})"

    subject = "the job" if terms.device is None else f"{device_title(terms.device).replace('Host', 'host')} memory"
    if stage.world_size > 1:
        subject += f" on rank {stage.rank}"
    limit = terms.limit or _describe_limit(stage, terms.device or "host")
    if terms.last_step is not None and terms.last_step - stage.last_step < steps:
        to_go = max(0, terms.last_step - stage.last_step)
        danger = "the limit is reached" if terms.device is None else "memory runs out"
        text = f"The run will finish in about {about(to_go)} steps, before {danger}: "
        text += f"{subject} would reach {limit} {when}."
    else:
        text = f"{subject[0].upper()}{subject[1:]} reaches {limit} {when}."
    return Forecast(stage.rank, terms.device, steps, seconds, text)


def _describe_limit(stage: StageLog, device: str) -> str:
    curves = stage.series.curves
    limit = curves.get(size_tag(device, "limit"))
    words = f"its {format_size(limit.last.value * MIB)} limit" if limit else "its limit"
    return f"{words}, counting the disk," if size_tag(device, "spilled") in curves else words


def card_of(event: LoggedEvent) -> Card:
    """Return an event's card without its forecast, which was true only at the event's step."""
    has_forecast = event.diagnosis is not None and event.diagnosis.steps_left is not None
    if event.kind not in ("growth", "leak") or not has_forecast:
        return event.card
    return Card.of(event.card.headline, (row for row in event.card.rows if row[0] != "Outlook"))
