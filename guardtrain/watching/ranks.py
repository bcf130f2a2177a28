"""Agreeing with the other ranks without holding any of them up."""

import datetime
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(minutes=30)


class Vote(NamedTuple):
    """What a rank asks for. The outcome is the highest of each field."""

    stop: float = 0
    rung: float = 0
    settled_rung: float = 0
    in_eager: float = 0
    has_news: float = 0
    used_mib: float = 0
    allocated_mib: float = 0


class Ranks:
    """A job of one process, which agrees with itself at once.

    Attributes:
        lag: The steps between a vote and its outcome.
    """

    lag = 0

    def vote(self, vote: Vote) -> Vote:
        return vote

    def gather(self, value: T) -> list[T]:
        return [value]

    def close(self, *, cleanly: bool) -> None:
        pass


class ManyRanks(Ranks):
    """Each step starts a small all-reduce, and reads the last step's, which has had a whole step to finish.

    It runs on a gloo group of its own, so it touches no device, and cannot interleave with the job's collectives.
    """

    lag = 1

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self._pending: tuple[Any, torch.Tensor] | None = None

    def vote(self, vote: Vote) -> Vote:
        """Returns the outcome of the step before; at first, a vote for where the job starts."""
        outcome = self._collect() or Vote(rung=vote.settled_rung)
        ballot = torch.tensor(vote, dtype=torch.float32, device="cpu")
        self._pending = (dist.all_reduce(ballot, dist.ReduceOp.MAX, self._group, async_op=True), ballot)
        return outcome

    def gather(self, value: T) -> list[T]:
        """Blocks, so call it only when every rank is known to."""
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values

    def close(self, *, cleanly: bool) -> None:
        if cleanly:  # after an exception, another rank may never answer
            self._collect()
        self._pending = None
        if dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def _collect(self) -> Vote | None:
        if self._pending is None:
            return None
        work, ballot = self._pending
        work.wait()
        return Vote(*ballot.tolist())
