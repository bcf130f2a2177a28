"""Following a loader through its data, and taking it back to where it was."""

import contextlib
import operator
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from guardtrain.resume.position.digests import batch_digest, differ
from guardtrain.resume.position.generators import GLOBAL_GENERATORS, Generators, States, decode, encode
from guardtrain.resume.position.indices import KEPT_BEHIND, Indices
from guardtrain.resume.position.stored import StoredPass
from guardtrain.resume.position.workers import WorkerReports, WorkerStates, WorkerStreams, pickled, unpickled
from guardtrain.torch_internals import dataloader as internals

Outcome = Literal["same", "differs", "drifts", "ends", "given up"]


@dataclass
class _Pass:
    began_after: int  # so many of the epoch's batches
    at_start: States
    at_workers: States
    workers: WorkerStates
    at_first: States = field(default_factory=dict)
    first: str | None = None
    latest: dict[int, str] = field(default_factory=dict)  # digests, by the batch's number
    given: int = 0
    has_drawn: bool = False  # from a global generator, as its iterator was made


class TrackedLoader:
    """Stands in for a loader. The loader gives and draws exactly what it would have.

    A *stream* is any whose batches cannot be passed over without loading them.

    Args:
        is_thorough: Whether it also keeps the workers' generators, or a digest of each batch of a stream with none.

    Attributes:
        taken: The batches that this epoch has taken.
        is_epoch_start: Set while the next pass is an epoch's first, and not that of a loader that has run out.
        before_fetch: Called with `taken`.
        before_pass: Called with this, and with whether the pass is about to start workers.
        if_nothing_drawn: Called with this, if a pass has given its first batch with no draw from a global generator.
    """

    def __init__(self, loader: Any, generators: Generators, *, is_thorough: bool) -> None:
        self.loader, self.generators = loader, generators
        self._is_ordinary = internals.is_ordinary(loader)
        self.is_stream = not self._is_ordinary or issubclass(type(loader.dataset), IterableDataset)
        self.worker_count: int = loader.num_workers if self._is_ordinary else 0
        self._keeps_workers = is_thorough and self.worker_count > 0
        self._keeps_digests = is_thorough and self.is_stream and not self.worker_count
        self.taken, self.is_epoch_start = 0, True
        self.before_fetch: Callable[[int], None] | None = None
        self.before_pass: Callable[[TrackedLoader, bool], None] | None = None
        self.if_nothing_drawn: Callable[[TrackedLoader], None] | None = None
        self._reports = WorkerReports()
        self._passes: deque[_Pass] = deque(maxlen=2)
        self._at_workers: States = {}
        self._iterator: Any = None
        self._indices: Indices | None = None
        self._salt_of_successors: int | None = None  # if a stream's next workers stand for earlier, persistent ones

    def __reduce__(self) -> tuple[Any, ...]:
        """A `CombinedLoader` that is pickled in mid-run has this within it."""
        return operator.getitem, ((self.loader,), 0)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "_Batches":
        if self.is_epoch_start:
            self.taken = 0
            self._passes.clear()
        if self.before_pass is not None:
            self.before_pass(self, self.worker_count > 0 and not self._reuses_workers)
        self._begin_pass(self.generators.read())
        self._iterator = self._iterate_anew()
        # A DataLoader draws its workers' seed as it makes its iterator, whether or not it has any.
        if self.if_nothing_drawn is not None and not isinstance(self.loader, DataLoader):
            self._passes[-1].has_drawn = self._has_drawn_since(self._passes[-1].at_start)
        return _Batches(self)

    def __next__(self) -> Any:
        current = self._passes[-1]
        if self.before_fetch is not None:
            self.before_fetch(self.taken)
        if not current.given and not self.worker_count:
            current.at_first = self.generators.read()
        batch = next(self._iterator)
        if not current.given:
            current.first = batch_digest(batch) if self.is_stream or self._indices is None else self._indices.first
            if self.if_nothing_drawn is not None and not (current.has_drawn or self._has_drawn_since(current.at_first)):
                self.if_nothing_drawn(self)
        if self._keeps_digests:
            current.latest[current.given] = batch_digest(batch)
            current.latest.pop(current.given - KEPT_BEHIND, None)
        current.given += 1
        self.taken += 1
        return batch

    def _has_drawn_since(self, states: States) -> bool:
        before = encode(states)
        now = encode(self.generators.read())
        return any(now[name] != before[name] for name in GLOBAL_GENERATORS)

    def stop_following(self) -> None:
        """From now on, only pass the batches on."""
        self.before_fetch = self.before_pass = self.if_nothing_drawn = None
        self._keeps_digests = False

    @property
    def is_in_order(self) -> bool:
        return not self.worker_count or getattr(self.loader, "in_order", True)

    @property
    def size(self) -> list[int | None]:
        """What a pass has to have in common with the one that it replays."""
        if not self._is_ordinary:
            return [_length(self.loader)]
        return [*map(_length, (self.loader.dataset, self.loader)), self.worker_count * self.is_stream]

    @property
    def is_replayable(self) -> bool:
        """Not if its persistent workers were started by other code."""
        return self._indices is not None or not self._is_ordinary

    def stored(self, taken: int, worker_states: WorkerStates) -> StoredPass | None:
        """The pass as it was when the epoch had taken that many batches, if that is still known."""
        then = next((each for each in reversed(self._passes) if each.began_after < max(1, taken)), None)
        if then is None or not self.is_replayable:
            return None
        workers = [encode(unpickled(worker_states.get(each, {}))) for each in range(self.worker_count)]
        given = min(taken - then.began_after, then.given)
        return StoredPass(
            given,
            then.first,
            self._digest_of(then, given - 1),
            then.began_after > 0,
            encode(then.at_start),
            encode(then.at_first),
            encode(then.at_workers),
            workers=workers if self._keeps_workers else None,
        )

    def worker_states(self, *, is_over: bool = False) -> WorkerStates:
        """Those for new workers. A stream's go through the whole pass again, unless it `is_over`."""
        return self._passes[-1].workers if self.is_stream and self._passes and not is_over else self._reports.states

    def go_to(
        self,
        stored: StoredPass,
        taken: int,
        salt: int,
        may_read_on: Callable[[int, int], bool],
        at_last: States | None = None,
    ) -> Outcome:
        """Replay a pass, and leave the generators anywhere.

        A stream "drifts" if it begins as it did, but later draws other random numbers or gives another batch.

        Args:
            may_read_on: Asked after each batch of a stream, with those that have been read and those to go.
            at_last: The generators' states before a stream's last batch. With them, even if there are none, the
                replay has to be exact. It then ends at once if the first batch differs.
        """
        at_start, before_fetch, self.before_fetch = decode(stored.at_start), self.before_fetch, None
        self._passes.clear()
        self._take_over_workers(stored, salt, is_needed=bool(stored.at_workers))
        self.generators.write(at_start)
        current = self._begin_pass(at_start, taken - stored.given if stored.is_repeat else 0)
        outcome: Outcome | None = None
        if self.is_stream:
            self._iterator = self._iterate_anew()
            self.generators.write(decode(stored.at_first))
            outcome = self._read_forward(stored, may_read_on, at_last)
        else:
            self._iterator = self._iterate(is_held=True, salt=salt * (stored.workers is None and stored.given > 0))
            current.at_first, current.given = decode(stored.at_first), stored.given
            self.generators.write(current.at_first)
            self._carry_on()
            current.first = None if self._indices is None else self._indices.first
        self.taken, self.before_fetch = taken, before_fetch
        if outcome is not None or not stored.given:
            return outcome or "same"
        if differ(current.first, stored.first):
            return "differs"
        if differ(self._digest_of(current, stored.given - 1), stored.last):
            return "drifts" if self.is_stream else "differs"
        return "same"

    def _read_forward(
        self, stored: StoredPass, may_read_on: Callable[[int, int], bool], at_last: States | None
    ) -> Outcome | None:
        current = self._passes[-1]
        has_drifted = False
        while current.given < stored.given:
            if at_last and not self.worker_count and current.given == stored.given - 1:
                now = encode(self.generators.read())
                then = encode(at_last)
                has_drifted = any(now[name] not in (state, stored.at_first.get(name)) for name, state in then.items())
                self.generators.write(at_last)
            try:
                next(self)
            except StopIteration:
                return "ends"
            if at_last is not None and current.given == 1 and differ(current.first, stored.first):
                return "differs"  # reading on might use the data up
            if current.given < stored.given and not may_read_on(current.given, stored.given - current.given):
                return "given up"
        return "drifts" if has_drifted else None

    @property
    def own_iterator(self) -> object:
        """That of a stream which is read in this process, and None for any other loader."""
        return self._iterator if self.is_stream and not self.worker_count else None

    def go_past(self, stored: StoredPass, salt: int) -> None:
        """For a pass that was over. Only persistent workers have something of it left."""
        if self.worker_count and self.loader.persistent_workers:
            self._take_over_workers(stored, salt, is_needed=True)
            self._passes[-1].at_workers = self._at_workers

    def close(self) -> None:
        """Let go of the iterator, so that its workers end even while a traceback has this."""
        self.stop_following()
        self._iterator = iter(())

    def stop(self) -> None:
        """End the pass, and any persistent workers."""
        self._stop_workers()
        self._passes[-1].workers = self._reports.states = {}

    def begin_again(self) -> None:
        self._stop_workers()
        self.is_epoch_start = True
        iter(self)
        self.is_epoch_start = False

    @property
    def can_recycle(self) -> bool:
        is_plain = not self.is_stream and self.is_in_order and self.is_replayable
        return is_plain and internals.has_workers(self._iterator)

    def recycle(self, salt: int) -> None:
        """Replace the workers. New ones load what the old had been loading ahead."""
        indices = self._indices
        assert indices is not None
        self._stop_workers()
        with self.generators.kept():
            self.generators.write(_of_the_host(self._at_workers))
            self._iterator = self._iterate(indices, is_held=True, salt=salt * (not self._keeps_workers))
            self._carry_on()

    def _digest_of(self, of_pass: _Pass, batch: int) -> str | None:
        if self.is_stream or self._indices is None:
            return of_pass.latest.get(batch)
        return self._indices.digest_of(batch) if of_pass is self._passes[-1] else None

    @property
    def _reuses_workers(self) -> bool:
        return internals.has_waiting_workers(self.loader) or self._salt_of_successors is not None

    def _begin_pass(self, states: States, began_after: int | None = None) -> _Pass:
        is_reuse = self._reuses_workers
        if not is_reuse:
            self._at_workers = states
            self._reports.states = self._reports.states if began_after is not None else {}
        after = self.taken if began_after is None else began_after
        self._passes.append(_Pass(after, states, self._at_workers if is_reuse else {}, self._reports.states))
        return self._passes[-1]

    def _take_over_workers(self, stored: StoredPass, salt: int, *, is_needed: bool) -> None:
        self._stop_workers()
        self._reports.states = {at: pickled(decode(each)) for at, each in enumerate(stored.workers or ())}
        if is_needed and self.worker_count and self.loader.persistent_workers:
            self._at_workers = decode(stored.at_workers or stored.at_start)
            salt *= stored.workers is None
            if self.is_stream:  # not yet, since a worker calls the dataset's `__iter__` as it starts
                self._salt_of_successors = salt
            else:
                self.generators.write(self._at_workers)
                self._iterator = self._iterate(is_held=True, salt=salt)

    def _iterate_anew(self) -> Iterator[Any]:
        salt, self._salt_of_successors = self._salt_of_successors, None
        if salt is None:
            return self._iterate()
        with self.generators.kept():
            self.generators.write(_of_the_host(self._at_workers))
            return self._iterate(salt=salt)

    def _iterate(self, indices: Indices | None = None, *, is_held: bool = False, salt: int = 0) -> Iterator[Any]:
        loader, attributes = self.loader, dict[str, object]()
        if self._is_ordinary and not internals.has_waiting_workers(loader):
            name, ahead = internals.sampler_attribute(loader), loader.num_workers * (loader.prefetch_factor or 0)
            attributes[name] = self._indices = indices if indices is not None else Indices(vars(loader)[name], ahead)
            if self._keeps_workers or salt or self._reports.states:
                streams = WorkerStreams(loader, self._reports.states, salt)
                attributes["worker_init_fn"] = streams.start
                if self._keeps_workers and loader.num_workers:
                    attributes["collate_fn"] = streams
                else:
                    self._reports.states = {}
        with contextlib.ExitStack() as meanwhile:
            if attributes:
                meanwhile.enter_context(internals.with_attributes(loader, attributes))
            if is_held and self._indices is not None:
                meanwhile.enter_context(self._indices.held(keeps_pass=indices is not None))
            iterator: Iterator[Any] = iter(loader)
        if "collate_fn" in attributes:
            internals.filter_batches(iterator, self._reports.take)
        return iterator

    def _carry_on(self) -> None:
        assert self._indices is not None
        given = self._passes[-1].given
        internals.carry_on(self._iterator, self._indices.after(given), given)

    def _stop_workers(self) -> None:
        if self._is_ordinary:
            internals.stop_workers(self.loader, self._iterator)
        self._iterator = None


class _Batches:
    """Stands in for the loader's iterator, of which there is a new one after a replay, or with new workers."""

    def __init__(self, tracked: TrackedLoader) -> None:
        self._tracked = tracked

    def __next__(self) -> Any:
        return next(self._tracked)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # as Lightning pickles a DataLoader's

    @property
    def stands_for(self) -> object:
        """For a census, since a stream's iterator may be what leaks."""
        return self._tracked._iterator


def _of_the_host(states: States) -> States:
    """Leave out the device's, which no worker's seed comes from. A write to it would seed cuDNN's dropout anew."""
    return {name: state for name, state in states.items() if name != "device"}


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
