"""The text that is shown for a finding."""

from typing import NamedTuple


class Words(NamedTuple):
    """The ``Cause`` and ``Fix`` rows of a finding's card.

    Attributes:
        is_routine: Whether sound programs have this cause too, so that releasing its memory is not worth a line on
            the console.
    """

    explanation: str
    advice: str
    is_routine: bool = False
