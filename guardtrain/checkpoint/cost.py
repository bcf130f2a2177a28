"""What a save takes of host memory and of time: foreseen at first, and then as the last one did."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from guardtrain.checkpoint import streaming
from guardtrain.checkpoint.backend import CheckpointWriter
from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.observations import Saving
from guardtrain.sensing import pace
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.node import Peer

FIRST_SAVE_SECONDS = 0.02  # until one has been timed
FIRST_SAVE_BYTES_A_SECOND = 200 * MIB  # the same: a network's disk
COPIES_TO_GATHER = 3  # of its part of a split optimizer's state, on each rank: on the host, pickled, and as a tensor
CHECKPOINT_ROOM_SHARE = 1 / 8  # of the host's room may be lost before a checkpoint's size is estimated again


class StateSizes(Protocol):
    """The sizes of the model's and the optimizers' state, in bytes."""

    @property
    def checkpoint_bytes(self) -> float: ...

    @property
    def split_optimizer_bytes(self) -> float: ...

    @property
    def largest_on_device(self) -> float: ...


class SaveCost:
    """Weighing the model is dear, so it has a time budget; but the estimate is never old when the room runs short.

    Attributes:
        checkpoint_bytes: A checkpoint's size.
        saved_at: How many steps had run at the last save that worked.
    """

    def __init__(
        self, folder: str, writer: CheckpointWriter, weigh: Callable[[], StateSizes], *, rank: int, world_size: int
    ) -> None:
        self._folder = folder
        self._writer = writer
        self._weigh = weigh
        self._rank = rank
        self._world_size = world_size
        self._pace = pace.Pace(share=0.0005)
        self.checkpoint_bytes, self.saved_at = 0.0, 0
        self._in_transit, self._to_gather, self._room_then = 0.0, 0.0, math.inf
        self._is_in_memory: bool | None = None
        self._measured: float | None = None
        self._at_most = math.inf
        self._began, self._seconds, self._seconds_spent = pace.now(), 0.0, 0.0

    def estimate(self, steps_run: int, room: float) -> None:
        writer, has_shrunk = self._writer, room < (1 - CHECKPOINT_ROOM_SHARE) * self._room_then
        if steps_run <= thresholds.WARM_UP_STEPS or has_shrunk or pace.now() >= self._pace.due_at:
            if self._is_in_memory is None:
                self._is_in_memory = streaming.is_in_memory(self._folder)
            self._pace.begin()
            state = self._weigh()
            # Only rank 0 ever has all of a ZeRO optimizer's state, and only while it saves.
            gathered = state.split_optimizer_bytes * (self._world_size - 1)
            last_bytes = writer.last_bytes() / (self._world_size if writer.is_sharded else 1)
            self.checkpoint_bytes = max(state.checkpoint_bytes * writer.size_factor + gathered, last_bytes)
            self._to_gather = COPIES_TO_GATHER * state.split_optimizer_bytes
            # A device's tensors pass through the host one at a time.
            self._in_transit = state.largest_on_device + streaming.buffer_bytes(self._folder)
            self._room_then = room if room > 0 else -math.inf
            self._pace.end()

    def writers_among(self, sharers: Sequence[Peer]) -> int:
        """How many write, of this rank and those that draw on the same limit."""
        ranks = [self._rank, *(each.rank for each in sharers)]
        return len(ranks) if self._writer.is_sharded else ranks.count(0)

    def reading(self, steps_run: int, sharers: Sequence[Peer], *, counts_files: bool) -> Saving:
        """`counts_files` if the limit is the kernel's, which charges the job for a file in a tmpfs."""
        foreseen = self._in_transit + (0 if self._writer.streams else self.checkpoint_bytes)
        writers = self.writers_among(sharers)
        if self._writer.is_sharded or self._rank == 0:
            each = min(foreseen, self._at_most) if self._measured is None else max(self._measured, self._in_transit)
            needs, is_measured = writers * each, self._measured is not None
        else:  # what this rank has seen of a save says nothing of rank 0's part in it
            needs, is_measured = writers * foreseen + (self._measured or 0), False
        needs += self._to_gather * (len(sharers) + (self._measured is None))
        keeps = writers * self.checkpoint_bytes if self._is_in_memory and counts_files else 0.0
        first = FIRST_SAVE_SECONDS + self.checkpoint_bytes / FIRST_SAVE_BYTES_A_SECOND
        return Saving(
            min(steps_run - self.saved_at, self._writer.steps_since_users()),
            needs + keeps,
            is_measured,
            keeps,
            self._seconds or first,
            self._seconds_spent,
            pace.now() - self._began,
        )

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        began = pace.now()
        yield
        self._seconds = pace.now() - began
        self._seconds_spent += self._seconds

    def note_memory(self, host: HostSensor, peak_before: int, anonymous_before: int) -> None:
        """After a save. The peak counter tells only an upper bound, unless the save has moved it."""
        if host.peak_rss:
            taken = host.peak_rss - host.rss + max(0, host.anonymous - anonymous_before)
            self._measured, self._at_most = (taken, math.inf) if host.peak_rss > peak_before else (None, taken)
