"""An event as the log keeps it: with its card and its verdict as data, so that no reader has to parse its words."""

from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

import msgspec

from guardtrain.common.cards import Card
from guardtrain.common.message import LoggedVerdict
from guardtrain.events import Event
from guardtrain.log.format.series import Count


@dataclass(frozen=True, kw_only=True)
class LoggedEvent(Event):
    """An event, with what the report needs to show it.

    Attributes:
        card: The message, as a headline and rows.
        verdict: Whether the event declares a leak, doubts one or withdraws one.
        device: The device that the event is about, if any.
        batch: The place on the validation's x-axis, if the event came within a validation run.
    """

    card: Card
    verdict: LoggedVerdict | None = None
    device: str | None = None
    batch: int | None = None

    @property
    def event(self) -> Event:
        """The plain event that the user gets."""
        return Event(**{field.name: getattr(self, field.name) for field in fields(Event)})

    def charted_on(self, devices: list[str]) -> str:
        """Return the one of `devices` on whose chart the event is marked: its own, or else the first."""
        kind = (self.device or "").partition(":")[0]
        return kind if kind in devices else devices[0]

    def record_fields(self) -> dict[str, Any]:
        """Return the fields of the event's record, as plain data."""
        return {
            "event": asdict(self.event),
            "card": asdict(self.card),
            "verdict": self.verdict,
            "device": self.device,
            "batch": self.batch,
        }


class _LoggedFields(msgspec.Struct):
    """The fields that an event's record has besides the plain event."""

    card: Card
    verdict: Any
    device: str | None
    batch: Count | None = None


def from_record(event: Event, record: dict[str, Any]) -> LoggedEvent:
    """Return `event` with the further fields of its record. An unknown verdict becomes None.

    Raises:
        msgspec.ValidationError: If those fields are malformed.
    """
    logged = msgspec.convert(record, _LoggedFields)
    verdict = logged.verdict if logged.verdict in get_args(LoggedVerdict) else None
    return LoggedEvent(**vars(event), card=logged.card, verdict=verdict, device=logged.device, batch=logged.batch)
