"""What a save takes of host memory and of time. Both are estimated at first, and then measured."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from guardtrain.checkpoint import streaming
from guardtrain.checkpoint.backend import CheckpointWriter
from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.observations import Saving
from guardtrain.sensing import pacing
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.node import Peer

# Until a save has been timed, it is taken to need a fixed time, and to write at the speed of a network's disk.
_FIRST_SAVE_SECONDS = 0.02
_FIRST_SAVE_BYTES_A_SECOND = 200 * MIB
_COPIES_TO_GATHER = 3  # each rank copies its share of a split optimizer's state to the host, a pickle and a tensor


class StateSizes(Protocol):
    """The sizes of the model's and the optimizers' state, in bytes."""

    @property
    def checkpoint_bytes(self) -> float: ...

    @property
    def split_optimizer_bytes(self) -> float: ...

    @property
    def largest_on_device(self) -> float: ...


class SaveCost:
    """Tells what the next save would take, from the model's size and from the saves so far.

    Args:
        weigh: Returns the sizes of the state. It is slow, so it is called only when `pacing.CHECKPOINT_SIZE` is due.

    Attributes:
        checkpoint_bytes: A checkpoint's size.
    """

    def __init__(
        self, folder: str, writer: CheckpointWriter, weigh: Callable[[], StateSizes], *, rank: int, world_size: int
    ) -> None:
        self._folder = folder
        self._writer = writer
        self._weigh = weigh
        self._rank = rank
        self._world_size = world_size
        self._pacer = pacing.Pacer(pacing.CHECKPOINT_SIZE)

        self.checkpoint_bytes = 0.0
        self._in_transit = 0.0  # what passes through the host at one time, however the file is written
        self._to_gather = 0.0
        self._is_in_memory: bool | None = None

        self._saved_at = 0  # how many steps had run at the last save that worked
        self._measured: float | None = None
        self._at_most = math.inf
        self._run_began = pacing.now()
        self._last_seconds = 0.0
        self._seconds_spent = 0.0

    def estimate(self, steps_run: int, room: float) -> None:
        """Weigh the state again, if the job is still warming up, or that is due with this much room on the host."""
        room_then = self._pacer.gauge
        scale = room_then if room_then > 0 else math.inf  # past the limit, no move counts as large
        if steps_run > thresholds.WARM_UP_STEPS and not self._pacer.is_due(pacing.now(), room, scale):
            return
        if self._is_in_memory is None:
            self._is_in_memory = streaming.is_in_memory(self._folder)
        self._pacer.begin(room)
        state = self._weigh()
        # Only rank 0 ever has all of a ZeRO optimizer's state, and only while it saves.
        gathered = state.split_optimizer_bytes * (self._world_size - 1)
        last_bytes = self._writer.last_bytes() / (self._world_size if self._writer.is_sharded else 1)
        self.checkpoint_bytes = max(state.checkpoint_bytes * self._writer.size_factor + gathered, last_bytes)
        self._to_gather = _COPIES_TO_GATHER * state.split_optimizer_bytes
        # A device's tensors pass through the host one at a time.
        self._in_transit = state.largest_on_device + streaming.buffer_bytes(self._folder)
        self._pacer.end()

    def writers_among(self, sharers: Sequence[Peer]) -> int:
        """Count the ranks that write, of this rank and those that draw on the same limit."""
        ranks = [self._rank, *(peer.rank for peer in sharers)]
        return len(ranks) if self._writer.is_sharded else ranks.count(0)

    def reading(self, steps_run: int, sharers: Sequence[Peer], *, counts_files: bool) -> Saving:
        """Return what a save would gain and cost now.

        Args:
            counts_files: Whether the limit is the kernel's, which charges the job for a file in a tmpfs.
        """
        writers = self.writers_among(sharers)
        foreseen = self._in_transit if self._writer.streams else self._in_transit + self.checkpoint_bytes
        is_writer = self._writer.is_sharded or self._rank == 0
        if not is_writer:  # what this rank has seen of a save says nothing of what rank 0 needs
            needs = writers * foreseen + (self._measured or 0)
        elif self._measured is None:
            needs = writers * min(foreseen, self._at_most)
        else:
            needs = writers * max(self._measured, self._in_transit)
        needs += self._to_gather * len(sharers)
        if self._measured is None:  # a measure includes this rank's own gathering
            needs += self._to_gather
        keeps = writers * self.checkpoint_bytes if self._is_in_memory and counts_files else 0.0
        first_seconds = _FIRST_SAVE_SECONDS + self.checkpoint_bytes / _FIRST_SAVE_BYTES_A_SECOND
        return Saving(
            unsaved_steps=min(steps_run - self._saved_at, self._writer.steps_since_users()),
            needs=needs + keeps,
            is_measured=is_writer and self._measured is not None,
            keeps=keeps,
            seconds=self._last_seconds or first_seconds,
            seconds_spent=self._seconds_spent,
            seconds_run=pacing.now() - self._run_began,
        )

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Time the save within the context."""
        began = pacing.now()
        yield
        self._last_seconds = pacing.now() - began
        self._seconds_spent += self._last_seconds

    def note_saved(self, steps_run: int) -> None:
        """Note that a save has worked."""
        self._saved_at = steps_run

    def note_memory(self, host: HostSensor, *, peak_before: int, anonymous_before: int) -> None:
        """Note what a save has taken. The peak counter gives only an upper bound, unless the save has moved it."""
        if not host.peak_rss:
            return
        taken = host.peak_rss - host.rss + max(0, host.anonymous - anonymous_before)
        if host.peak_rss > peak_before:
            self._measured = taken
            self._at_most = math.inf
        else:
            self._measured = None
            self._at_most = taken
