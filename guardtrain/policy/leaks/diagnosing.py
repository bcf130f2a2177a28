"""When a growth is worth a diagnosis, and over how many steps."""

from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.leaks.states import State
from guardtrain.policy.observations import Observation
from guardtrain.policy.settings import HOST

FREE_DIAGNOSES = 8  # for each resource: a look may fall in a lull, and the rest of a cured growth needs its own
STEPS_A_DIAGNOSIS = 2_000  # earns one more: a second or so of work, against a minute or more of training
URGENT_BLOCKS = 32  # with the limit this near, a diagnosis is worth any budget
REDIAGNOSIS_RATIO = 1.5  # the growth must be this much larger before the same one is looked at again
PAST_BOUND_SHARE = 1 / 4  # of the threshold: this far past its holders' bound, something else grows
LULL_INTERVAL_SHARE = 1 / 5  # of the growth's age, since a buffer that over-allocates grows an eighth at a time
LULL_INTERVAL_FACTOR = 16  # bounds that interval, so that a diagnosis ends
EARLY_LOOK_STEPS = 8  # between two censuses, as a few steps of so small a rise are uneven
ROOM_TO_DIAGNOSE_BYTES = 16 * MIB  # a census of a small program takes a third of this


def is_diagnosis_due(growth: Growth, diagnoses_run: int) -> bool:
    """A run earns diagnoses by its steps. Only a second look at what is explained already has to be paid up front."""
    earned = growth.history.steps_run / STEPS_A_DIAGNOSIS - diagnoses_run
    has_credit = earned + FREE_DIAGNOSES >= 1
    is_past_bound = growth.remaining_bound < -PAST_BOUND_SHARE * growth.history.threshold
    if growth.state is State.RISING or is_past_bound:
        return has_credit or growth.forecast().steps_left < growth.blocks(URGENT_BLOCKS)
    if growth.grown < REDIAGNOSIS_RATIO * growth.grown_when_diagnosed:
        return False
    return earned >= 1 if growth.findings else has_credit  # with no findings, the last look may have fallen in a lull


def has_room_to_diagnose(now: Observation) -> bool:
    """A limit of the user's that is passed already is none that kills."""
    host = now.readings[HOST]
    return (host.room if host.room >= 0 else host.detected - host.level) >= ROOM_TO_DIAGNOSE_BYTES


def diagnosis_interval(growth: Growth) -> int:
    """The steps between two censuses."""
    least = EARLY_LOOK_STEPS if growth.is_early else thresholds.LOOK_STEPS
    interval = max(least, growth.blocks(thresholds.LOOK_BLOCKS))
    if growth.state is State.DIAGNOSED and not growth.findings:
        for_a_lull = int(LULL_INTERVAL_SHARE * (growth.history.count - growth.rise.start))
        interval = min(LULL_INTERVAL_FACTOR * interval, max(interval, for_a_lull))
    cycle = growth.history.detector.cycle_length
    if cycle and cycle <= 2 * interval:  # over whole epochs, what each one gives back cancels out
        interval = cycle * max(1, round(interval / cycle))
    return interval
