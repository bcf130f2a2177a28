"""When a growth is worth a diagnosis, and over how many steps."""

from guardtrain.policy import thresholds
from guardtrain.policy.leaks.growth import Growth
from guardtrain.policy.leaks.states import State
from guardtrain.policy.observations import Observation
from guardtrain.policy.settings import HOST


def is_diagnosis_due(growth: Growth, diagnoses_run: int) -> bool:
    """A run earns diagnoses by its steps. Only a second look at what is explained already has to be paid up front."""
    earned = growth.history.steps_run / thresholds.STEPS_A_DIAGNOSIS - diagnoses_run
    has_credit = earned + thresholds.FREE_DIAGNOSES >= 1
    is_past_bound = growth.remaining_bound < -thresholds.PAST_BOUND_SHARE * growth.history.threshold
    if growth.state is State.RISING or is_past_bound:
        return has_credit or growth.forecast().steps_left < growth.blocks(thresholds.URGENT_BLOCKS)
    if growth.grown < thresholds.REDIAGNOSIS_RATIO * growth.grown_when_diagnosed:
        return False
    return earned >= 1 if growth.findings else has_credit  # with no findings, the last look may have fallen in a lull


def has_room_to_diagnose(now: Observation) -> bool:
    """A limit of the user's that is passed already is none that kills."""
    host = now.readings[HOST]
    return (host.room if host.room >= 0 else host.detected - host.level) >= thresholds.ROOM_TO_DIAGNOSE_BYTES


def diagnosis_interval(growth: Growth) -> int:
    """The steps between two censuses."""
    least = thresholds.EARLY_LOOK_STEPS if growth.is_early else thresholds.LOOK_STEPS
    interval = max(least, growth.blocks(thresholds.LOOK_BLOCKS))
    if growth.state is State.WATCHING and not growth.findings:
        for_a_lull = int(thresholds.LULL_INTERVAL_SHARE * (growth.history.count - growth.rise.start))
        interval = min(thresholds.LULL_INTERVAL_FACTOR * interval, max(interval, for_a_lull))
    cycle = growth.history.detector.cycle_length
    if cycle and cycle <= 2 * interval:  # over whole epochs, what each one gives back cancels out
        interval = cycle * max(1, round(interval / cycle))
    return interval
