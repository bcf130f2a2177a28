"""An event as the log keeps it: with its card and its verdict as data, so that no reader needs its words."""

import re
from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

from guardtrain.common.cards import Card
from guardtrain.common.message import LoggedVerdict
from guardtrain.events import Event

_ROW = re.compile(r"  ([A-Z][A-Za-z ]{1,11}): +(.*)")
_STEP_AGAIN = re.compile(r"^stopped after step [\d,]+: ")


@dataclass(frozen=True, kw_only=True)
class LoggedEvent(Event):
    """`device` is the one that it is about, if any."""

    card: Card
    verdict: LoggedVerdict | None = None
    device: str | None = None

    @property
    def event(self) -> Event:
        """As the user gets it."""
        return Event(**{each.name: getattr(self, each.name) for each in fields(Event)})

    def charted_on(self, devices: list[str]) -> str:
        """The one that it is about, or else the first."""
        kind = (self.device or "").partition(":")[0]
        return kind if kind in devices else devices[0]

    def record_fields(self) -> dict[str, Any]:
        return {"event": asdict(self.event), "card": asdict(self.card), "verdict": self.verdict, "device": self.device}


def from_record(event: Event, record: dict[str, Any]) -> LoggedEvent:
    """Add what its record has besides.

    Raises:
        KeyError, TypeError: If those fields are malformed.
    """
    if "card" not in record:
        return from_message(event)
    headline, rows = record["card"]["headline"], tuple(map(tuple, record["card"]["rows"]))
    texts = [headline, record["device"] or "", *(text for row in rows for text in row)]
    if any(len(row) != 2 for row in rows) or not all(isinstance(text, str) for text in texts):
        raise TypeError("a card is not made of text")
    verdict = record["verdict"] if record["verdict"] in get_args(LoggedVerdict) else None
    return LoggedEvent(**vars(event), card=Card(headline, rows), verdict=verdict, device=record["device"])


def from_message(event: Event) -> LoggedEvent:
    """For a record of 0.1.0, which has only the message. Nothing else reads words back."""
    rows = [("", "")]
    for line in _STEP_AGAIN.sub("", event.message).split("\n"):
        if rows[0][1] and (match := _ROW.fullmatch(line)):
            rows.append((match[1], match[2]))
        else:  # a line that is no row continues the one before
            rows[-1] = (rows[-1][0], f"{rows[-1][1]} {line.strip()}".strip())
    verdict: LoggedVerdict | None = None
    # The warning that a limit is near is a notice with the leak's diagnosis too.
    is_over = event.diagnosis is not None and event.diagnosis.steps_left is None
    if event.kind == "leak":
        verdict = "unconfirmed" if "(unconfirmed)" in event.message.partition("\n")[0] else "leak"
    elif event.kind == "notice" and is_over and "withdrawn" in event.message:
        verdict = "withdrawn"
    device = event.diagnosis.device if event.diagnosis else event.message.partition(" ")[0]
    return LoggedEvent(**vars(event), card=Card(rows[0][1], tuple(rows[1:])), verdict=verdict, device=device)
