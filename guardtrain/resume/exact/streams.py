"""Mending a replayed stream that did not give what it gave the first time.

A stream may draw from the generator that dropout draws from, or be steered by the model. Its replay then goes through
the same motions with other values. What it left in any object is restored anyway, so only the variables of its
generators are wrong. They are set to the saved ones. If the whole iterator is then as it was, the replay is exact.
"""

from collections.abc import Callable
from typing import Any

from guardtrain.common.sizes import MIB
from guardtrain.resume.state import frames
from guardtrain.resume.state.left_behind import LeftBehind
from guardtrain.resume.state.tokens import UNKNOWN, Tokens
from guardtrain.resume.state.walk import Walk

_MOST_SAVED = 64 * MIB  # of the variables, which may as well hold a whole shard, or the leak


def is_as_good(made: object, saved: object, tokens: Tokens) -> bool:
    """Tell whether a value that a replay has made can stay: it equals the saved one, or that was left behind."""
    return type(saved) is LeftBehind or tokens.of_content(saved) == tokens.of_content(made)


class Streams:
    """The iterators of one rank's streams, as they are just now.

    Args:
        iterators: One for each loader. It is None unless that is a stream which is read in this process.
        walk: A walk from those iterators.
    """

    def __init__(self, iterators: list[object], walk: Walk, tokens: Tokens) -> None:
        self._iterators = iterators
        self._tokens = tokens
        self.walk = walk

    def stored(self, weigh: Callable[[list[Any]], int]) -> dict[str, Any]:
        """Return what `mend_variables` takes. `weigh` estimates the bytes that saving some values would write."""
        variables = [frames.variables_of(frame) for frame in frames.suspended_frames(self.walk)]
        is_small = weigh([value for table in variables for value in table.values()]) <= _MOST_SAVED
        return {"digest": self._tokens.of_content(self._iterators), "variables": variables if is_small else []}

    def mend_batches(self, fetched: list[Any], *, saved: list[Any]) -> bool:
        """Replace the batches that the replay has fetched ahead with the saved ones. Return whether any differed."""
        has_differed = False
        for index, (made, first) in enumerate(zip(fetched, saved, strict=False)):
            if not is_as_good(made[0], first[0], self._tokens):  # each is a batch, followed by its indices
                fetched[index] = first
                has_differed = True
        return has_differed

    def mend_variables(self, stored: dict[str, Any]) -> bool:
        """Give the streams' generators their saved variables. Return whether the streams are then as they were."""
        for frame, saved in zip(frames.suspended_frames(self.walk), stored["variables"], strict=False):
            now = frames.variables_of(frame)
            names = [name for name in saved if name in now and not is_as_good(now[name], saved[name], self._tokens)]
            frames.set_variables(frame, {name: saved[name] for name in names})
        if any(iterator is None for iterator in self._iterators) or stored["digest"] == UNKNOWN:
            return False
        return bool(self._tokens.of_content(self._iterators) == stored["digest"])
