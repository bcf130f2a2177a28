"""Following a loader through its data, and taking it back to where it was.

A *pass* is one `iter` of a loader, with the batches that it gives. An epoch has one pass of each loader, or several of
a loader that runs out before the others. A *stream* is a loader whose batches cannot be skipped without loading them:
a DataLoader of an `IterableDataset`, or any iterable that is no ordinary DataLoader.

Following
    The training loop iterates over a `TrackedLoader` in place of the loader. The order of a pass follows from the
    generators' states at two moments: as the pass begins, and just before its first batch, since a sampler may draw
    at either. Both are noted, and the batches are counted. The last two passes are kept, because the loop may have
    fetched ahead into the next one.

What is stored
    A `StoredPass` has those states, the count, and digests of the first and the last batch, or of their indices.

Replaying
    `go_to` sets the generators as they were, and begins the pass again.

    - With a sampler, the indices of the batches that were given are drawn and dropped. Nothing is loaded.
    - A stream is read forward, batch by batch.

    The digests then show whether the data has come as it did. The caller sets the generators to their saved states.

Workers
    A worker has generators of its own. It seeds them with a number that the loader draws as it starts the worker.

    - A replayed pass draws that number again. But persistent workers may date from an earlier pass, so the states at
      their start are stored too, and new workers are started under those.
    - A thorough tracker has each worker send its states with each batch. New workers get the states that followed
      the last batch that was used, and so load what the old ones would have. The workers of a stream read the whole
      pass again, so they get the states from its start.
    - Without those states, new workers would repeat the random numbers of the old. They are seeded anew, with a *salt*.

`recycle` replaces the workers of a running pass by the same means.
"""

import operator
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.utils.data import DataLoader

from guardtrain.resume.position.digests import BatchSample, batch_digest, differ, digest_of_sample, sample_batch
from guardtrain.resume.position.driver import LoaderDriver
from guardtrain.resume.position.generators import GLOBAL_GENERATORS, Generators, States, decode, encode
from guardtrain.resume.position.indices import KEPT_BEHIND
from guardtrain.resume.position.stored import StoredPass
from guardtrain.resume.position.workers import NO_SALT, WorkerStates, unpickle_states
from guardtrain.torch_internals import dataloader

ReplayOutcome = Literal[
    "same",  # The replay has reached the position, and nothing shows that the data is different.
    "differs",  # The first batch is another, or the sampler's last indices are.
    "drifts",  # A stream began as it did, but later drew other random numbers or gave another batch.
    "ends",  # A stream ran out before the position.
    "given up",  # The caller did not let a stream be read any further.
]


@dataclass
class _Pass:
    """What is known of one pass while it runs.

    Attributes:
        began_after: How many batches the epoch had taken from earlier passes.
        at_start: The generators' states as it began.
        at_workers: Their states as its workers were started, if those are an earlier pass's. Otherwise it is empty.
        workers: The states of the workers' own generators as it began.
        at_first: The generators' states just before its first batch, unless it has workers.
        first: A digest of its first batch, or of that batch's indices.
        latest: Samples of a stream's latest batches, by their number in the pass.
        given: How many batches it has given.
        has_drawn: Whether making its iterator drew from a global generator.
    """

    began_after: int
    at_start: States
    at_workers: States
    workers: WorkerStates
    at_first: States = field(default_factory=dict)
    first: str | None = None
    latest: dict[int, BatchSample] = field(default_factory=dict)
    given: int = 0
    has_drawn: bool = False


