"""Finding the iterators and the workers of DataLoaders, and shielding the workers from signals."""

import gc
import mmap
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

import torch

from guardtrain.patching import lookup
from guardtrain.patching.patches import Patches

DATALOADER_WORKER_NAME = "pt_data_worker"  # what a worker calls its process on Linux
WORKER_LOOP = "_worker_loop"  # the function that a worker runs
WORKER_VARIABLES = ("index_queue", "dataset", "collate_fn", "fetcher")  # local variables of `WORKER_LOOP`


def with_subclasses(base: type) -> list[type]:
    """List a class, and then all classes that derive from it."""
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds


def dataloader_iterators() -> list[Any]:
    """List the live DataLoader iterators. This is slow, since it looks through all objects."""
    base = torch.utils.data.dataloader._BaseDataLoaderIter
    return [referrer for referrer in gc.get_referrers(*with_subclasses(base)) if issubclass(type(referrer), base)]


def dataloader_workers() -> dict[int, Any]:
    """Return the queue on which each DataLoader worker gets its indices, by the worker's process id."""
    queues = {}
    for attributes in map(vars, dataloader_iterators()):
        for worker, queue in zip(attributes.get("_workers", ()), attributes.get("_index_queues", ()), strict=False):
            queues[worker.pid] = queue
    return queues


def shield_workers(numbers: Sequence[signal.Signals]) -> Callable[[], None]:
    """Have the workers that are forked from now on pass over these signals, until the result is called.

    A signal to the whole job would kill them, and torch would then raise in the middle of a step. They still end when
    their iterator or their parent does.
    """
    handling = lookup.find("torch.utils.data._utils:signal_handling")
    set_usual_handlers = lookup.find("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers")
    is_lifted = mmap.mmap(-1, 1)  # one byte, which the workers share
    parent = os.getpid()

    def end_if_unshielded(number: int, frame: object) -> None:
        if is_lifted[0] or os.getppid() != parent:
            os._exit(0)

    def set_handlers() -> None:
        set_usual_handlers()
        for number in numbers:
            signal.signal(number, end_if_unshielded)

    def lift_in_running_workers() -> None:
        is_lifted[0] = 1

    patches = Patches()
    patches.replace(handling, "_set_worker_signal_handlers", set_handlers)
    patches.on_removal(lift_in_running_workers)
    return patches.remove
