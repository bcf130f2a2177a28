"""Carrying the random streams of DataLoader workers over to new workers."""

import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from guardtrain.resume.position.generators import Generators, States

Pickled = dict[str, bytes]
WorkerStates = Mapping[int, Pickled]  # by worker, of the generators that it has drawn from


class WorkerStreams:
    """Runs in each worker: as its `worker_init_fn`, and as a `collate_fn` that sends the states with each batch.

    Args:
        salt: If not 0, the workers are seeded anew with it, so that they do not repeat what earlier ones drew.
    """

    def __init__(self, loader: Any, states: WorkerStates, salt: int) -> None:
        self._start: Callable[[int], object] | None = loader.worker_init_fn
        self.collate_fn: Callable[[Any], Any] = loader.collate_fn
        self._states, self._salt = states, salt

    def start(self, worker: int) -> None:
        if self._salt:
            seed = int(np.random.SeedSequence([torch.initial_seed(), self._salt]).generate_state(1)[0])
            for reseed in (random.seed, np.random.seed, torch.manual_seed):
                reseed(seed)
        if self._start is not None:
            self._start(worker)
        self._worker = worker
        self._generators = Generators({"dataset": getattr(get_worker_info(), "dataset", None)}, with_numbers=True)
        self._unused = pickled(self._generators.read())
        self._generators.write(unpickled(self._states.get(worker, {})))

    def __call__(self, samples: Any) -> tuple[Any, int, Pickled]:
        batch, states = self.collate_fn(samples), pickled(self._generators.read())
        return batch, self._worker, {name: each for name, each in states.items() if each != self._unused[name]}


class WorkerReports:
    """The other end. Its `states` are those after each worker's last batch that has been used."""

    def __init__(self) -> None:
        self.states: WorkerStates = {}

    def take(self, sent: Any) -> Any:
        batch, worker, states = sent
        self.states = {**self.states, worker: states}
        return batch


def pickled(states: States) -> Pickled:
    return {name: pickle.dumps(state) for name, state in states.items()}


def unpickled(states: Pickled) -> States:
    return {name: pickle.loads(state) for name, state in states.items()}
