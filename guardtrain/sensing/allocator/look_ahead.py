"""When to record a few steps and rehearse the coming ones, and what the last rehearsal still says.

The first look comes once the device's memory has climbed in two steps. The next comes when a third of the steps that
fit have run, so a job has a few looks in all, and the last ones are exact. A look that finds nothing kept doubles the
climb that the next one waits for.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.policy.observations import StepsThatFit
from guardtrain.sensing.allocator.model import AllocatorModel
from guardtrain.sensing.allocator.private_pools import is_private
from guardtrain.sensing.allocator.rehearsal import count_steps_before_validation_fails, count_steps_that_fit
from guardtrain.sensing.allocator.steps import (
    Cycle,
    Event,
    Step,
    events_in_history,
    find_cycle,
    guess_events,
    read_step,
)

_FIRST_CLIMB_BYTES = 16 * MIB  # a quarter of what counts as growth, so that the first card has its forecast
_LEAST_CLIMB_BYTES = MIB
_CLIMB_SHARE_OF_ROOM = 1 / 8
_FRESH_SHARE = 1 / 3  # of the steps that fit; a rehearsal in long strides may count twice too many
_RISES = 2  # one is a first validation, or a late buffer
_FEWEST_STEPS = 2  # the first only shows what the second frees
_LATEST_STEPS = 4
_STEADY_STEPS = 7  # steps that are alike for this long are taken to repeat, unless they have been seen to vary
_SAMPLE_STEPS = 17  # steps that do not repeat are recorded for this long
_MOST_BLOCKS = 1_000_000  # in use, for a snapshot, which then takes about two seconds
_HOST_BYTES_A_BLOCK = 4096  # of the host's room: two snapshots are held at once, and may take a quarter of it
_MOST_RECORDED_ACTIONS = 200_000  # in all those steps, which then take some 20 MiB of host memory
_MOST_ALLOCATIONS = 25_000  # in a step whose history is read, which takes some 35 MiB for a moment
_ENTRIES_AN_ALLOCATION = 4  # the history has one for the allocation, two for the free, and some for segments
_LONGEST_LOOK_STEPS = 64  # after these, a job that stays at its limit gets a rest of as many steps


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
    """

    def __init__(self, index: int) -> None:
        self.fit: StepsThatFit | None = None
        self._index = index
        self._rehearsed: _Rehearsed | None = None
        self._validation_batch: Step | None = None

        # The wait for a climb
        self._climb_needed = _FIRST_CLIMB_BYTES
        self._room_before_climb: float | None = None
        self._least_room = math.inf
        self._rises = 0
        self._rests_until = 0

        # The look that is under way
        self._segments: list[dict[str, Any]] | None = None  # as the last step left them
        self._recording: internals.AllocationRecording | None = None
        self._steps: deque[Step] = deque(maxlen=_SAMPLE_STEPS)
        self._freed_in_pause: list[Event] = []
        self._steps_without_cycle = 0
        self._is_guessing = False
        self._has_varied = False
        self._allocations_before = 0
        self._began_at = 0

    @property
    def is_looking(self) -> bool:
        """Tell whether steps are being recorded, so that each needs a call of `end_step`."""
        return self._segments is not None

    def end_step(self, steps_run: int, card: Card) -> None:
        """Take in a step that had a full reading."""
        self._note_room(card.room)
        if self.is_looking:
            self._record_step(card)
            self._conclude(steps_run, card)
        elif _has_too_many_blocks(card):
            self._rehearsed = None  # it could not be renewed
        elif self._is_due(steps_run, card):
            self._began_at = steps_run
            self._segments = self._own(internals.allocator_segments())
        if self.is_looking:
            self._begin_recording(card.stats)
        self.fit = self._what_is_left(steps_run, card.room)

    def break_off(self) -> None:
        """End the look that is under way."""
        self.pause()
        self._segments = None
        self._steps.clear()
        self._steps_without_cycle = 0
        self._freed_in_pause = []

    def pause(self) -> None:
        """End the recording that is under way, and keep the steps so far."""
        if self._recording is not None:
            self._recording.end()
        self._recording = None

    def begin_validation(self, stats: Mapping[str, Any]) -> None:
        """Stop recording steps. Record the first validation batch instead, once, if the job is known to climb."""
        self.pause()
        if self._rehearsed is not None and self._validation_batch is None:
            self._begin_recording(stats)

    def end_validation_batch(self, stats: Mapping[str, Any]) -> None:
        """Keep the batch that has just run, if it was recorded."""
        if self._validation_batch is None and self._has_history(stats):
            history = internals.allocator_snapshot()["device_traces"][self._index]
            self._validation_batch = read_step(events_in_history(history), before=None)
        self.pause()

    def resume(self, stats: Mapping[str, Any]) -> None:
        """Go on after a validation. What the last step carried over and is gone, such as gradients, was freed."""
        self.pause()
        if self._segments is None:
            return
        segments = self._own(internals.allocator_segments())
        carried = {survivor.address for survivor in self._steps[-1].survivors} if self._steps else set()
        changes = guess_events(_shared(self._segments), _shared(segments), swing=0)
        self._freed_in_pause += [event for event in changes if not event.is_allocation and event.address in carried]
        self._segments = segments
        self._begin_recording(stats)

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
        nearest = fit.least if fit.before_validation_fails is None else max(fit.before_validation_fails, _SAMPLE_STEPS)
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

    def _begin_recording(self, stats: Mapping[str, Any]) -> None:
        self._allocations_before = _allocations(stats)
        self._recording = internals.AllocationRecording.begin(_ENTRIES_AN_ALLOCATION * _MOST_ALLOCATIONS)

    def _has_history(self, stats: Mapping[str, Any]) -> bool:
        """Tell whether the recording is the guard's own, and short enough to read."""
        is_on = self._recording is not None and self._recording.is_on
        return is_on and _allocations(stats) - self._allocations_before <= _MOST_ALLOCATIONS

    def _record_step(self, card: Card) -> None:
        assert self._segments is not None
        is_guessing = not self._has_history(card.stats)
        if is_guessing:
            segments = self._own(internals.allocator_segments())
            events = guess_events(_shared(self._segments), _shared(segments), swing=card.swing)
        else:
            snapshot = internals.allocator_snapshot()
            segments = self._own(snapshot["segments"])
            events = _outside_private_pools(events_in_history(snapshot["device_traces"][self._index]), segments)
        self.pause()
        if is_guessing != self._is_guessing:
            self._steps.clear()
        self._is_guessing = is_guessing
        self._segments = segments
        self._steps.append(read_step([*self._freed_in_pause, *events], self._steps[-1] if self._steps else None))
        self._freed_in_pause = []

    def _conclude(self, steps_run: int, card: Card) -> None:
        """Rehearse, if that would tell something new. End the look once it has seen enough, and the limit is far."""
        cycle = self._find_cycle()
        self._steps_without_cycle = self._steps_without_cycle + 1 if cycle is None else 0
        steps = list(self._steps)
        is_too_large = sum(len(step.actions) for step in steps) > _MOST_RECORDED_ACTIONS
        is_full = len(steps) == _SAMPLE_STEPS or is_too_large
        if is_too_large and len(steps) > _LATEST_STEPS:
            self._steps.popleft()
        if cycle is None:
            if self._steps_without_cycle >= _SAMPLE_STEPS:
                self._wait_for_a_climb(card.room)
            return
        if self._is_guessing:
            cycle = cycle._replace(is_exact=False)
        self._has_varied |= is_full and not cycle.is_exact
        is_steady = cycle.is_exact and len(steps) >= _STEADY_STEPS and not self._has_varied
        has_seen_enough = is_full or is_steady
        if self._is_news(cycle, steps_run, card, has_seen_enough=has_seen_enough):
            self._rehearsed = _Rehearsed(
                self._rehearse(cycle, card), steps_run, card.room, cycle.is_exact, has_seen_enough
            )
        assert self._rehearsed is not None
        if steps_run - self._began_at >= _LONGEST_LOOK_STEPS:
            self._rests_until = steps_run + _LONGEST_LOOK_STEPS
            self.break_off()
        elif has_seen_enough and self._rehearsed.fit.least * _FRESH_SHARE > _SAMPLE_STEPS / 2:
            self.break_off()

    def _rehearse(self, cycle: Cycle, card: Card) -> StepsThatFit:
        new_model = partial(self._new_model, card)
        fit = count_steps_that_fit(new_model, cycle, room=card.room)
        batch = self._validation_batch
        if batch is None:
            return fit
        steps = count_steps_before_validation_fails(new_model, cycle, batch, steps_that_fit=fit.least)
        return replace(fit, before_validation_fails=steps)

    def _find_cycle(self) -> Cycle | None:
        """Find the cycle of all recorded steps, or else of the latest: an epoch's end may have freed much before."""
        steps = list(self._steps)
        if len(steps) < _FEWEST_STEPS:
            return None
        cycle = find_cycle(steps)
        if cycle is None and len(steps) > _LATEST_STEPS and (cycle := find_cycle(steps[-_LATEST_STEPS:])):
            self._steps = deque(steps[-_LATEST_STEPS:], maxlen=_SAMPLE_STEPS)
        return cycle

    def _is_news(self, cycle: Cycle, steps_run: int, card: Card, *, has_seen_enough: bool) -> bool:
        """Tell whether a new rehearsal could differ by much from the last."""
        last = self._rehearsed
        if last is None or self._is_stale(steps_run, card.room) or cycle.is_exact != last.is_exact:
            return True
        has_new_largest = not cycle.is_exact and max(cycle.steps, key=lambda step: step.swing) is self._steps[-1]
        return has_new_largest or (has_seen_enough and not last.has_seen_enough)

    def _wait_for_a_climb(self, room: float) -> None:
        self.break_off()
        self._rehearsed = None
        self._climb_needed *= 2
        self._room_before_climb = min(room, self._least_room)
        self._rises = 0

    def _new_model(self, card: Card) -> AllocatorModel:
        assert self._segments is not None
        in_private_pools = sum(segment["total_size"] for segment in self._segments if is_private(segment))
        max_split_size = card.stats["max_split_size"]
        return AllocatorModel(
            _shared(self._segments),
            capacity=card.capacity - in_private_pools,
            max_split_size=max_split_size if max_split_size > 0 else math.inf,
        )

    def _own(self, segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [segment for segment in segments if segment["device"] == self._index]


def _allocations(stats: Mapping[str, Any]) -> int:
    return int(stats["allocation"]["all"]["allocated"])


def _has_too_many_blocks(card: Card) -> bool:
    most = min(_MOST_BLOCKS, card.host_room / _HOST_BYTES_A_BLOCK)
    return bool(card.stats["allocation"]["all"]["current"] > most)


def _shared(segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [segment for segment in segments if not is_private(segment)]


def _outside_private_pools(events: list[Event], segments: list[dict[str, Any]]) -> list[Event]:
    for segment in filter(is_private, segments):
        addresses = range(segment["address"], segment["address"] + segment["total_size"])
        events = [event for event in events if event.address not in addresses]
    return events
