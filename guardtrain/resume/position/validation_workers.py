"""Carrying the random streams of a validation loader's persistent workers over to new workers."""

from collections.abc import Callable
from typing import Any

import torch

from guardtrain.resume.position.generators import Encoded, decode, encode
from guardtrain.resume.position.workers import WorkerReports, WorkerStreams, pickled, unpickled
from guardtrain.torch_internals import dataloader as internals


class ValidationWorkers:
    """Follows one such loader. Its workers last from one validation run to the next, and so do their streams."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._reports = WorkerReports()
        self._are_successors = False

    def start(self, make_iterator: Callable[[], Any]) -> Any:
        """Make the loader's iterator, with workers that report their states with each batch."""
        streams = WorkerStreams(self.loader, self._reports.states, salt=0)
        attributes: dict[str, object] = {"worker_init_fn": streams.start, "collate_fn": streams}
        if self._are_successors:  # the seed of the first workers has been drawn already
            attributes["generator"] = torch.Generator()
        self._are_successors = False
        with internals.with_attributes(self.loader, attributes):
            iterator = make_iterator()
        internals.filter_batches(iterator, self._reports.take)
        return iterator

    def forget(self) -> None:
        """Call after the sanity check, which a new process runs again with the same workers."""
        self._reports.states = {}

    def stored(self) -> dict[int, Encoded]:
        return {worker: encode(unpickled(states)) for worker, states in self._reports.states.items()}

    def restore(self, stored: dict[int, Encoded]) -> None:
        """Have the next validation run start workers that go on from these states."""
        if stored:
            internals.stop_workers(self.loader)
            self._reports.states = {worker: pickled(decode(states)) for worker, states in stored.items()}
            self._are_successors = True
