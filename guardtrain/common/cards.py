"""The short card that tells of one growth or leak."""

from collections.abc import Iterable
from dataclasses import dataclass

Rows = list[tuple[str, str | None]]

USERS_SETTINGS = "your torch.compile settings"  # the words for the rung whose label is "user"
_ORDINALS = ("first", "second", "third")


@dataclass(frozen=True)
class Card:
    """A headline over named rows."""

    headline: str
    rows: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, headline: str, rows: Iterable[tuple[str, str | None]]) -> "Card":
        """Make a card of the rows that have a value."""
        return cls(headline, tuple((name, value) for name, value in rows if value))

    @property
    def text(self) -> str:
        """The card as the console shows it."""
        rows = (f"  {name + ':':<9} {value}".replace("\n", "\n" + " " * 12) for name, value in self.rows)
        return "\n".join([self.headline, *rows])


def about(count: float) -> str:
    """Write a count with two digits, since a forecast is no better than that."""
    return f"{float(f'{count:.2g}'):,.0f}"


def format_count(count: int, noun: str) -> str:
    """Write a count with its noun, in the plural where that is due."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def ordinal(number: int) -> str:
    """Write a place in a row, such as "first" or "12th"."""
    if number <= len(_ORDINALS):
        return _ORDINALS[number - 1]
    ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{ending}"


def format_duration(seconds: float) -> str:
    """Write a time in the largest unit of which it has at least two."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
