"""The states of a growth, and every way from one to another."""

from enum import Enum


class State(Enum):
    """Where a growth stands."""

    RISING = "rising"  # seen on the curve, and waiting for a diagnosis
    DIAGNOSING = "diagnosing"
    DIAGNOSED = "diagnosed"  # its findings are judged as evidence arrives
    ON_TRIAL = "on trial"  # the job runs on a lower rung, to see whether it stops
    CURED = "cured"  # a lower rung stopped it, or new workers did for now
    RELEASING = "releasing"  # a release keeps it in check
    ENDED = "ended"


class Trigger(Enum):
    """What moves a growth to another state. The values are the words of the manual's table."""

    DIAGNOSIS_STARTED = "a diagnosis starts"
    DIAGNOSED = "the diagnosis ends"
    OUTRUN = "a steeper rise takes its place"
    LEVELLED_OFF = "the curve is flat"
    SLOWED = "it slows before it is explained"
    EMPTIED = "its holders were emptied"
    RELEASE_WORKED = "a garbage collection or `malloc_trim` freed it"
    RELEASE_LAPSED = "freeing the memory no longer works"
    WORKERS_RECYCLED = "the workers are replaced"
    TRIAL_STARTED = "compilation is suspected, and it is time to try another backend"
    RUNG_FAILED = "it continues, and there is another backend to try"
    PART_LEFT = "it has stopped, and a submodule may return to its earlier backend"
    RUNG_HELPED = "another backend stops it, or slows it"
    TRIAL_FAILED = "it continues, and every backend has been tried"
    SUPERSEDED = "the same remedy cures a later growth"
    FAULT = "a feature of the guard fails"


TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.RISING: {
        Trigger.DIAGNOSIS_STARTED: State.DIAGNOSING,
        Trigger.OUTRUN: State.ENDED,
        Trigger.LEVELLED_OFF: State.ENDED,
        Trigger.WORKERS_RECYCLED: State.CURED,
    },
    State.DIAGNOSING: {
        Trigger.DIAGNOSED: State.DIAGNOSED,
        Trigger.WORKERS_RECYCLED: State.CURED,
        Trigger.FAULT: State.DIAGNOSED,
    },
    State.DIAGNOSED: {
        Trigger.DIAGNOSIS_STARTED: State.DIAGNOSING,
        Trigger.RELEASE_WORKED: State.RELEASING,
        Trigger.WORKERS_RECYCLED: State.CURED,
        Trigger.TRIAL_STARTED: State.ON_TRIAL,
        Trigger.OUTRUN: State.ENDED,
        Trigger.LEVELLED_OFF: State.ENDED,
        Trigger.SLOWED: State.ENDED,
        Trigger.EMPTIED: State.ENDED,
    },
    State.ON_TRIAL: {
        Trigger.RUNG_FAILED: State.ON_TRIAL,
        Trigger.PART_LEFT: State.ON_TRIAL,
        Trigger.RUNG_HELPED: State.CURED,
        Trigger.TRIAL_FAILED: State.DIAGNOSED,
        Trigger.FAULT: State.DIAGNOSED,
    },
    State.CURED: {
        Trigger.SUPERSEDED: State.ENDED,
    },
    State.RELEASING: {
        Trigger.RELEASE_LAPSED: State.ENDED,
        Trigger.SUPERSEDED: State.ENDED,
        Trigger.FAULT: State.ENDED,
    },
    State.ENDED: {},
}
