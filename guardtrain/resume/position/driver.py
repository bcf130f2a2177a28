"""Making a loader's real iterators, and starting and stopping its workers.

Two stand-ins are put on an ordinary DataLoader while it makes an iterator, which then keeps them. `Indices` takes the
sampler's place, and `WorkerStreams` takes that of `worker_init_fn` and `collate_fn`.

An iterator asks for indices as soon as it is made, so that its workers can load ahead. To start in the middle of a
pass, it is made *held*: it draws its seed and starts its workers as usual, but gets no indices until `release_after`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from guardtrain.resume.position.generators import Generators, States, decode
from guardtrain.resume.position.indices import Indices
from guardtrain.resume.position.stored import StoredPass
from guardtrain.resume.position.workers import NO_SALT, WorkerReports, WorkerStreams, pickle_states
from guardtrain.torch_internals import dataloader


class LoaderDriver:
    """The owner of one loader's current iterator and of its workers.

    Args:
        is_thorough: Whether workers are to report their generators' states with each batch.

    Attributes:
        is_ordinary: Whether the loader makes its iterators as torch's own DataLoader does.
        iterator: The loader's own iterator, or None once it has been stopped.
        indices: The stand-in for the sampler, once this driver has made an iterator of an ordinary DataLoader.
        reports: The states of the workers' generators. New workers start from them.
        at_workers: The states of this process's generators as the current workers were started.
    """

    def __init__(self, loader: Any, generators: Generators, *, is_thorough: bool) -> None:
        self._loader = loader
        self._generators = generators
        self.is_ordinary = dataloader.is_ordinary(loader)
        self.is_stream = not self.is_ordinary or issubclass(type(loader.dataset), IterableDataset)
        self.worker_count = int(loader.num_workers) if self.is_ordinary else 0
        self.keeps_worker_states = is_thorough and self.worker_count > 0
        self.iterator: Any = None
        self.indices: Indices | None = None
        self.reports = WorkerReports()
        self.at_workers: States = {}
        # It is set while a stream's next workers are to stand for the persistent workers of an earlier process.
        self._salt_of_successors: int | None = None

    @property
    def has_persistent_workers(self) -> bool:
        """Tell whether the loader keeps its workers from one pass to the next."""
        return self.worker_count > 0 and bool(self._loader.persistent_workers)

    @property
    def reuses_workers(self) -> bool:
        """Tell whether the next pass goes to the workers of an earlier pass, and so draws no seed for them."""
        return dataloader.has_waiting_workers(self._loader) or self._salt_of_successors is not None

    def start(self) -> None:
        """Make the iterator for a pass that runs from its first batch."""
        salt = self._salt_of_successors
        self._salt_of_successors = None
        if salt is None:
            self.iterator = self._make_iterator(NO_SALT)
            return
        with self._generators_as_workers_started():
            self.iterator = self._make_iterator(salt)

    def start_held(self, salt: int) -> None:
        """Make the iterator for a new pass of the sampler, and give it no indices yet."""
        self.iterator = self._make_iterator(salt, is_held=True)

    def release_after(self, batches: int) -> None:
        """Give a held iterator the indices of its pass, except those of the first `batches` batches."""
        assert self.indices is not None
        dataloader.resume_iterator(self.iterator, self.indices.after(batches), batches)

    def replace_workers(self, batches: int, salt: int) -> None:
        """Replace the workers of a pass that has given `batches` batches. The sampler stays where it is."""
        assert self.indices is not None
        self.stop_workers()
        if self.keeps_worker_states:
            salt = NO_SALT
        with self._generators_as_workers_started():
            self.iterator = self._make_iterator(salt, is_held=True, keeps_pass=True)
            self.release_after(batches)

    def load_worker_states(self, stored: StoredPass) -> None:
        """Stop the workers, and have the next ones start from the states in a stored pass."""
        self.stop_workers()
        stored_workers = enumerate(stored.workers or ())
        self.reports.states = {worker: pickle_states(decode(states)) for worker, states in stored_workers}

    def restart_persistent_workers(self, stored: StoredPass, salt: int) -> None:
        """Start workers with the seed that the persistent workers of a stored pass had. This moves the generators."""
        self.at_workers = decode(stored.at_workers or stored.at_start)
        if stored.workers is not None:
            salt = NO_SALT
        if self.is_stream:
            # A worker calls the dataset's `__iter__` as it starts, so these have to wait for their pass.
            self._salt_of_successors = salt
        else:
            self._generators.write(self.at_workers)
            self.start_held(salt)

    def stop_workers(self) -> None:
        """Let go of the iterator, and end its workers and any persistent ones."""
        if self.is_ordinary:
            dataloader.stop_workers(self._loader, self.iterator)
        self.iterator = None

    @contextlib.contextmanager
    def _generators_as_workers_started(self) -> Iterator[None]:
        """Have new workers draw the seed that the earlier ones drew, and leave the generators as they are now."""
        # No worker's seed comes from the device's generator, and a write to that would seed cuDNN's dropout anew.
        of_the_host = {name: state for name, state in self.at_workers.items() if name != "device"}
        with self._generators.kept():
            self._generators.write(of_the_host)
            yield

    def _make_iterator(self, salt: int, *, is_held: bool = False, keeps_pass: bool = False) -> Iterator[Any]:
        loader = self._loader
        stand_ins: dict[str, object] = {}
        # Persistent workers come with their iterator, which has its stand-ins already.
        if self.is_ordinary and not dataloader.has_waiting_workers(loader):
            stand_ins = self._sampler_stand_in(keeps_pass=keeps_pass) | self._worker_stand_ins(salt)
        with contextlib.ExitStack() as meanwhile:
            if stand_ins:
                meanwhile.enter_context(dataloader.with_attributes(loader, stand_ins))
            if is_held and self.indices is not None:
                meanwhile.enter_context(self.indices.held(keeps_pass=keeps_pass))
            iterator: Iterator[Any] = iter(loader)
        if "collate_fn" in stand_ins:
            dataloader.filter_batches(iterator, self.reports.take)
        return iterator

    def _sampler_stand_in(self, *, keeps_pass: bool) -> dict[str, object]:
        loader = self._loader
        name = dataloader.sampler_attribute(loader)
        if not keeps_pass:
            most_ahead = loader.num_workers * (loader.prefetch_factor or 0)
            self.indices = Indices(vars(loader)[name], most_ahead)
        return {name: self.indices}

    def _worker_stand_ins(self, salt: int) -> dict[str, object]:
        if not (self.keeps_worker_states or salt != NO_SALT or self.reports.states):
            return {}
        streams = WorkerStreams(self._loader, self.reports.states, salt)
        if self.keeps_worker_states and self._loader.num_workers:
            return {"worker_init_fn": streams.start, "collate_fn": streams}
        self.reports.states = {}  # These workers will not report, so the states would go out of date.
        return {"worker_init_fn": streams.start}
