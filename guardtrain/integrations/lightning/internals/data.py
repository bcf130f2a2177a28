"""Lightning's combined loader, and the fetcher that takes batches from it."""

import sys
from typing import TYPE_CHECKING, Any

from guardtrain.integrations.lightning.internals.loops import fetcher_of, is_a
from guardtrain.patching.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def iterate_over(trainer: "Trainer", patches: Patches, iterables: list[Any]) -> None:
    """Have an `iter` take these for the training loaders, until the patch is removed. Its iterator keeps them."""
    patches.replace(trainer.fit_loop._combined_loader, "_flattened", iterables)


def is_iterating_over(trainer: "Trainer", iterables: list[Any]) -> bool:
    """Tell whether the epoch's iterator was made under `iterate_over` with this very list."""
    combined = trainer.fit_loop._combined_loader
    return combined is not None and getattr(combined._iterator, "iterables", None) is iterables


def hands_over_the_iterator(trainer: "Trainer") -> bool:
    """Tell whether `training_step` takes `dataloader_iter`, and so fetches its own batches."""
    return is_a(fetcher_of(trainer), "_DataLoaderIterDataFetcher")


def fetches_ahead(trainer: "Trainer") -> bool:
    """Tell whether Lightning fetches one batch ahead, as it does to see the end of data that has no length."""
    return getattr(fetcher_of(trainer), "length", 0) is None


def fetched_ahead(trainer: "Trainer") -> list[Any]:
    """Return Lightning's own list of the batches that it has fetched ahead."""
    return getattr(fetcher_of(trainer), "batches", [])


def refetch(trainer: "Trainer", have_run_out: list[bool]) -> None:
    """Bring the fetcher up to date after the loaders have moved, given which of them have run out in this epoch."""
    fetcher = fetcher_of(trainer)
    combined = fetcher.iterator._iterator
    if hasattr(combined, "_consumed"):
        combined._consumed = have_run_out
    if fetches_ahead(trainer):
        fetcher.batches = []
        fetcher.done = False
        try:
            fetcher.batches.append(next(fetcher))
        except StopIteration:
            fetcher.done = True


def fetch_from_current_loaders(trainer: "Trainer") -> None:
    """Have the fetcher take the loaders that the fit has now, which may be those of a later epoch."""
    combined: Any = trainer.fit_loop._combined_loader
    fetcher_of(trainer).setup(combined)
    if combined._iterator is None:  # without one it has no length, which Lightning asks for as the fit ends
        modes = sys.modules[type(combined).__iter__.__module__]._SUPPORTED_MODES
        combined._iterator = modes[combined._mode]["iterator"](combined.flattened, combined._limits)


def unload_training_data(trainer: "Trainer") -> None:
    """Have the loaders made again, which `estimated_stepping_batches` may have made before the checkpoint was read."""
    fit_loop = trainer.fit_loop
    if fit_loop._data_fetcher is not None:
        fit_loop._data_fetcher.teardown()
    fit_loop._combined_loader = None
    fit_loop._data_fetcher = None


def load_validation_data(trainer: "Trainer") -> None:
    """Make the fit's validation loaders now, as its first validation run would."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True
