"""Passing the generators of a validation loader's persistent workers on to the workers that replace them."""

from collections.abc import Callable
from typing import Any

import torch

from guardtrain.resume.position.generators import Encoded, decode, encode
from guardtrain.resume.position.workers import NO_SALT, WorkerReports, WorkerStreams, pickle_states, unpickle_states
from guardtrain.torch_internals import dataloader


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
