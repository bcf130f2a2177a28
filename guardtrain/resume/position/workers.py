"""Passing the generators of DataLoader workers on to the workers that replace them.

Each worker sends its generators' states along with each batch. The main process takes them off as it uses the batch.
So it has the states that follow the batches that were used, however far the workers have loaded ahead.
"""

import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from guardtrain.resume.position.generators import Encoded, Generators, States, decode, encode
from guardtrain.torch_internals import dataloader

PickledStates = dict[str, bytes]  # by the generator's name
WorkerStates = Mapping[int, PickledStates]  # by the worker's id, and only of the generators that it has drawn from

NO_SALT = 0


class WorkerStreams:
    """The workers' side. `start` serves as the loader's `worker_init_fn`, and the object itself as its `collate_fn`.

    Args:
        states: The states from which the workers start.
        salt: Unless it is `NO_SALT`, the workers are seeded anew with it, so as not to repeat what earlier ones drew.

    Attributes:
        collate_fn: The loader's own.
    """

    def __init__(self, loader: Any, states: WorkerStates, salt: int) -> None:
        self.collate_fn: Callable[[Any], Any] = loader.collate_fn
        self._worker_init_fn: Callable[[int], object] | None = loader.worker_init_fn
        self._states = states
        self._salt = salt

    def start(self, worker: int) -> None:
        """Run the loader's own `worker_init_fn`, and then set this worker's generators."""
        if self._salt != NO_SALT:
            seed = int(np.random.SeedSequence([torch.initial_seed(), self._salt]).generate_state(1)[0])
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
        self._worker = worker
        dataset = getattr(get_worker_info(), "dataset", None)
        self._generators = Generators({"dataset": dataset}, with_numbers=True)
        self._as_seeded = pickle_states(self._generators.read())
        self._generators.write(unpickle_states(self._states.get(worker, {})))

    def __call__(self, samples: Any) -> tuple[Any, int, PickledStates]:
        """Return the batch, the worker's id, and the states of the generators that the worker has drawn from."""
        batch = self.collate_fn(samples)
        states = pickle_states(self._generators.read())
        moved = {name: state for name, state in states.items() if state != self._as_seeded[name]}
        return batch, self._worker, moved


class WorkerReports:
    """The main process's side, which receives what `WorkerStreams` sends.

    Attributes:
        states: The states after each worker's last batch that has been used. The mapping is replaced, and never
            changed, so a reference to it keeps the states of one moment.
    """

    def __init__(self) -> None:
        self.states: WorkerStates = {}

    def take(self, sent: Any) -> Any:
        """Note the states that a worker has sent, and return the batch alone."""
        batch, worker, states = sent
        self.states = {**self.states, worker: states}
        return batch


def pickle_states(states: States) -> PickledStates:
    return {name: pickle.dumps(state) for name, state in states.items()}


def unpickle_states(states: PickledStates) -> States:
    return {name: pickle.loads(state) for name, state in states.items()}


class ValidationWorkers:
    """Follows the persistent workers of one validation loader, whose generators last from one run to the next."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._reports = WorkerReports()
        self._are_successors = False

    def start(self, make_iterator: Callable[[], Any]) -> Any:
        """Make the loader's iterator, with workers that report their states with each batch."""
        streams = WorkerStreams(self.loader, self._reports.states, NO_SALT)
        stand_ins: dict[str, object] = {"worker_init_fn": streams.start, "collate_fn": streams}
        if self._are_successors:
            # The first workers' seed has been drawn already. Drawing another would shift all later random numbers.
            stand_ins["generator"] = torch.Generator()
        self._are_successors = False
        with dataloader.with_attributes(self.loader, stand_ins):
            iterator = make_iterator()
        dataloader.filter_batches(iterator, self._reports.take)
        return iterator

    def forget(self) -> None:
        """Forget the states. Call it after the sanity check, which a new process runs again with the same workers."""
        self._reports.states = {}

    def stored(self) -> dict[int, Encoded]:
        """Return the states of each worker's generators, as plain data."""
        return {worker: encode(unpickle_states(states)) for worker, states in self._reports.states.items()}

    def restore(self, stored: dict[int, Encoded]) -> None:
        """Stop the workers, and have the next validation run start new ones from these states, if there are any."""
        if stored:
            dataloader.stop_workers(self.loader)
            self._reports.states = {worker: pickle_states(decode(states)) for worker, states in stored.items()}
            self._are_successors = True
