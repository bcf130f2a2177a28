"""Turning the allocations of real steps into steps that can be repeated.

A block has one of three fates. Most are freed within their step. Some are *carried* into the next step and freed there,
as gradients are. The rest are *kept*, and are the leak.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

_AGREEING_SHARE = 0.75  # of what seems kept has to stay in fact, or else old blocks are being freed in bulk
_STEPS_TO_SHOW_GROWTH = 4  # fewer sizes may lie on a line by chance


class Event(NamedTuple):
    """An allocation, or the freeing of one."""

    is_allocation: bool
    address: int
    size: int
    stream: int = 0


@dataclass(eq=False, slots=True)
class Allocation:
    """One block of a recorded step.

    Attributes:
        growth: How much larger it is in each step than in the last, as a tensor that is joined to again and again.
        age: The steps from its own to the latest.
        count: How many blocks it stands for, in a step that has been shortened.
        outlives_step: Whether it is still there as its step ends.
        is_kept: Whether it is still there after the next step too.
    """

    address: int
    size: int
    stream: int
    growth: int = 0
    age: int = 0
    count: int = 1
    outlives_step: bool = True
    is_kept: bool = False

    def is_kept_like(self, other: "Allocation") -> bool:
        """Tell whether both are kept, and ask the same of the allocator."""
        return self.is_kept and other.is_kept and (self.size, self.stream) == (other.size, other.stream)

    def size_in(self, steps: int) -> int:
        """Return its size so many steps after the latest."""
        return self.size + (self.age + steps) * self.growth


class Free(NamedTuple):
    """The freeing of a block of the same step."""

    allocation: Allocation


class FreeCarried(NamedTuple):
    """The freeing of a block that the step before has carried over, by its place among those."""

    place: int


@dataclass
class Step:
    """What one step asks of the allocator, in order.

    Attributes:
        swing: The most that it has on top of what it began with.
        gain: What it has allocated, less what it has freed.
    """

    actions: list[Allocation | Free | FreeCarried] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    swing: int = 0
    gain: int = 0

    @property
    def survivors(self) -> list[Allocation]:
        return [allocation for allocation in self.allocations if allocation.outlives_step]

    @property
    def carried(self) -> list[Allocation]:
        return [allocation for allocation in self.survivors if not allocation.is_kept]

    @property
    def lasting_gain(self) -> int:
        """What each repetition of this step adds for good."""
        return sum(block.count * block.size if block.is_kept else block.growth for block in self.survivors)

    def shortened(self) -> "Step":
        """Return this step with one allocation for each row of kept blocks that are alike, which is quicker to run."""
        actions: list[Allocation | Free | FreeCarried] = []
        for action in self.actions:
            before = actions[-1] if actions else None
            if isinstance(action, Allocation) and isinstance(before, Allocation) and action.is_kept_like(before):
                actions[-1] = replace(before, count=before.count + 1)
            else:
                actions.append(action)
        allocations = [action for action in actions if isinstance(action, Allocation)]
        return replace(self, actions=actions, allocations=allocations)


class Cycle(NamedTuple):
    """Steps that stand for the coming ones, beginning with the next.

    Attributes:
        carried: The real addresses of the blocks that the latest step has carried over.
        is_exact: Whether the real steps have repeated in just this way. If not, these are a sample.
    """

    steps: list[Step]
    carried: list[int]
    is_exact: bool

    @property
    def gain(self) -> float:
        """What a step adds for good, on average."""
        return sum(step.lasting_gain for step in self.steps) / len(self.steps)


def read_step(events: Sequence[Event], before: Step | None) -> Step:
    """Return the step that these events make, and settle the fates of the survivors of the step `before`."""
    step = Step()
    live: dict[int, Allocation] = {}
    earlier_frees: dict[int, Event] = {}  # of blocks from earlier steps, by their position in the actions
    for event in events:
        step.gain += event.size if event.is_allocation else -event.size
        step.swing = max(step.swing, step.gain)
        if event.is_allocation:
            live[event.address] = Allocation(event.address, event.size, event.stream)
            step.allocations.append(live[event.address])
            step.actions.append(live[event.address])
        elif allocation := live.pop(event.address, None):
            allocation.outlives_step = False
            step.actions.append(Free(allocation))
        else:
            earlier_frees[len(step.actions)] = event
            step.actions.append(FreeCarried(-1))
    if before is not None:
        freed = _pair(earlier_frees, before.survivors)
        carried = set(freed.values())
        for survivor in before.survivors:
            survivor.is_kept = survivor not in carried
        places = {allocation: place for place, allocation in enumerate(before.carried)}
        for position, allocation in freed.items():
            step.actions[position] = FreeCarried(places[allocation])
    return step


def _pair(frees: Mapping[int, Event], survivors: list[Allocation]) -> dict[int, Allocation]:
    """Return the survivor that each free stands for.

    An older block, as at the far end of a queue, is taken for the survivor of the nearest size that has replaced it.
    """
    by_address = {survivor.address: survivor for survivor in survivors}
    paired = {place: by_address.pop(free.address) for place, free in frees.items() if free.address in by_address}
    left = sorted(by_address.values(), key=lambda survivor: survivor.size)
    for place, free in frees.items():
        if left and place not in paired:
            above = bisect_left(left, free.size, key=lambda survivor: survivor.size)
            neighbours = range(max(0, above - 1), min(len(left), above + 1))
            paired[place] = left.pop(min(neighbours, key=lambda index: abs(left[index].size - free.size)))
    return paired


def find_cycle(recorded: Sequence[Step]) -> Cycle | None:
    """Return what to repeat after these steps, or None if they do not show anything that stays.

    The first step only shows what the second frees.
    """
    _note_even_growth(recorded)
    period = _period(recorded)
    latest = recorded[-1]
    like_latest = recorded[-1 - (period or 1)]
    if len(like_latest.survivors) != len(latest.survivors):
        return None
    for survivor, earlier in zip(latest.survivors, like_latest.survivors, strict=True):
        survivor.is_kept = earlier.is_kept

    steps = list(recorded[-period:] if period else recorded[1:])
    if period is None and not _is_sample_of_a_leak(steps):
        return None
    before = recorded[-1 - len(steps)]
    kept = sum(survivor.size for step in steps for survivor in step.survivors if survivor.is_kept)
    stayed = sum(step.gain for step in steps) - _size_of(latest.carried) + _size_of(before.carried)
    cycle = Cycle(steps, [allocation.address for allocation in latest.carried], is_exact=period is not None)
    return cycle if cycle.gain > 0 and stayed >= _AGREEING_SHARE * kept else None


def _is_sample_of_a_leak(steps: list[Step]) -> bool:
    """Tell whether there are several steps, and the later ones still keep something."""
    return len(steps) > 1 and any(step.lasting_gain for step in steps[len(steps) // 2 :])


def _period(recorded: Sequence[Step]) -> int | None:
    """Return the fewest steps after which all sizes come again, if they have come round twice."""
    sizes = [[allocation.size_in(0) for allocation in step.allocations] for step in recorded]
    periods = range(1, len(recorded) // 2 + 1)
    return next((period for period in periods if sizes[period:] == sizes[:-period]), None)


def _note_even_growth(recorded: Sequence[Step]) -> None:
    """Set the `growth` of each block that has been larger by the same amount in every step."""
    for age, step in enumerate(reversed(recorded)):
        for allocation in step.allocations:
            allocation.age = age
            allocation.growth = 0
    rows = [step.allocations for step in recorded]
    if len({len(row) for row in rows}) > 1:
        rows = [step.survivors for step in recorded]
    if len(rows) < _STEPS_TO_SHOW_GROWTH or len({len(row) for row in rows}) > 1:
        return
    for alike in zip(*rows, strict=True):
        growths = {later.size - earlier.size for earlier, later in pairwise(alike)}
        if len(growths) == 1 and min(growths) > 0:
            for allocation in alike:
                allocation.growth = min(growths)


def _size_of(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.size for allocation in allocations)


def events_in_history(entries: Iterable[Mapping[str, Any]]) -> list[Event]:
    """Return the events among the entries of torch's history."""
    return [
        Event(entry["action"] == "alloc", entry["addr"], entry["size"], entry["stream"])
        for entry in entries
        if entry["action"] in ("alloc", "free_completed")
    ]


def guess_events(
    before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]], *, swing: float
) -> list[Event]:
    """Make up a step's events from the segments before and after it, where there is no history to read.

    What stays is seen as it is. What came and went is taken to be what the largest free segments were made for.
    """
    old = _blocks_in_use(before)
    new = _blocks_in_use(after)
    passing = []
    for segment in sorted(after, key=lambda segment: -segment["total_size"]):
        size = int(min(swing, segment["total_size"]))
        if size > 0 and not segment["active_size"]:
            passing.append(Event(True, segment["address"], size, segment["stream"]))
            swing -= size
    return [
        *(event._replace(is_allocation=False) for event in old - new),
        *passing,
        *(event._replace(is_allocation=False) for event in passing),
        *sorted(new - old, key=lambda event: event.size),
    ]


def _blocks_in_use(segments: Sequence[Mapping[str, Any]]) -> set[Event]:
    return {
        Event(True, block["address"], block["requested_size"], segment["stream"])
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
