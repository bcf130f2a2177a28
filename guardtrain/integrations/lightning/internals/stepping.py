"""The private Lightning names that skipping a batch uses."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain.patching.wrapping import wrap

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


def around_each_batch(trainer: "Trainer", run: Callable[[Batch], Any]) -> Callable[[], None]:
    """The optimizer's closure calls `run`, and gives what that does. Returns the undoing."""

    def make_closure(usual: Callable[..., Any], arguments: Any, optimizer: Any, index: int) -> _Closure:
        closure = usual(arguments, optimizer, index)
        return _Closure(closure, Batch(index, arguments.get("batch"), closure, closure._zero_grad_fn), run)

    return wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", make_closure)


def clip_only_gradients(trainer: "Trainer") -> Callable[[], None]:
    """Clipping by value fails in a step that has none. Returns the undoing."""

    def clip(usual: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if any(each.grad is not None for group in args[1].param_groups for each in group["params"]):
            usual(*args, **kwargs)

    return wrap(trainer.precision_plugin, "_clip_gradients", clip)


def leave_failed_hook(trainer: "Trainer") -> None:
    trainer.lightning_module._current_fx_name = None


class _Closure:
    def __init__(self, usual: Any, batch: Batch, run: Callable[[Batch], Any]) -> None:
        self._usual, self._batch, self._run = usual, batch, run

    def __call__(self) -> Any:
        return self._run(self._batch)

    def consume_result(self) -> Any:
        """For a batch that was skipped, that of a `training_step` that has returned None."""
        if self._usual._result is None:
            return sys.modules[type(self._usual).__module__].ClosureResult(None)
        return self._usual.consume_result()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)
