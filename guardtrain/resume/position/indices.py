"""Standing between a DataLoader's iterator and its sampler."""

import contextlib
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from guardtrain.resume.position.digests import digest

KEPT_BEHIND = 16  # batches, since an unfinished step is run again


class Indices:
    """Passes a sampler's batches of indices on, and keeps those that workers may still be loading.

    Attributes:
        first: A digest of the pass's first batch of indices.
    """

    def __init__(self, sampler: Iterable[Any], most_ahead: int) -> None:
        self._sampler, self._rest, self._drawn = sampler, iter(()), 0
        self._latest: deque[Any] = deque(maxlen=most_ahead + KEPT_BEHIND)
        self.first: str | None = None
        self._is_held = self._keeps_pass = False

    def __reduce__(self) -> tuple[Any, ...]:
        """The loader may be pickled for a spawned worker while this is on it."""
        return operator.getitem, ((self._sampler,), 0)

    @property
    def stands_for(self) -> object:
        """For a census, since a sampler's iterator may be what leaks."""
        return self._rest

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if not self._keeps_pass:
            self._rest, self._drawn, self.first = iter(self._sampler), 0, None
        return iter(()) if self._is_held else self._draw()

    @contextlib.contextmanager
    def held(self, *, keeps_pass: bool) -> Iterator[None]:
        """An iterator that is made within gets no indices. It begins a new pass of the sampler, unless `keeps_pass`."""
        self._is_held, self._keeps_pass = True, keeps_pass
        try:
            yield
        finally:
            self._is_held = self._keeps_pass = False

    def after(self, batches: int) -> Iterator[Any]:
        """The pass from that many batches on. They may have been drawn already, or are drawn now and dropped."""
        deque(islice(self._draw(), max(0, batches - self._drawn)), maxlen=0)
        ahead = self._drawn - batches
        return self._draw(list(self._latest)[-ahead:] if ahead > 0 else ())

    def digest_of(self, batch: int) -> str | None:
        """Of the pass's batch with that number, if it is one of the latest."""
        ago = self._drawn - batch
        return digest(self._latest[-ago]) if 0 < ago <= min(self._drawn, len(self._latest)) else None

    def _draw(self, again: Sequence[Any] = ()) -> Iterator[Any]:
        yield from again
        while (indices := next(self._rest, self)) is not self:  # not `for`, which would call the sampler's `__iter__`
            if not self._drawn:
                self.first = digest(indices)
            self._drawn += 1
            self._latest.append(indices)
            yield indices
