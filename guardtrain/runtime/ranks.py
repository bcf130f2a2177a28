"""Agreeing with the other ranks without holding any of them up."""

import datetime
import os
import pickle
import uuid
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from guardtrain import torch_internals as internals

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(minutes=30)


class Vote(NamedTuple):
    """What a rank asks for. The outcome is the highest of each field."""

    stop: float = 0
    checkpoint: float = 0
    rung: float = 0
    settled_rung: float = 0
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

    def prepare_restart(self, *, alone: bool) -> None:
        pass

    def close(self, *, cleanly: bool) -> None:
        pass


class ManyRanks(Ranks):
    """Each step starts a small all-reduce, and reads the last step's, which has had a whole step to finish.

    It runs on a gloo group of its own, so it touches no device, and cannot interleave with the job's collectives.
    """

    lag = 1

    def __init__(self, device: torch.device | None) -> None:
        # Under a name of its own, since torchrun's store keeps the last attempt's addresses across a restart.
        names = [f"guardtrain/{uuid.uuid4().hex}"]
        dist.broadcast_object_list(names, device=None if "gloo" in dist.get_backend() else device)
        store = dist.PrefixStore(names[0], internals.default_store())  # type: ignore[attr-defined]
        self._group: Any = dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size(), _TIMEOUT)
        self._pending: tuple[Any, torch.Tensor] | None = None

    def vote(self, vote: Vote) -> Vote:
        """Returns the outcome of the step before; at first, a vote for where the job starts."""
        outcome = self._collect() or Vote(rung=vote.settled_rung)
        ballot = torch.tensor(vote, dtype=torch.float32, device="cpu")
        self._pending = (self._group.allreduce(ballot, dist.ReduceOp.MAX), ballot)
        return outcome

    def gather(self, value: T) -> list[T]:
        """Blocks, so call it only when every rank is known to."""
        data = pickle.dumps(value)
        size = torch.tensor([len(data)], device="cpu")
        self._group.allreduce(size, dist.ReduceOp.MAX).wait()
        mine = torch.frombuffer(bytearray(data.ljust(int(size))), dtype=torch.uint8)  # pickle ignores the padding
        parts = [torch.empty_like(mine) for _ in range(self._group.size())]
        self._group.allgather([parts], [mine]).wait()
        return [pickle.loads(part.numpy().tobytes()) for part in parts]

    def prepare_restart(self, *, alone: bool) -> None:
        """Drop this attempt's addresses from torchrun's store. A restarted rank that reads one can hang for good."""
        store = internals.default_store()
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and (alone or dist.get_rank() == 0):
            for key in store.list_keys() if hasattr(store, "list_keys") else ():
                store.delete_key(key)

    def close(self, *, cleanly: bool) -> None:
        if cleanly:  # after an exception, another rank may never answer
            self._collect()
        self._pending = self._group = None

    def _collect(self) -> Vote | None:
        if self._pending is None:
            return None
        work, ballot = self._pending
        work.wait()
        return Vote(*ballot.tolist())
