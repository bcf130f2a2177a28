"""Doing a rank's share of DDP's collectives for a batch that it has lost, so that no other rank waits.

DDP all-reduces a bucket once each of its parameters has had a gradient. A rank whose batch has failed sends zeros for
the parameters that have had none. That cannot replace a collective of the user's own, such as a synchronised metric.
So the collectives of healthy batches are counted, and a job that has any besides DDP's is not stood in for.
"""

import contextlib
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from typing import Any

import torch

from guardtrain.patching.patches import Patches
from guardtrain.torch_internals import ddp as internals


class Phase(Enum):
    """Where in a batch an allocation has failed."""

    FORWARD = "forward"
    BACKWARD = "backward"
    AFTER = "a hook after backward"


class DdpStandIn:
    """Follows each batch of a DistributedDataParallel model, and finishes the collectives of one that has failed."""

    def __init__(self, ddp: Any, device: torch.device) -> None:
        self._ddp = ddp
        self._device = device
        self._parameters = internals.reduced_parameters(ddp)
        self._arrived: set[int] = set()  # the indices of the parameters whose gradients DDP has had in this batch
        # The count of collectives that this batch would end with if it had only DDP's. None before its forward.
        self._expected_collectives: int | None = None
        self._has_own_collectives: bool | None = None  # None until a batch has shown it
        self._patches = Patches()
        for index, parameter in enumerate(self._parameters):
            handle = internals.on_gradient(parameter, partial(_note_arrival, self._arrived, index))
            self._patches.on_removal(handle.remove)
        self._patches.wrap(ddp, internals.FORWARD, self._forward)

    def remove(self) -> None:
        """Take the hooks off the model."""
        self._patches.remove()

    def begin_batch(self) -> None:
        """Forget the last batch."""
        self._arrived.clear()
        self._expected_collectives = None

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        """Count the collectives within the context as DDP's own, if this batch synchronises its gradients."""
        before = internals.collectives_so_far()
        yield
        if self._expected_collectives is not None and self._ddp.require_backward_grad_sync:
            self._expected_collectives += internals.collectives_so_far() - before

    @property
    def obstacle(self) -> str | None:
        """The reason why this rank cannot stand in for the batch that has just failed, or None if it can."""
        if self._has_own_collectives is None:
            return "no batch has shown yet whether the other ranks would wait for this one"
        if self._has_own_collectives:
            return "other ranks would wait in the step's own collectives, such as self.log(sync_dist=True)"
        if self._expected_collectives is None:
            return "it failed within DDP's own exchange of buffers"
        if internals.is_joining(self._ddp):
            return "the ranks are within a join()"
        return None

    def stand_in(self, phase: Phase, loss: Any) -> bool:
        """Send what the failed batch has not. Return whether DDP is ready for another batch."""
        if phase is Phase.FORWARD:
            internals.end_forward(self._ddp)
        elif phase is Phase.BACKWARD and self._ddp.require_backward_grad_sync:
            missing = [parameter for index, parameter in enumerate(self._parameters) if index not in self._arrived]
            return internals.end_backward(self._ddp, loss, missing)
        return True

    def end_batch(self, *, has_failed: bool, is_spoilt: bool) -> bool:
        """Tell whether an unfinished gradient of any rank has got into this step's. Every rank has to call it."""
        if not has_failed and self._expected_collectives is not None and not self._has_own_collectives:
            self._has_own_collectives = internals.collectives_so_far() > self._expected_collectives
        if not self._ddp.require_backward_grad_sync or internals.is_joining(self._ddp):
            return False
        return internals.is_true_on_any_rank(self._ddp, is_spoilt, self._device)

    def _forward(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._expected_collectives = internals.collectives_so_far()
        return usual(*args, **kwargs)


def _note_arrival(arrived: set[int], index: int, *_: object) -> None:
    arrived.add(index)
