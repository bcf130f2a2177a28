import math

import pytest

from guardtrain.common.sizes import GIB, MIB
from guardtrain.sensing.copying import UnseenCopies


def first_count(unseen_mib, room=100 * GIB):
    """The second at which a process of 2 GiB with four workers is counted. It is read ten times a second."""
    copies = UnseenCopies(0.0)
    copies.room = room
    copies.start(0, 2 * GIB)
    seconds = (tenths / 10 for tenths in range(10_000))
    return next((now for now in seconds if copies.need_a_count(unseen_mib(now) * MIB, 2 * GIB, 5, now)), None)


@pytest.mark.parametrize(
    ("unseen_mib", "second"),
    [
        (lambda now: 40, None),
        (lambda now: 200, 100),  # what new workers copy waits until the count is 0.1% of the time
        (lambda now: now, 100),
        (lambda now: 20 * now, 3.5),
        (lambda now: 200 * (now > 50), 50),
        (lambda now: 600, 0),
        (lambda now: math.inf, 0),
    ],
)
def test_copies_are_counted_at_once_only_if_they_are_fast_or_large(unseen_mib, second):
    assert first_count(unseen_mib) == pytest.approx(second, abs=0.3)


def test_with_little_room_nothing_of_note_waits():
    assert first_count(lambda now: 50, room=500 * MIB) == 0
