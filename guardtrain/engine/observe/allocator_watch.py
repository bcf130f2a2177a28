"""Following a device's allocator through a run's steps and validation runs, for the `Observer`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from guardtrain.common.faults import Faults, Feature
from guardtrain.compiling.parts import uses_flex_attention
from guardtrain.policy.observations import AllocatorReading
from guardtrain.sensing.allocator.look_ahead import LookAhead
from guardtrain.sensing.device import DeviceSensor
from guardtrain.sensing.readers import ResourceReader


class AllocatorWatch:
    """Tells a device's look-ahead where the run is, and describes its allocator to the controller.

    Args:
        memory: The reader of the device's memory.
    """

    def __init__(self, device: DeviceSensor, memory: ResourceReader, faults: Faults) -> None:
        self._device = device
        self._memory = memory
        self._faults = faults
        self._retries_before = 0
        self._peak_noted = 0
        self._swing_an_element = 0.0
        self._has_flex_attention: bool | None = None

    @property
    def is_recording(self) -> bool:
        """Tell whether each step needs a full reading, and a call of `end_step`."""
        return self._device.look_ahead is not None and self._device.look_ahead.recorder.is_on

    @property
    def has_new_peak(self) -> bool:
        """Tell whether the device's peak has risen since `note_peak_batch`."""
        return self._device.peak > self._peak_noted

    def start(self) -> None:
        """Leave out what the allocator has done before the run."""
        self._retries_before = self._device.retries
        self._peak_noted = self._device.peak

    def note_peak_batch(self, elements: int) -> None:
        """Note the number of elements in the batch that has just set the device's peak, or 0 if it is not known."""
        device = self._device
        swing = max(0, device.peak - device.allocated - device.pooled)
        self._swing_an_element = swing / elements if elements else 0.0
        self._peak_noted = device.peak

    def end_step(self, steps_run: int, *, host_room: float) -> None:
        """Have the device count the steps that still fit, if that is due."""
        swing = self._memory.swing.size
        self._tell(lambda _: self._device.end_step(steps_run, swing=swing, host_room=host_room))

    def begin_validation(self) -> None:
        """Note that a validation run begins."""
        self._tell(lambda look_ahead: look_ahead.begin_validation(self._device.stats))

    def end_validation_batch(self) -> None:
        """Note that a validation batch has ended."""
        self._tell(lambda look_ahead: look_ahead.recorder.end_validation_batch(self._device.stats))

    def end_validation(self) -> None:
        """Note that a validation run has ended. Its peak is no training batch's."""
        self._peak_noted = self._device.peak
        self._tell(lambda look_ahead: look_ahead.recorder.end_validation(self._device.stats))

    def note_failure(self) -> None:
        """Read the device's limit anew after a failed allocation, and end any recording of the guard's."""
        self._faults.isolate(Feature.DEVICE, self._device.read, exact=True)
        self._tell(lambda look_ahead: look_ahead.recorder.stop())

    def reading(self, model: nn.Module, *, is_compiled: bool) -> AllocatorReading:
        """Describe the allocator as it was last read."""
        device = self._device
        if is_compiled and self._has_flex_attention is None:
            self._has_flex_attention = uses_flex_attention(model)
        return AllocatorReading(
            self._memory.name,
            allocated=device.allocated,
            reserved=device.reserved,
            peak=device.peak,
            other=device.other,
            stranded=device.stranded,
            retries=device.retries - self._retries_before,
            has_flex_attention=bool(self._has_flex_attention),
            pooled=device.pooled,
            resting=self._memory.resting,
            swing_an_element=self._swing_an_element,
        )

    def _tell(self, tell: Callable[[LookAhead], Any]) -> None:
        """Call a function with the look-ahead, if there is one. After a fault there is none."""
        if self._device.look_ahead is None:
            return
        self._faults.isolate(Feature.LOOK_AHEAD, tell, self._device.look_ahead)
        if self._faults.is_off(Feature.LOOK_AHEAD):
            self._faults.isolate(Feature.DEVICE, self._device.stop_looking_ahead)
