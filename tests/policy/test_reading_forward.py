"""How far a stream is read forward."""

import pytest

from guardtrain.common.sizes import MIB
from guardtrain.policy.observations import Reading
from guardtrain.policy.reading_forward import ReadingForward


@pytest.mark.parametrize(
    ("gained_mib", "read"),
    [
        (lambda at: 0, 100),
        (lambda at: 800, 100),
        (lambda at: min(45, 3 * at), 100),
        (lambda at: at / 2, 100),
        (lambda at: at, 51),
    ],
)
def test_a_stream_is_read_forward_unless_that_would_leave_no_room(gained_mib, read):
    watch = ReadingForward()
    readings = ((at, Reading(gained_mib(at) * MIB, (100 + gained_mib(0)) * MIB)) for at in range(1, 101))
    assert next((at for at, host in readings if not watch.may_continue(host, at, 100 - at)), 100) == read
