"""All that the guard has to know of a resource."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from guardtrain.common.sizes import format_size
from guardtrain.policy.observations import OtherLimit, Reading, StepsThatFit
from guardtrain.policy.settings import ResourceRules


@dataclass(frozen=True)
class Level:
    """One exact reading, for a diagnosis.

    Attributes:
        allocated: What this process has asked for and not freed.
        children: For each child process by its id, what it adds to `used`, and its RSS, which copying does not move.
        asks_malloc: Whether `allocated` is by malloc's account, and not merely `used` again.
    """

    used: float
    allocated: float
    children: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    address_space: float | None = None
    asks_malloc: bool = False


@dataclass(frozen=True, kw_only=True)
class ResourceSpec:
    """Describes one resource: how to read it, how to judge it, and what to call it.

    Its functions take the `DeviceSensor` if the resource is `on_device`, and else the `HostSensor`, after a reading.

    Attributes:
        title: How a card names it. ``{device}`` is filled in.
        read: Returns its level and its detected limit. It runs after every batch, so it has to be cheap.
        scope: Returns the size and the name of what that limit comes from.
        applies: Tells whether it has to be read, if that is not always so.
        is_own_limit: Tells whether that limit bounds this process alone.
        is_enforced: Tells whether that limit is known to end a job that passes it.
        other_limit: Returns `Reading.other_limit`.
        steps_that_fit: Returns `Reading.steps_that_fit`.
        peak: Returns a counter of its highest level, and how far that is above the present one.
        own: Returns this process's part of its level, if other jobs' use shows in that too.
        each_step: Returns the part of its level that is read after every step, in which stairs are real.
        exact: Returns a `Level`, if that is more than its level.
        allocated: Returns `Level.allocated` alone, if that is cheaper.
        requested: Returns that without the rounding of each block, if that is much.
        members: Lists the things that it counts, each by a name that is its own for as long as it lasts.
        amount: The field of a census's `Amounts` that counts it, if one does.
        option: The option that bounds it. `max_growth` applies to the resources that have one.
        is_memory: Whether it is what tensors and objects consist of, and not something that they pin besides.
        is_count: Whether its unit is things, and not bytes.
    """

    name: str
    title: str
    rules: ResourceRules
    read: Callable[[Any], tuple[float, float]]
    scope: Callable[[Any], tuple[float, str]]
    applies: Callable[[Any], bool] | None = None
    is_own_limit: Callable[[Any], bool] = lambda sensor: False
    is_enforced: Callable[[Any], bool] = lambda sensor: True
    other_limit: Callable[[Any], OtherLimit | None] = lambda sensor: None
    steps_that_fit: Callable[[Any], StepsThatFit | None] = lambda sensor: None
    peak: Callable[[Any], tuple[float, float]] | None = None
    own: Callable[[Any], float] | None = None
    each_step: Callable[[Any], float] = lambda sensor: 0.0
    exact: Callable[[Any], Level] | None = None
    allocated: Callable[[Any], float] | None = None
    requested: Callable[[Any], float] | None = None
    members: Callable[[], frozenset[str]] | None = None
    amount: str | None = None
    option: str | None = None
    on_device: bool = False
    is_memory: bool = False
    is_count: bool = False

    @property
    def is_heap(self) -> bool:
        """Tell whether this is the host's own memory."""
        return self.is_memory and not self.on_device

    def format(self, amount: float) -> str:
        """Write an amount in the resource's unit."""
        if self.is_count:
            return f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"
        return format_size(amount)

    def describe(self, reading: Reading) -> str:
        """Name the resource for a card."""
        return self.title.format(device=reading.device)

    def describe_limit(self, reading: Reading) -> str:
        """Name the limit that is in force, with its size."""
        if reading.is_explicit:
            return f"the {self.format(reading.explicit)} {self.option}"
        return f"the {self.format(reading.capacity)} {reading.scope} limit"
