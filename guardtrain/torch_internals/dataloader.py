"""The private names of torch's DataLoader."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

MAKE_ITERATOR = "_get_iterator"
_METHODS = ("__iter__", MAKE_ITERATOR, "_index_sampler", "_auto_collation")
_SWAPPED = ("sampler", "batch_sampler", "collate_fn", "worker_init_fn")


def is_ordinary(loader: object) -> bool:
    """Whether it makes its iterators as torch's own does."""
    is_alike = all(getattr(type(loader), name, None) is getattr(DataLoader, name, None) for name in _METHODS + _SWAPPED)
    return is_alike and all(name in vars(loader) for name in _SWAPPED)


def sampler_attribute(loader: Any) -> str:
    """The one from which an iterator takes each batch's indices."""
    return "batch_sampler" if loader._auto_collation else "sampler"


@contextlib.contextmanager
def with_attributes(loader: Any, attributes: dict[str, object]) -> Iterator[None]:
    """An iterator that is made within keeps them. A DataLoader refuses `setattr` for its sampler."""
    own = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(own)


def has_waiting_workers(loader: Any) -> bool:
    """Whether its next pass goes to persistent workers that are there already, and so draws no seed for them."""
    return is_ordinary(loader) and loader._iterator is not None


def would_keep_workers(loader: Any) -> bool:
    """Whether it has persistent ones yet to start."""
    return is_ordinary(loader) and loader.persistent_workers and loader._iterator is None


def has_workers(iterator: Any) -> bool:
    return not getattr(iterator, "_shutdown", True)


def stop_workers(loader: Any, iterator: Any = None) -> None:
    """Those of `iterator`, and any persistent ones."""
    for each in filter(has_workers, (iterator, loader._iterator)):
        each._shutdown_workers()
    loader._iterator = None


def filter_batches(iterator: Any, function: Callable[[Any], Any]) -> None:
    """Pass what its workers send through `function`, whoever reads it."""
    process, owner = type(iterator)._process_data, weakref.ref(iterator)  # a cycle would keep the workers alive
    iterator._process_data = lambda *sent: function(process(owner(), *sent))


def carry_on(iterator: Any, indices: Iterator[Any], batches_given: int) -> None:
    """Have an iterator that has had no indices go on from these, each at the worker whose turn it would be."""
    iterator._sampler_iter, iterator._num_yielded = indices, batches_given
    if has_workers(iterator):
        for _ in range(batches_given % iterator._num_workers):
            next(iterator._worker_queue_idx_cycle)
        for _ in range(iterator._prefetch_factor * iterator._num_workers):
            iterator._try_put_index()
