"""Recording what real steps ask of one device's allocator."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from guardtrain import torch_internals as internals
from guardtrain.sensing.allocator.model import AllocatorModel
from guardtrain.sensing.allocator.private_pools import is_private
from guardtrain.sensing.allocator.steps import (
    Cycle,
    Event,
    Step,
    events_in_history,
    find_cycle,
    guess_events,
    read_step,
)

SAMPLE_STEPS = 17  # steps that do not repeat are recorded for this long

_FEWEST_STEPS = 2  # the first only shows what the second frees
_LATEST_STEPS = 4  # enough to show a cycle by themselves
_MOST_RECORDED_ACTIONS = 200_000  # in all recorded steps, which bounds the host memory that they take
_MOST_ALLOCATIONS = 25_000  # in a step whose history is read, since torch gives each entry as a dict
_ENTRIES_AN_ALLOCATION = 4  # the history has one for the allocation, two for the free, and some for segments

_Segments = list[dict[str, Any]]


class StepRecorder:
    """Keeps the latest steps between `start` and `stop`, and the allocator's segments as the last one left them.

    The methods' `stats` are torch's counters, as they are at the call.

    Attributes:
        steps: The recorded steps, oldest first.
        validation_batch: A batch of validation, once one has been recorded.
    """

    def __init__(self, index: int) -> None:
        self.steps: deque[Step] = deque(maxlen=SAMPLE_STEPS)
        self.validation_batch: Step | None = None
        self._index = index
        self._segments: _Segments | None = None
        self._recording: internals.AllocationRecording | None = None
        self._allocations_before = 0
        self._freed_in_validation: list[Event] = []
        self._is_guessing = False

    @property
    def is_on(self) -> bool:
        """Tell whether steps are being recorded, so that each needs a call of `end_step`."""
        return self._segments is not None

    @property
    def is_full(self) -> bool:
        """Tell whether it has as many steps as it keeps."""
        return len(self.steps) == SAMPLE_STEPS or self._is_too_large

    def start(self, stats: Mapping[str, Any]) -> None:
        """Begin to record, between two steps."""
        self._segments = self._own(internals.allocator_segments())
        self._begin_history(stats)

    def stop(self) -> None:
        """End the recording, and forget its steps."""
        self._end_history()
        self._segments = None
        self._freed_in_validation = []
        self.steps.clear()

    def end_step(self, stats: Mapping[str, Any], *, swing: float) -> None:
        """Add the step that has just ended, and go on to the next.

        Args:
            swing: What a step is known to need for a moment, in case its history cannot be read.
        """
        assert self._segments is not None
        is_guessing = not self._has_history(stats)
        if is_guessing:
            segments = self._own(internals.allocator_segments())
            events = guess_events(_shared(self._segments), _shared(segments), swing=swing)
        else:
            snapshot = internals.allocator_snapshot()
            segments = self._own(snapshot["segments"])
            events = _outside_private_pools(events_in_history(snapshot["device_traces"][self._index]), segments)
        if is_guessing != self._is_guessing:
            self.steps.clear()
        if self._is_too_large and len(self.steps) >= _LATEST_STEPS:
            self.steps.popleft()
        self.steps.append(read_step([*self._freed_in_validation, *events], self.steps[-1] if self.steps else None))
        self._freed_in_validation = []
        self._is_guessing = is_guessing
        self._segments = segments
        self._begin_history(stats)

    def begin_validation(self, stats: Mapping[str, Any], *, wants_a_batch: bool) -> None:
        """Leave a validation run out of the steps. Its first batch is recorded by itself, once."""
        self._end_history()
        if wants_a_batch and self.validation_batch is None:
            self._begin_history(stats)

    def end_validation_batch(self, stats: Mapping[str, Any]) -> None:
        """Keep the batch that has just run, if it was recorded."""
        if self.validation_batch is None and self._has_history(stats):
            history = internals.allocator_snapshot()["device_traces"][self._index]
            self.validation_batch = read_step(events_in_history(history), before=None)
        self._end_history()

    def end_validation(self, stats: Mapping[str, Any]) -> None:
        """Go on with the steps. What the last one carried over and is gone, such as gradients, counts as freed."""
        self._end_history()
        if self._segments is None:
            return
        segments = self._own(internals.allocator_segments())
        carried = {survivor.address for survivor in self.steps[-1].survivors} if self.steps else set()
        changes = guess_events(_shared(self._segments), _shared(segments), swing=0)
        frees = [event for event in changes if not event.is_allocation]
        self._freed_in_validation += [event for event in frees if event.address in carried]
        self._segments = segments
        self._begin_history(stats)

    def cycle(self) -> Cycle | None:
        """Find the cycle of all recorded steps, or else of the latest: an epoch's end may have freed much before."""
        steps = list(self.steps)
        cycle = find_cycle(steps) if len(steps) >= _FEWEST_STEPS else None
        if cycle is None and len(steps) > _LATEST_STEPS and (cycle := find_cycle(steps[-_LATEST_STEPS:])):
            self.steps = deque(steps[-_LATEST_STEPS:], maxlen=SAMPLE_STEPS)
        if cycle is not None and self._is_guessing:
            return cycle._replace(is_exact=False)
        return cycle

    def new_model(self, stats: Mapping[str, Any], capacity: float) -> AllocatorModel:
        """Return a model of the allocator as the last step left it."""
        assert self._segments is not None
        in_private_pools = sum(segment["total_size"] for segment in self._segments if is_private(segment))
        max_split_size = stats["max_split_size"]
        return AllocatorModel(
            _shared(self._segments),
            capacity=capacity - in_private_pools,
            max_split_size=max_split_size if max_split_size > 0 else math.inf,
        )

    @property
    def _is_too_large(self) -> bool:
        return sum(len(step.actions) for step in self.steps) > _MOST_RECORDED_ACTIONS

    def _begin_history(self, stats: Mapping[str, Any]) -> None:
        self._end_history()
        self._allocations_before = _allocations(stats)
        self._recording = internals.AllocationRecording.begin(_ENTRIES_AN_ALLOCATION * _MOST_ALLOCATIONS)

    def _end_history(self) -> None:
        if self._recording is not None:
            self._recording.end()
        self._recording = None

    def _has_history(self, stats: Mapping[str, Any]) -> bool:
        """Tell whether torch's history is the guard's own, and short enough to read."""
        is_on = self._recording is not None and self._recording.is_on
        return is_on and _allocations(stats) - self._allocations_before <= _MOST_ALLOCATIONS

    def _own(self, segments: _Segments) -> _Segments:
        return [segment for segment in segments if segment["device"] == self._index]


def _allocations(stats: Mapping[str, Any]) -> int:
    return int(stats["allocation"]["all"]["allocated"])


def _shared(segments: _Segments) -> _Segments:
    return [segment for segment in segments if not is_private(segment)]


def _outside_private_pools(events: list[Event], segments: _Segments) -> list[Event]:
    for segment in filter(is_private, segments):
        addresses = range(segment["address"], segment["address"] + segment["total_size"])
        events = [event for event in events if event.address not in addresses]
    return events
