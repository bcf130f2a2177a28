"""Steering torch's DataLoader: what its next iterator is made from, and where that iterator starts."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from guardtrain.patching.patches import Patches

MAKE_ITERATOR = "_get_iterator"
_METHODS = ("__iter__", MAKE_ITERATOR, "_index_sampler", "_auto_collation")
_SWAPPED = ("sampler", "batch_sampler", "collate_fn", "worker_init_fn")


def is_ordinary(loader: object) -> bool:
    """Tell whether a loader makes its iterators as torch's own does."""
    is_alike = all(getattr(type(loader), name, None) is getattr(DataLoader, name, None) for name in _METHODS + _SWAPPED)
    return is_alike and all(name in vars(loader) for name in _SWAPPED)


def sampler_attribute(loader: Any) -> str:
    """Name the attribute from which a loader's iterator takes each batch's indices."""
    return "batch_sampler" if loader._auto_collation else "sampler"


@contextlib.contextmanager
def with_attributes(loader: Any, attributes: dict[str, object]) -> Iterator[None]:
    """Give a loader other attributes within the context. An iterator that is made meanwhile keeps them."""
    with Patches() as patches:
        for name, value in attributes.items():
            patches.replace(loader, name, value)
        yield


def has_waiting_workers(loader: Any) -> bool:
    """Tell whether a loader's next pass goes to persistent workers that are running, and so draws no seed for them."""
    return is_ordinary(loader) and loader._iterator is not None


def would_keep_workers(loader: Any) -> bool:
    """Tell whether a loader has persistent workers that are yet to start."""
    return is_ordinary(loader) and loader.persistent_workers and loader._iterator is None


def has_workers(iterator: Any) -> bool:
    """Tell whether an iterator has workers that are running."""
    return not getattr(iterator, "_shutdown", True)


def stop_workers(loader: Any, iterator: Any = None) -> None:
    """Stop the workers of `iterator`, and the loader's persistent ones."""
    for running in filter(has_workers, (iterator, loader._iterator)):
        running._shutdown_workers()
    loader._iterator = None


def filter_batches(iterator: Any, function: Callable[[Any], Any]) -> None:
    """Pass what an iterator's workers send through `function`, whoever reads it."""
    process = type(iterator)._process_data
    owner = weakref.ref(iterator)  # a cycle would keep the workers alive
    iterator._process_data = lambda *sent: function(process(owner(), *sent))


def resume_iterator(iterator: Any, indices: Iterator[Any], batches_given: int) -> None:
    """Have an iterator that has had no indices resume from these, each at the worker whose turn it would be."""
    iterator._sampler_iter = indices
    iterator._num_yielded = batches_given
    if has_workers(iterator):
        for _ in range(batches_given % iterator._num_workers):
            next(iterator._worker_queue_idx_cycle)
        for _ in range(iterator._prefetch_factor * iterator._num_workers):
            iterator._try_put_index()
