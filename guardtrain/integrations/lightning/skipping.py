"""`on_oom="skip"`: dropping a batch whose allocation has failed, and training on."""

import gc
import inspect
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from guardtrain.checkpoint import backend
from guardtrain.common.cards import Card
from guardtrain.common.message import Message, notice
from guardtrain.integrations.lightning.batches import shapes_of
from guardtrain.integrations.lightning.internals import loops, saving, stepping
from guardtrain.integrations.lightning.internals.stepping import Batch
from guardtrain.integrations.lightning.saving import TrainerWriter
from guardtrain.patching.patches import Patches
from guardtrain.policy.remedies.skipping import FailureCount
from guardtrain.remedies.ddp_stand_in import DdpStandIn, Phase
from guardtrain.torch_internals import ddp as ddp_internals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session

_LONGEST_ERROR = 200  # characters of the error's message, on the card


class BatchSkipper:
    """Skips the batches of one fit that run out of memory.

    Where no batch could be skipped safely, it says so at once, and patches nothing.
    """

    def __init__(self, trainer: "Trainer", session: "Session", writer: TrainerWriter, patches: Patches) -> None:
        self._trainer = trainer
        self._session = session
        self._writer = writer
        self._failures = FailureCount()
        self._phase = Phase.FORWARD
        self._loss = None
        self._in_gradient = 0  # the batches of this step whose gradients are kept
        self._ddp: DdpStandIn | None = None
        self._refused: BaseException | None = None
        obstacle = self._obstacle_on_any_rank()
        self._is_on = obstacle is None
        if obstacle is None:
            self._hook(patches)
        else:
            session.tell(notice(f"on_oom='skip' acts as 'raise' in this fit, since {obstacle}.", on_all_ranks=True))

    def explain(self, error: BaseException) -> None:
        """Say why the error that ends the fit was not skipped, if it is a failed allocation."""
        is_explained = error is self._refused
        self._refused = None
        if self._is_on and not is_explained and self._session.is_failed_allocation(error):
            self._tell_why_not("it failed outside a training batch's forward and backward pass")

    def _obstacle_on_any_rank(self) -> str | None:
        obstacle = _obstacle(self._trainer)
        if self._trainer.world_size == 1:
            return obstacle
        obstacle = self._session.first_not_none("skip", obstacle)
        return obstacle if self._session.can_ranks_agree else "the ranks cannot agree on it"

    def _hook(self, patches: Patches) -> None:
        trainer = self._trainer
        model = trainer.strategy.model
        if isinstance(model, DistributedDataParallel):
            self._ddp = DdpStandIn(model, trainer.strategy.root_device)
            patches.on_removal(self._ddp.remove)
        patches.wrap(trainer.precision_plugin, "backward", self._backward)
        stepping.clip_only_gradients(trainer, patches)
        stepping.around_each_batch(trainer, patches, self._run)

    def _run(self, batch: Batch) -> Any:
        """Run a batch, or drop it. Return the loss, or None if there is no gradient to step with."""
        self._phase = Phase.FORWARD
        if batch.zero_grad:
            self._in_gradient = 0
        if self._ddp is not None:
            self._ddp.begin_batch()
        try:
            loss = batch.run()
        except Exception as error:
            if not self._recover(batch, error):
                raise
            gist = f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_ERROR]}"
        else:
            return self._end_batch(loss)
        finally:
            self._loss = None
        return self._drop(batch, gist)

    def _backward(self, usual: Callable[..., None], loss: Any, *args: Any, **kwargs: Any) -> None:
        self._phase = Phase.BACKWARD
        self._loss = loss
        if self._ddp is None:
            usual(loss, *args, **kwargs)
        else:
            with self._ddp.in_backward():
                usual(loss, *args, **kwargs)
        self._phase = Phase.AFTER

    def _end_batch(self, loss: Any) -> Any:
        self._failures.add(has_failed=False)
        if loss is not None:  # the step has passed this batch over
            self._in_gradient += 1
        if self._ddp is not None and self._ddp.end_batch(has_failed=False, is_spoilt=False):
            self._trainer.lightning_module.zero_grad()  # the rank that failed tells of it
            return None
        return loss

    def _recover(self, batch: Batch, error: Exception) -> bool:
        """Free what the batch has allocated, and leave no rank waiting. Return whether it can be skipped."""
        if not self._session.is_failed_allocation(error) or saving.is_tuning(error):
            return False
        self._failures.add(has_failed=True)
        obstacle = self._obstacle_now()
        if obstacle is None:
            _free(error)
            stepping.leave_failed_hook(self._trainer)
            if self._phase == Phase.FORWARD and batch.zero_grad is not None:
                batch.zero_grad()
            if self._ddp is not None and not self._ddp.stand_in(self._phase, self._loss):
                obstacle = "DDP had been given every gradient, and cannot end its pass"
        if obstacle is not None:
            self._refused = error
            self._tell_why_not(obstacle)
        return obstacle is None

    def _obstacle_now(self) -> str | None:
        if self._writer.is_updating or backend.updates_in_backward(self._trainer.lightning_module):
            return backend.MID_UPDATE
        if self._failures.is_too_many:
            return "batches keep failing: {} of the last {}".format(*self._failures.lately)
        return self._ddp.obstacle if self._ddp else None

    def _drop(self, batch: Batch, gist: str) -> Any:
        """Leave the gradients as the optimizer is to have them, and tell of the batch. Return its stand-in loss."""
        is_spoilt = self._phase != Phase.FORWARD  # the gradients have some of this batch's, and not all
        lost_before = self._in_gradient if is_spoilt else 0
        _give_back()
        is_dropped_by_all = self._ddp is not None and self._ddp.end_batch(has_failed=True, is_spoilt=is_spoilt)
        if is_spoilt or is_dropped_by_all:
            self._trainer.lightning_module.zero_grad()
            self._in_gradient = 0
        self._tell_of_drop(batch, gist, self._effect(lost_before, is_dropped_by_all=is_dropped_by_all))
        has_gradient = not is_dropped_by_all and (self._in_gradient > 0 or self._ddp is not None)
        return torch.zeros(()) if has_gradient else None  # a gradient scaler steps only after a loss

    def _effect(self, lost_before: int, *, is_dropped_by_all: bool) -> str:
        """Say what dropping the batch does to this step's gradient."""
        if is_dropped_by_all:
            return "dropped for this step on every rank. The weights stay as they are"
        if self._ddp is None and not self._in_gradient and not loops.is_accumulating(self._trainer):
            return "dropped for this step. The weights stay as they are"
        lost = f"this batch and the {lost_before} before it on this rank" if lost_before else "this batch"
        return f"the optimizer steps without {lost}, so the gradient is smaller"

    def _tell_of_drop(self, batch: Batch, gist: str, effect: str) -> None:
        trainer = self._trainer
        shapes = ", ".join(map(str, map(list, shapes_of(batch.contents))))
        which = f"batch {batch.number:,} of epoch {trainer.current_epoch:,}"
        card = Card.of(
            f"skipped {which}: an allocation failed in {self._phase.value}.",
            [("Shapes", shapes), ("Gradient", effect), ("Error", gist)],
        )
        self._session.tell(Message("skip", card), step=loops.current_step(trainer))

    def _tell_why_not(self, why: str) -> None:
        text = f"a batch that ran out of memory is not skipped, since {why}."
        self._session.tell(notice(text), step=loops.current_step(self._trainer))


def _obstacle(trainer: "Trainer") -> str | None:
    """Say why no batch of this fit can be skipped, if none can."""
    model = trainer.strategy.model
    if not trainer.lightning_module.automatic_optimization:
        return "under manual optimization the guard cannot tell what a failed batch has updated"
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        return "training_step fetches its own batches"
    for optimizer in trainer.optimizers:
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            return f"{type(optimizer).__name__} runs a batch several times, between its updates"
    if isinstance(model, DistributedDataParallel):
        return ddp_internals.obstacle(model)
    if trainer.world_size > 1 or saving.shards_the_model(trainer):
        return f"under {type(trainer.strategy).__name__} the other ranks would wait for the one that has failed"
    return None


def _free(error: BaseException | None) -> None:
    """Free the variables that the tracebacks of the error and its causes keep."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
    _give_back()


def _give_back() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