class TrackedLoader:
    """A stand-in for a loader, which follows its passes. The loader gives and draws exactly what it would have.

    Args:
        is_thorough: Whether to keep the states of the workers' generators too. Of a stream without workers, a sample
            of each batch is kept instead.

    Attributes:
        taken: How many batches this epoch has taken.
        is_epoch_start: Whether the next pass is the first of an epoch. The caller sets it.
        before_fetch: Is called with `taken` before each batch is fetched.
        before_pass: Is called before each pass, with this tracker and with whether the pass will start workers.
        if_nothing_drawn: Is called with this tracker if a pass gives its first batch without having drawn from a
            global generator.
    """

    def __init__(self, loader: Any, generators: Generators, *, is_thorough: bool) -> None:
        self.loader = loader
        self.generators = generators
        self._driver = LoaderDriver(loader, generators, is_thorough=is_thorough)
        self.is_stream = self._driver.is_stream
        self.worker_count = self._driver.worker_count
        self.taken = 0
        self.is_epoch_start = True
        self.before_fetch: Callable[[int], None] | None = None
        self.before_pass: Callable[[TrackedLoader, bool], None] | None = None
        self.if_nothing_drawn: Callable[[TrackedLoader], None] | None = None
        self._keeps_digests = is_thorough and self.is_stream and not self.worker_count
        self._passes: deque[_Pass] = deque(maxlen=2)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the loader itself, since a `CombinedLoader` that is pickled in mid-run holds this tracker."""
        return operator.getitem, ((self.loader,), 0)

    def __len__(self) -> int:
        return len(self.loader)

    # Following

    def __iter__(self) -> "_Batches":
        driver = self._driver
        if self.is_epoch_start:
            self.taken = 0
            self._passes.clear()
        if self.before_pass is not None:
            starts_workers = self.worker_count > 0 and not driver.reuses_workers
            self.before_pass(self, starts_workers)
        if not driver.reuses_workers:
            driver.reports.states = {}
        current = self._add_pass(self.generators.read(), began_after=self.taken)
        driver.start()
        # A DataLoader always draws its workers' seed here, even if it has no workers. That does not count.
        if self.if_nothing_drawn is not None and not isinstance(self.loader, DataLoader):
            current.has_drawn = self._has_drawn_since(current.at_start)
        return _Batches(self)

    def fetch(self) -> Any:
        """Return the pass's next batch, or raise `StopIteration`."""
        current = self._passes[-1]
        if self.before_fetch is not None:
            self.before_fetch(self.taken)
        if not current.given and not self.worker_count:
            current.at_first = self.generators.read()
        batch = next(self._driver.iterator)
        if not current.given:
            self._note_first_batch(current, batch)
        if self._keeps_digests:
            current.latest[current.given] = sample_batch(batch)
            current.latest.pop(current.given - KEPT_BEHIND, None)
        current.given += 1
        self.taken += 1
        return batch

    def _add_pass(self, at_start: States, *, began_after: int) -> _Pass:
        driver = self._driver
        if driver.reuses_workers:
            at_workers = driver.at_workers
        else:
            at_workers = {}
            driver.at_workers = at_start
        self._passes.append(_Pass(began_after, at_start, at_workers=at_workers, workers=driver.reports.states))
        return self._passes[-1]

    def _note_first_batch(self, current: _Pass, batch: object) -> None:
        indices = self._driver.indices
        if self.is_stream or indices is None:
            current.first = batch_digest(batch)
        else:
            current.first = indices.first
        if self.if_nothing_drawn is not None and not (current.has_drawn or self._has_drawn_since(current.at_first)):
            self.if_nothing_drawn(self)

    def _has_drawn_since(self, states: States) -> bool:
        before = encode(states)
        now = encode(self.generators.read())
        return any(now[name] != before[name] for name in GLOBAL_GENERATORS)

    def stop_following(self) -> None:
        """Call no callback and make no digests from now on, and only pass the batches on."""
        self.before_fetch = None
        self.before_pass = None
        self.if_nothing_drawn = None
        self._keeps_digests = False

    def close(self) -> None:
        """Let go of the iterator, so that its workers end even while a traceback holds this tracker."""
        self.stop_following()
        self._driver.iterator = iter(())

    def stop(self) -> None:
        """End the pass and any persistent workers, and forget the workers' states."""
        self._driver.stop_workers()
        self._driver.reports.states = {}
        self._passes[-1].workers = {}

    def begin_again(self) -> None:
        """Start the epoch's data again from its first batch, with new workers."""
        self._driver.stop_workers()
        self.is_epoch_start = True
        iter(self)
        self.is_epoch_start = False

    # Storing

    @property
    def is_in_order(self) -> bool:
        """Tell whether the batches come in the sampler's order, and not as the workers finish them."""
        return not self.worker_count or getattr(self.loader, "in_order", True)

    @property
    def is_replayable(self) -> bool:
        """Tell whether its passes can be replayed. They cannot if other code has started its persistent workers."""
        return self._driver.indices is not None or not self._driver.is_ordinary

    @property
    def size(self) -> list[int | None]:
        """Return the numbers that a loader must have in common with this one to replay its pass."""
        if not self._driver.is_ordinary:
            return [_length(self.loader)]
        stream_workers = self.worker_count if self.is_stream else 0  # Each of them reads a copy of the stream.
        return [_length(self.loader.dataset), _length(self.loader), stream_workers]

    @property
    def own_iterator(self) -> object:
        """Return the iterator of a stream that is read in this process, or None for any other loader."""
        return self._driver.iterator if self.is_stream and not self.worker_count else None

    def worker_states(self, *, is_over: bool = False) -> WorkerStates:
        """Return the states from which new workers have to start.

        Args:
            is_over: Whether the pass will not be replayed. Until then, a stream's workers have to start from its start.
        """
        if self.is_stream and self._passes and not is_over:
            return self._passes[-1].workers
        return self._driver.reports.states

    def stored(self, taken: int, worker_states: WorkerStates) -> StoredPass | None:
        """Return the pass as it was when the epoch had taken `taken` batches, or None if that is no longer known."""
        begun = [known for known in self._passes if known.began_after < max(1, taken)]
        if not begun or not self.is_replayable:
            return None
        then = begun[-1]
        given = min(taken - then.began_after, then.given)
        workers = None
        if self._driver.keeps_worker_states:
            workers = [encode(unpickle_states(worker_states.get(worker, {}))) for worker in range(self.worker_count)]
        return StoredPass(
            given=given,
            first=then.first,
            last=self._digest_of(then, given - 1),
            is_repeat=then.began_after > 0,
            at_start=encode(then.at_start),
            at_first=encode(then.at_first),
            at_workers=encode(then.at_workers),
            workers=workers,
        )

    def _digest_of(self, of_pass: _Pass, batch: int) -> str | None:
        """Return the digest of the batch with that number in a pass, if it is still known."""
        indices = self._driver.indices
        if self.is_stream or indices is None:
            sample = of_pass.latest.get(batch)
            return None if sample is None else digest_of_sample(sample)
        return indices.digest_of(batch) if of_pass is self._passes[-1] else None

    # Replaying

    def go_to(
        self,
        stored: StoredPass,
        taken: int,
        salt: int,
        may_read_on: Callable[[int, int], bool],
        at_last: States | None = None,
    ) -> ReplayOutcome:
        """Replay a stored pass up to its position. This moves the generators, so the caller has to set them afterwards.

        Args:
            taken: How many batches the epoch had taken, those of earlier passes included.
            salt: Seeds new workers, if the states of the old ones were not stored.
            may_read_on: Is asked between two batches of a stream, with how many have been read and how many are left.
            at_last: The generators' states before a stream's last batch. Unless it is None, the replay has to be
                exact, and ends at once if the first batch differs. It is empty if the states are not known.
        """
        at_start = decode(stored.at_start)
        before_fetch = self.before_fetch
        self.before_fetch = None
        self._passes.clear()
        self._driver.load_worker_states(stored)
        if stored.at_workers and self._driver.has_persistent_workers:
            self._driver.restart_persistent_workers(stored, salt)
        self.generators.write(at_start)
        began_after = taken - stored.given if stored.is_repeat else 0
        current = self._add_pass(at_start, began_after=began_after)
        failure = None
        if self.is_stream:
            failure = self._read_forward(current, stored, may_read_on, at_last)
        else:
            self._skip_forward(current, stored, salt)
        self.taken = taken
        self.before_fetch = before_fetch
        return failure or self._compare_digests(current, stored)

    def go_past(self, stored: StoredPass, salt: int) -> None:
        """Restore what is left of a stored pass that was over, which is its persistent workers, if it had any."""
        if self._driver.has_persistent_workers:
            self._driver.load_worker_states(stored)
            self._driver.restart_persistent_workers(stored, salt)
            self._passes[-1].at_workers = self._driver.at_workers

    def _skip_forward(self, current: _Pass, stored: StoredPass, salt: int) -> None:
        """Begin the pass, and drop the indices of the batches that it had given."""
        driver = self._driver
        would_workers_repeat = stored.workers is None and stored.given > 0
        driver.start_held(salt if would_workers_repeat else NO_SALT)
        current.at_first = decode(stored.at_first)
        current.given = stored.given
        self.generators.write(current.at_first)
        driver.release_after(stored.given)
        current.first = None if driver.indices is None else driver.indices.first

    def _read_forward(
        self, current: _Pass, stored: StoredPass, may_read_on: Callable[[int, int], bool], at_last: States | None
    ) -> ReplayOutcome | None:
        """Begin a stream's pass, and read the batches that it had given. Return what went wrong, if anything did."""
        self._driver.start()
        self.generators.write(decode(stored.at_first))
        has_drifted = False
        while current.given < stored.given:
            is_last = current.given == stored.given - 1
            if is_last and at_last and not self.worker_count:
                has_drifted = self._has_drifted(stored, at_last)
                self.generators.write(at_last)
            try:
                self.fetch()
            except StopIteration:
                return "ends"
            if at_last is not None and current.given == 1 and differ(current.first, stored.first):
                return "differs"  # Reading on might use the data up.
            if not is_last and not may_read_on(current.given, stored.given - current.given):
                return "given up"
        return "drifts" if has_drifted else None

    def _has_drifted(self, stored: StoredPass, at_last: States) -> bool:
        """Tell whether the stream has drawn from a generator, and has not brought it to where it first was by now."""
        now = encode(self.generators.read())
        return any(now[name] not in (state, stored.at_first.get(name)) for name, state in encode(at_last).items())

    def _compare_digests(self, current: _Pass, stored: StoredPass) -> ReplayOutcome:
        if not stored.given:
            return "same"
        if differ(current.first, stored.first):
            return "differs"
        if differ(self._digest_of(current, stored.given - 1), stored.last):
            return "drifts" if self.is_stream else "differs"
        return "same"

    # Recycling

    @property
    def can_recycle(self) -> bool:
        """Tell whether the running pass has workers that `recycle` can replace."""
        can_skip_forward = not self.is_stream and self.is_in_order and self.is_replayable
        return can_skip_forward and dataloader.has_workers(self._driver.iterator)

    def recycle(self, salt: int) -> None:
        """Replace the workers. The new ones load again what the old ones had been loading ahead."""
        self._driver.replace_workers(batches=self._passes[-1].given, salt=salt)


class _Batches:
    """The iterator that the training loop holds. It stays valid when a replay or a recycling replaces the real one."""

    def __init__(self, tracked: TrackedLoader) -> None:
        self._tracked = tracked

    def __next__(self) -> Any:
        return self._tracked.fetch()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, as Lightning does with a DataLoader's iterator."""
        return type(None), ()

    @property
    def stands_for(self) -> object:
        """Show the real iterator to a census, since a stream's iterator may be what leaks."""
        return self._tracked._driver.iterator


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
