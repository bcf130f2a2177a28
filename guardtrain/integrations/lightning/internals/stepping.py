"""Stepping into the closure in which Lightning runs a training batch, so that one which fails can be skipped."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain.patching.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Batch(NamedTuple):
    """One training batch, whose `run` is its forward and its backward pass.

    Attributes:
        zero_grad: What `run` calls between the two in a step's first batch. None in the others.
    """

    number: int
    contents: Any
    run: Callable[[], Any]
    zero_grad: Callable[[], None] | None


def around_each_batch(trainer: "Trainer", patches: Patches, run: Callable[[Batch], Any]) -> None:
    """Have the optimizer's closure call `run` with the batch, and return the loss that this gives."""

    def make_closure(usual: Callable[..., Any], arguments: Any, optimizer: Any, index: int) -> _Closure:
        closure = usual(arguments, optimizer, index)
        return _Closure(closure, Batch(index, arguments.get("batch"), closure, closure._zero_grad_fn), run)

    patches.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", make_closure)


def clip_only_gradients(trainer: "Trainer", patches: Patches) -> None:
    """Leave out the clipping in a step that has no gradients, where clipping by value would fail."""

    def clip(usual: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        optimizer = args[1]
        if any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"]):
            usual(*args, **kwargs)

    patches.wrap(trainer.precision_plugin, "_clip_gradients", clip)


def leave_failed_hook(trainer: "Trainer") -> None:
    """Tell the module that it is no longer in the hook which has raised."""
    trainer.lightning_module._current_fx_name = None


class _Closure:
    """Stands in for Lightning's closure."""

    def __init__(self, usual: Any, batch: Batch, run: Callable[[Batch], Any]) -> None:
        self._usual = usual
        self._batch = batch
        self._run = run

    def __call__(self) -> Any:
        return self._run(self._batch)

    def consume_result(self) -> Any:
        """Return the batch's result. A skipped batch has that of a `training_step` which has returned None."""
        if self._usual._result is None:
            return sys.modules[type(self._usual).__module__].ClosureResult(None)
        return self._usual.consume_result()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)
