"""When to record a few steps and rehearse the coming ones, and what the last rehearsal still says.

The first look comes once the device's memory has climbed in two steps. The next comes when a third of the steps that
fit have run, so a job has a few looks in all, and the last ones are exact. A look that finds nothing kept doubles the
climb that the next one waits for.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from guardtrain.common.sizes import MIB
from guardtrain.policy.observations import StepsThatFit
from guardtrain.sensing.allocator.recorder import SAMPLE_STEPS, StepRecorder
from guardtrain.sensing.allocator.rehearsal import count_steps_before_validation_fails, count_steps_that_fit
from guardtrain.sensing.allocator.steps import Cycle

_FIRST_CLIMB_BYTES = 16 * MIB  # a quarter of what counts as growth, so that the first card has its forecast
_LEAST_CLIMB_BYTES = MIB
_CLIMB_SHARE_OF_ROOM = 1 / 8
_RISES = 2  # one is a first validation, or a late buffer
_FRESH_SHARE = 1 / 3  # of the steps that fit; a rehearsal in long strides may count twice too many
_STEADY_STEPS = 7  # steps that are alike for this long are taken to repeat, unless they have been seen to vary
_LONGEST_LOOK_STEPS = 64  # after these, a job that stays at its limit gets a rest of as many steps
_MOST_BLOCKS = 1_000_000  # in use, for a snapshot, which then takes about two seconds
_HOST_BYTES_A_BLOCK = 4096  # of the host's room: two snapshots are held at once, and may take a quarter of it


class Card(NamedTuple):
    """The state of a device after a step, in bytes.

    Attributes:
        capacity: The most that the allocator can have.
        room: What of that is neither in use nor in a private pool.
        swing: What a step is known to need on top, for a moment.
        stats: Torch's counters.
        host_room: What is left of the host's memory, in which a snapshot is made.
    """

    capacity: float
    room: float
    swing: float
    stats: Mapping[str, Any]
    host_room: float


class _Rehearsed(NamedTuple):
    """The outcome of a rehearsal, with the step after which it was made, the room then, and what it rested on."""

    fit: StepsThatFit
    steps_run: int
    room: float
    is_exact: bool
    has_seen_enough: bool


class LookAhead:
    """Keeps a count of the steps that still fit in one device's allocator, while the job's memory climbs.

    Attributes:
        fit: That count as of the latest step, or None if nothing is known to climb.
        recorder: It is on while a look is under way.
    """

    def __init__(self, index: int) -> None:
        self.fit: StepsThatFit | None = None
        self.recorder = StepRecorder(index)
        self._rehearsed: _Rehearsed | None = None

        # The wait for a climb
        self._climb_needed = _FIRST_CLIMB_BYTES
        self._room_before_climb: float | None = None
        self._least_room = math.inf
        self._rises = 0
        self._rests_until = 0

        # The look that is under way
        self._began_at = 0
        self._steps_without_cycle = 0
        self._has_varied = False

    def end_step(self, steps_run: int, card: Card) -> None:
        """Take in a step that had a full reading."""
        self._note_room(card.room)
        if self.recorder.is_on:
            self.recorder.end_step(card.stats, swing=card.swing)
            self._conclude(steps_run, card)
        elif _has_too_many_blocks(card):
            self._rehearsed = None  # it could not be renewed
        elif self._is_due(steps_run, card):
            self._began_at = steps_run
            self._steps_without_cycle = 0
            self.recorder.start(card.stats)
        self.fit = self._what_is_left(steps_run, card.room)

    def begin_validation(self, stats: Mapping[str, Any]) -> None:
        """Note that a validation run begins. Only a job that is known to climb has a batch of it recorded."""
        self.recorder.begin_validation(stats, wants_a_batch=self._rehearsed is not None)

    # When to look

    def _note_room(self, room: float) -> None:
        if self._room_before_climb is None:
            self._room_before_climb = room
        elif room < self._least_room:
            self._rises += 1
        self._least_room = min(self._least_room, room)

    def _is_due(self, steps_run: int, card: Card) -> bool:
        if steps_run < self._rests_until:
            return False
        if self._rehearsed is not None:
            return self._is_stale(steps_run, card.room)
        assert self._room_before_climb is not None
        for_the_room = max(_LEAST_CLIMB_BYTES, _CLIMB_SHARE_OF_ROOM * (card.room - card.swing))
        return self._rises >= _RISES and self._room_before_climb - card.room >= min(self._climb_needed, for_the_room)

    def _is_stale(self, steps_run: int, room: float) -> bool:
        assert self._rehearsed is not None
        fit = self._rehearsed.fit
        nearest = fit.least if fit.before_validation_fails is None else max(fit.before_validation_fails, SAMPLE_STEPS)
        return max(self._steps_since(steps_run, room)) >= _FRESH_SHARE * min(nearest, fit.least)

    def _steps_since(self, steps_run: int, room: float) -> tuple[float, float]:
        """Return how far the job has come since the rehearsal: by its steps, and by the room that has gone."""
        assert self._rehearsed is not None
        return steps_run - self._rehearsed.steps_run, (self._rehearsed.room - room) / self._rehearsed.fit.gain

    def _what_is_left(self, steps_run: int, room: float) -> StepsThatFit | None:
        if self._rehearsed is None:
            return None
        fit = self._rehearsed.fit
        gone = round(min(self._steps_since(steps_run, room)))  # a leak may have paused, or been given back
        fails_in = None if fit.before_validation_fails is None else max(0, fit.before_validation_fails - gone)
        return StepsThatFit(max(0, fit.least - gone), max(0, fit.most - gone), fit.gain, fails_in)

    # Looking

    def _conclude(self, steps_run: int, card: Card) -> None:
        """Rehearse, if that would tell something new. End the look once it has seen enough, and the limit is far."""
        recorder = self.recorder
        cycle = recorder.cycle()
        if cycle is None:
            self._steps_without_cycle += 1
            if self._steps_without_cycle >= SAMPLE_STEPS:
                self._wait_for_a_climb(card.room)
            return
        self._steps_without_cycle = 0
        self._has_varied |= recorder.is_full and not cycle.is_exact
        is_steady = cycle.is_exact and len(recorder.steps) >= _STEADY_STEPS and not self._has_varied
        has_seen_enough = recorder.is_full or is_steady
        if self._is_news(cycle, steps_run, card, has_seen_enough=has_seen_enough):
            fit = self._rehearse(cycle, card)
            self._rehearsed = _Rehearsed(fit, steps_run, card.room, cycle.is_exact, has_seen_enough)
        assert self._rehearsed is not None
        if steps_run - self._began_at >= _LONGEST_LOOK_STEPS:
            self._rests_until = steps_run + _LONGEST_LOOK_STEPS
            recorder.stop()
        elif has_seen_enough and self._rehearsed.fit.least * _FRESH_SHARE > SAMPLE_STEPS / 2:
            recorder.stop()

    def _is_news(self, cycle: Cycle, steps_run: int, card: Card, *, has_seen_enough: bool) -> bool:
        """Tell whether a new rehearsal could differ by much from the last."""
        last = self._rehearsed
        if last is None or self._is_stale(steps_run, card.room) or cycle.is_exact != last.is_exact:
            return True
        largest = max(cycle.steps, key=lambda step: step.swing)
        has_new_largest = not cycle.is_exact and largest is self.recorder.steps[-1]
        return has_new_largest or (has_seen_enough and not last.has_seen_enough)

    def _rehearse(self, cycle: Cycle, card: Card) -> StepsThatFit:
        new_model = partial(self.recorder.new_model, card.stats, card.capacity)
        fit = count_steps_that_fit(new_model, cycle, room=card.room)
        batch = self.recorder.validation_batch
        if batch is None:
            return fit
        steps = count_steps_before_validation_fails(new_model, cycle, batch, steps_that_fit=fit.least)
        return replace(fit, before_validation_fails=steps)

    def _wait_for_a_climb(self, room: float) -> None:
        self.recorder.stop()
        self._rehearsed = None
        self._climb_needed *= 2
        self._room_before_climb = min(room, self._least_room)
        self._rises = 0


def _has_too_many_blocks(card: Card) -> bool:
    most = min(_MOST_BLOCKS, card.host_room / _HOST_BYTES_A_BLOCK)
    return bool(card.stats["allocation"]["all"]["current"] > most)
