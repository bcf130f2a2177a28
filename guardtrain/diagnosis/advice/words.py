"""What a cause says of a finding."""

from typing import NamedTuple


class Words(NamedTuple):
    """`is_routine` if sound programs have it too, so that its release is not worth a line on the console."""

    explanation: str
    advice: str
    is_routine: bool = False
