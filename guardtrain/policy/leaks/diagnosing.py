"""When a growth is worth a diagnosis, and over how many steps."""

from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.leaks.states import State
from guardtrain.policy.observations import Observation
from guardtrain.policy.settings import HOST

STEPS_A_DIAGNOSIS = 2_000  # earn one more diagnosis: a second or so of work, against a minute or more of training
_FREE_DIAGNOSES = 8  # for each resource: a diagnosis may fall in a lull, and the rest of a cured growth needs its own
_URGENT_BLOCKS = 32  # with the limit this near, a diagnosis is worth any budget
_REDIAGNOSIS_RATIO = 1.5  # a growth must be this much larger before it is diagnosed again
_PAST_BOUND_SHARE = 1 / 4  # of the threshold: this far past its holders' bound, something else grows
_LULL_INTERVAL_SHARE = 1 / 5  # of the growth's age, since a buffer that over-allocates grows an eighth at a time
_LULL_INTERVAL_FACTOR = 16  # times the usual interval is the most to wait out a lull, so that a diagnosis ends
_EARLY_LOOK_STEPS = 8  # between two censuses of an early growth, as a few steps of so small a rise are uneven
_ROOM_TO_DIAGNOSE_BYTES = 16 * MIB  # a census of a small program takes a third of this


def is_diagnosis_due(growth: Growth, diagnoses_run: int) -> bool:
    """Tell whether a growth needs a diagnosis, and the run can pay for it.

    A run earns diagnoses by its steps, and has a few on credit. A growth that is explained already gets no credit.
    """
    earned = growth.history.steps_run / STEPS_A_DIAGNOSIS - diagnoses_run
    has_credit = earned + _FREE_DIAGNOSES >= 1
    is_past_bound = growth.remaining_bound < -_PAST_BOUND_SHARE * growth.history.threshold
    if growth.state is State.RISING or is_past_bound:
        return has_credit or growth.forecast().steps_left < growth.blocks(_URGENT_BLOCKS)
    if growth.grown < _REDIAGNOSIS_RATIO * growth.grown_when_diagnosed:
        return False
    if growth.findings:
        return earned >= 1
    return has_credit  # the last diagnosis may have fallen in a lull


def has_room_to_diagnose(now: Observation) -> bool:
    """Tell whether the host has room for a census."""
    host = now.readings[HOST]
    room = host.room
    if room < 0:  # the user's limit is passed already, so it is none that kills
        room = host.detected - host.resident
    return room >= _ROOM_TO_DIAGNOSE_BYTES


def diagnosis_interval(growth: Growth) -> int:
    """Return the steps between a diagnosis's two censuses."""
    least = _EARLY_LOOK_STEPS if growth.is_early else thresholds.LOOK_STEPS
    interval = max(least, growth.blocks(thresholds.LOOK_BLOCKS))
    if growth.state is State.DIAGNOSED and not growth.findings:
        for_a_lull = int(_LULL_INTERVAL_SHARE * (growth.history.count - growth.rise.start))
        interval = min(_LULL_INTERVAL_FACTOR * interval, max(interval, for_a_lull))
    cycle = growth.history.detector.cycle_length
    if cycle and cycle <= 2 * interval:  # over whole epochs, what each one gives back cancels out
        interval = cycle * max(1, round(interval / cycle))
    return interval
