"""A stand-in for a DataLoader's sampler, with which an iterator can start in the middle of a pass."""

import contextlib
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from guardtrain.resume.position.digests import digest

KEPT_BEHIND = 16  # A save may go back by some batches that have been given, since an unfinished step is run again.

_END = object()


class Indices:
    """Passes a sampler's batches of indices on, and keeps the latest, which workers may still be loading.

    Args:
        most_ahead: How many batches the workers load ahead at most.

    Attributes:
        first: A digest of the pass's first batch of indices.
    """

    def __init__(self, sampler: Iterable[Any], most_ahead: int) -> None:
        self.first: str | None = None
        self._sampler = sampler
        self._rest: Iterator[Any] = iter(())
        self._drawn = 0
        self._latest: deque[Any] = deque(maxlen=most_ahead + KEPT_BEHIND)
        self._is_held = False
        self._keeps_pass = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the sampler itself, since the loader may be pickled for a spawned worker while this is on it."""
        return operator.getitem, ((self._sampler,), 0)

    @property
    def stands_for(self) -> object:
        """Show the sampler's iterator to a census, since that may be what leaks."""
        return self._rest

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if not self._keeps_pass:
            self._rest = iter(self._sampler)
            self._drawn = 0
            self.first = None
        return iter(()) if self._is_held else self._draw()

    @contextlib.contextmanager
    def held(self, *, keeps_pass: bool) -> Iterator[None]:
        """Give no indices to an iterator that is made within this context.

        Args:
            keeps_pass: Whether the sampler stays where it is. Otherwise that iterator begins a new pass, as usual.
        """
        self._is_held = True
        self._keeps_pass = keeps_pass
        try:
            yield
        finally:
            self._is_held = False
            self._keeps_pass = False

    def after(self, batches: int) -> Iterator[Any]:
        """Return the indices that follow the first `batches` batches of the pass.

        If the sampler has not come so far, its indices are drawn and dropped. If it is further, the latest come again.
        """
        for _ in islice(self._draw(), max(0, batches - self._drawn)):
            pass
        ahead = self._drawn - batches
        if ahead > 0:
            return self._draw(again=list(self._latest)[-ahead:])
        return self._draw()

    def digest_of(self, batch: int) -> str | None:
        """Return a digest of the indices of the batch with that number, or None unless it is one of the latest."""
        ago = self._drawn - batch
        is_kept = 0 < ago <= min(self._drawn, len(self._latest))
        return digest(self._latest[-ago]) if is_kept else None

    def _draw(self, again: Sequence[Any] = ()) -> Iterator[Any]:
        yield from again
        # A `for` would call `__iter__` once more, which rewinds a sampler that is its own iterator.
        while (indices := next(self._rest, _END)) is not _END:
            if not self._drawn:
                self.first = digest(indices)
            self._drawn += 1
            self._latest.append(indices)
            yield indices
