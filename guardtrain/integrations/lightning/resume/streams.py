"""Mending a replayed stream that did not give what it gave the first time.

A stream may draw from the generator that dropout draws from, or be steered by the model. Its replay then goes through
the same motions with other values. What it left in any object is restored anyway, so only the variables of its
generators are wrong. They are set to the saved ones. If the whole iterator is then as it was, the replay is exact.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from guardtrain.common.sizes import MIB
from guardtrain.integrations.lightning.internals import state as lightning_state
from guardtrain.resume.state import frames
from guardtrain.resume.state.left_behind import LeftBehind
from guardtrain.resume.state.tokens import UNKNOWN, Tokens
from guardtrain.resume.state.walk import Walk

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_MOST_SAVED = 64 * MIB  # of the variables, which may as well hold a whole shard, or the leak


class Streams:
    """The iterators of one rank's streams, as they are just now.

    Args:
        iterators: One for each loader. It is None unless that is a stream which is read in this process.
        walk: A walk from those iterators.
    """

    def __init__(self, trainer: "Trainer", iterators: list[object], walk: Walk, tokens: Tokens) -> None:
        self._trainer = trainer
        self._iterators = iterators
        self._content_of = tokens.of_content
        self.walk = walk

    def stored(self, weigh: Callable[[list[Any]], int]) -> dict[str, Any]:
        """Return what `mend` takes. `weigh` estimates the bytes that saving some values would write."""
        variables = [frames.variables_of(frame) for frame in frames.suspended_frames(self.walk)]
        is_small = weigh([value for table in variables for value in table.values()]) <= _MOST_SAVED
        return {"digest": self._content_of(self._iterators), "variables": variables if is_small else []}

    def mend(self, stored: dict[str, Any], fetched_ahead: list[Any], *, has_drifted: bool) -> bool:
        """Return whether the streams go on as they would have. Call it when all else is restored."""
        fetched = lightning_state.fetched_ahead(self._trainer)
        for index, ((batch, *_), saved) in enumerate(zip(fetched, fetched_ahead, strict=False)):
            if self._is_other(saved[0], batch):
                fetched[index] = saved
                has_drifted = True
        if not has_drifted:
            return True
        for frame, then in zip(frames.suspended_frames(self.walk), stored["variables"], strict=False):
            now = frames.variables_of(frame)
            others = {name: value for name, value in then.items() if name in now and self._is_other(value, now[name])}
            frames.set_variables(frame, others)
        are_all_seen = all(iterator is not None for iterator in self._iterators)
        return are_all_seen and self._content_of(self._iterators) == stored["digest"] != UNKNOWN

    def _is_other(self, saved: object, now: object) -> bool:
        return type(saved) is not LeftBehind and self._content_of(saved) != self._content_of(now)
