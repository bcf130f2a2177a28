"""Applying a release, and telling what it did."""

import math
import time
from collections.abc import Callable

from guardtrain.policy.actions import Release
from guardtrain.policy.observations import Reading, Released
from guardtrain.remedies import RELEASES


class Releaser:
    def __init__(self, read_again: Callable[[str], Reading]) -> None:
        self._read_again = read_again
        self._applied_at: dict[tuple[str, str], float] = {}

    def apply(self, action: Release) -> Released:
        began = time.thread_time()  # so that a busy machine does not make a release seem dear
        RELEASES[action.release](action)
        seconds, now, key = time.thread_time() - began, time.monotonic(), (action.resource, action.release)
        seconds_since, self._applied_at[key] = now - self._applied_at.get(key, -math.inf), now
        return Released(*key, self._read_again(action.resource), seconds, seconds_since)
