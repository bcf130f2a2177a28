"""The short card that tells of one growth or leak."""

from collections.abc import Iterable


def card(headline: str, rows: Iterable[tuple[str, str | None]]) -> str:
    """A headline over aligned rows. Rows without a value are left out."""
    return "\n".join([headline, *(f"  {name + ':':<9} {value}" for name, value in rows if value)])


def about(count: float) -> str:
    """A count to two digits, since a forecast is no better than that."""
    return f"{float(f'{count:.2g}'):,.0f}"


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
