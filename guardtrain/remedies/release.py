"""The releases, which give memory back, and applying one."""

import gc
import math
import time
from collections.abc import Callable

import torch

from guardtrain.policy.actions import Release
from guardtrain.policy.observations import Reading, Released
from guardtrain.sensing import heap
from guardtrain.sensing.resources import BY_NAME

TRIM = "malloc_trim"
COLLECT_YOUNG = "gc.collect(1)"
COLLECT_ALL = "gc.collect"


def _trim(release: Release) -> None:
    """Trim malloc's heap, or empty the CUDA allocator's cache if the resource is on a device."""
    if not BY_NAME[release.resource].on_device:
        heap.trim()
    elif release.is_first and torch.cuda.is_initialized():  # later the cached blocks are reused, and freeing is slow
        torch.cuda.empty_cache()


def _collect_young(release: Release) -> None:
    """Collect the two young generations, which is quick, and hand the freed memory back."""
    gc.collect(1)
    _trim(release)


def _collect_all(release: Release) -> None:
    """Collect all generations, and hand the freed memory back."""
    gc.collect()
    _trim(release)


# The key is the name that a finding asks for, and that its event shows. A release is repeated while it helps.
RELEASES: dict[str, Callable[[Release], None]] = {TRIM: _trim, COLLECT_YOUNG: _collect_young, COLLECT_ALL: _collect_all}


class Releaser:
    """Applies releases, and measures what each costs and what it leaves.

    Args:
        read_again: Gives a fresh reading of a resource, by its name.
    """

    def __init__(self, read_again: Callable[[str], Reading]) -> None:
        self._read_again = read_again
        self._applied_at: dict[tuple[str, str], float] = {}

    def apply(self, action: Release) -> Released:
        """Apply a release. Return the reading after it, its cost, and the time since it was last applied."""
        began = time.thread_time()  # so that a busy machine does not make a release seem dear
        RELEASES[action.release](action)
        seconds = time.thread_time() - began
        now = time.monotonic()
        key = (action.resource, action.release)
        seconds_since = now - self._applied_at.get(key, -math.inf)
        self._applied_at[key] = now
        return Released(action.resource, action.release, self._read_again(action.resource), seconds, seconds_since)
