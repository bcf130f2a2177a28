"""DataLoaders' iterators and workers, as a diagnosis finds them, and as a signal does."""

import gc
import mmap
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

import torch

DATALOADER_WORKER_NAME = "pt_data_worker"  # what a worker calls its process on Linux
WORKER_LOOP = "_worker_loop"  # the function that a worker runs, with these variables:
WORKER_VARIABLES = ("index_queue", "dataset", "collate_fn", "fetcher")


def with_subclasses(base: type) -> list[type]:
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds


def dataloader_iterators() -> list[Any]:
    """Each live DataLoader iterator. It looks through all objects."""
    kinds = with_subclasses(torch.utils.data.dataloader._BaseDataLoaderIter)
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kinds[0])]


def dataloader_workers() -> dict[int, Any]:
    """The queue on which each DataLoader worker gets its indices, by its process id."""
    tables = map(vars, dataloader_iterators())
    pairs = (zip(each.get("_workers", ()), each.get("_index_queues", ()), strict=False) for each in tables)
    return {worker.pid: queue for each in pairs for worker, queue in each}


def shield_workers(numbers: Sequence[signal.Signals]) -> Callable[[], None]:
    """Have the workers that are forked from now on pass over these signals, until the undoing that it returns.

    A signal to the whole job would kill them, and torch would then raise in the middle of a step. They still end when
    their iterator or their parent does.
    """
    handling: Any = torch.utils.data._utils.signal_handling
    set_usual_handlers = handling._set_worker_signal_handlers
    is_undone = mmap.mmap(-1, 1)  # the workers share it
    parent = os.getpid()

    def end_if_undone(number: int, frame: object) -> None:
        if is_undone[0] or os.getppid() != parent:
            os._exit(0)

    def set_handlers() -> None:
        set_usual_handlers()
        for number in numbers:
            signal.signal(number, end_if_undone)

    def undo() -> None:
        is_undone[0] = 1
        if handling._set_worker_signal_handlers is set_handlers:
            handling._set_worker_signal_handlers = set_usual_handlers

    handling._set_worker_signal_handlers = set_handlers
    return undo
