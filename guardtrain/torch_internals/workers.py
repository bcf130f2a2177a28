"""DataLoaders' iterators and workers, as a diagnosis finds them."""

import gc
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
