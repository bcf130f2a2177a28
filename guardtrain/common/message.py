"""A message, which is what any feature hands to the engine to have an event recorded."""

import logging
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from guardtrain.common.cards import Card
from guardtrain.common.faults import Faults, Feature
from guardtrain.events import Diagnosis, Kind

LoggedVerdict = Literal["leak", "unconfirmed", "withdrawn"]

STOP_ENDS_THE_PROGRAM = "the program ends with MemoryLimitReached."


@dataclass(frozen=True)
class Message:
    """A message is an event that has no step and no rank yet.

    Attributes:
        level: Its logging level on the console.
        device: What it is about, if it has no diagnosis to say so.
        lead: The text that goes before the card where the step is not shown beside it.
        on_all_ranks: Whether every rank has it too. Then it is not passed on, and only rank 0 shows it.
    """

    kind: Kind
    card: Card
    diagnosis: Diagnosis | None = None
    level: int = logging.WARNING
    verdict: LoggedVerdict | None = None
    device: str | None = None
    checkpoint: str | None = None
    lead: str = ""
    on_all_ranks: bool = False

    @property
    def text(self) -> str:
        """The message as the console shows it."""
        return self.lead + self.card.text

    def with_row(self, name: str, value: str | None) -> "Message":
        """Return a copy whose card has one more row, if that has a value."""
        return replace(self, card=Card.of(self.card.headline, [*self.card.rows, (name, value)]))


def notice(text: str, *, level: int = logging.WARNING, on_all_ranks: bool = False) -> Message:
    """Make a message that is only a line of text."""
    return Message("notice", Card(text), level=level, on_all_ranks=on_all_ranks)


def describe_fault(feature: Feature, error: Exception) -> str:
    """Return the notice for a feature that has failed."""
    return f"{feature.value} failed, and is off for this run. Training goes on. {type(error).__name__}: {error}"


class EventSink(Protocol):
    """Where a feature's messages go.

    Attributes:
        step: The step at which an event is recorded.
        faults: The faults of this run, each of which gets a notice.
    """

    step: int
    faults: Faults

    def emit(self, message: Message) -> None:
        """Record the message as an event."""
