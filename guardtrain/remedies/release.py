"""Applying a release, and telling what it did."""

import math
import time
from collections.abc import Callable

from guardtrain.policy.actions import Release
from guardtrain.policy.observations import Reading, Released
from guardtrain.remedies import RELEASES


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
