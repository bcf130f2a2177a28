"""Sizes as people type and read them."""

import math
import numbers
import re
from dataclasses import dataclass

KIB = 2**10
MIB = 2**20
GIB = 2**30

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {_letter + suffix: 1024**_power for suffix in ("", "i", "ib")}
    _UNITS[_letter + "b"] = 1000**_power
_SIZE = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*|%)", re.ASCII)
_EXAMPLES = "Use bytes as a number, a size such as '512MiB', '1.5G' or '2GB', or a share such as '10%'."


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share (0 to 1) of a limit that is known later."""

    amount: float
    is_share: bool = False

    def of(self, limit: float) -> float:
        """Return the size in bytes, under this limit."""
        return self.amount * limit if self.is_share else self.amount


def parse_size(value: object, option: str) -> Size:
    """Read the value of `option` as a size.

    Raises:
        ValueError: If it is unreadable, not positive, a share over 100%, or under 1 MiB.
    """
    given = f"{option}={value!r}"
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        unit = ""
    elif isinstance(value, str) and (match := _SIZE.fullmatch(" ".join(value.lower().split()))):
        number = float(match[1])
        unit = match[2]
    else:
        raise ValueError(f"{given} is not a size. {_EXAMPLES}")
    if unit != "%" and unit not in _UNITS:
        raise ValueError(f"{given} has the unknown unit {unit!r}. {_EXAMPLES}")
    amount = number * _UNITS.get(unit, 1)
    if not math.isfinite(amount) or amount <= 0:
        raise ValueError(f"{given} must be a positive, finite size. {_EXAMPLES}")
    if unit == "%":
        if number > 100:
            raise ValueError(f"{given} is more than the whole limit. Use a share up to '100%', or a size.")
        return Size(number / 100, is_share=True)
    if not unit and amount < MIB:
        guess = f"{number * 100:g}%" if number < 1 else f"{number:g}MiB"
        raise ValueError(f"{given} is under 1 MiB, so its unit seems forgotten: did you mean {guess!r}? {_EXAMPLES}")
    return Size(amount)


def format_size(nbytes: float) -> str:
    """Write a size with about three digits: ``16 KiB``, ``0.50 MiB``, ``212 MiB``, ``8 GiB``."""
    size = abs(nbytes)
    if size >= GIB:
        return f"{nbytes / GIB:,.2f}".rstrip("0").rstrip(".") + " GiB"
    if size >= 10 * MIB:
        return f"{nbytes / MIB:,.0f} MiB"
    if size >= 0.1 * MIB:
        return f"{nbytes / MIB:,.2f} MiB"
    if size >= KIB:
        return f"{nbytes / KIB:.0f} KiB"
    return f"{nbytes:.0f} B"
