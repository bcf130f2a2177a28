"""`on_oom="skip"`: dropping a batch whose allocation has failed, and going on."""

import gc
import inspect
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from guardtrain.checkpoint import consistency
from guardtrain.common.cards import Card
from guardtrain.common.message import Message, notice
from guardtrain.integrations.lightning.batches import shapes_of
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.integrations.lightning.internals import stepping as lightning_stepping
from guardtrain.integrations.lightning.internals.stepping import Batch
from guardtrain.integrations.lightning.saving import TrainerWriter
from guardtrain.patching.wrapping import wrap
from guardtrain.policy.remedies.skipping import FailureCount
from guardtrain.remedies.ddp_stand_in import DdpStandIn, Phase
from guardtrain.torch_internals import ddp as ddp_internals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session

_LONGEST_ERROR = 200


class BatchSkipper:
    """One fit's. Where no batch could be skipped safely, it says so at once, and installs nothing."""

    def __init__(self, trainer: "Trainer", session: "Session", saver: TrainerWriter) -> None:
        self._trainer, self._session, self._saver = trainer, session, saver
        self._failures, self._phase, self._loss = FailureCount(), Phase.FORWARD, None
        self._in_gradient = 0  # this step's batches
        self._undo: list[Callable[[], None]] = []
        self._ddp: DdpStandIn | None = None
        self._refused: BaseException | None = None
        model = trainer.strategy.model
        obstacle = _obstacle(trainer)
        if trainer.world_size > 1:
            obstacle = session.first_not_none("skip", obstacle)
            obstacle = obstacle if session.are_ranks_together else "the ranks cannot agree on it"
        if obstacle:
            text = f"on_oom='skip' acts as 'raise' in this fit, since {obstacle}."
            session.tell(notice(text, on_all_ranks=True))
            return
        if isinstance(model, DistributedDataParallel):
            self._ddp = DdpStandIn(model, trainer.strategy.root_device)
            self._undo.append(self._ddp.remove)
        self._undo.append(wrap(trainer.precision_plugin, "backward", self._backward))
        self._undo.append(lightning_stepping.clip_only_gradients(trainer))
        self._undo.append(lightning_stepping.around_each_batch(trainer, self._run))

    def explain(self, error: BaseException) -> None:
        """Call with the error that ends the fit."""
        if self._undo and error is not self._refused and self._session.is_failed_allocation(error):
            self._tell_why_not("it failed outside a training batch's forward and backward pass")

    def remove(self) -> None:
        self._refused = None
        while self._undo:
            self._undo.pop()()

    def _run(self, batch: Batch) -> Any:
        """Gives the loss, or None if there is no gradient to step with."""
        self._phase, self._in_gradient = Phase.FORWARD, 0 if batch.zero_grad else self._in_gradient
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
        self._phase, self._loss = Phase.BACKWARD, loss
        if self._ddp is None:
            usual(loss, *args, **kwargs)
        else:
            with self._ddp.in_backward():
                usual(loss, *args, **kwargs)
        self._phase = Phase.AFTER

    def _end_batch(self, loss: Any) -> Any:
        self._failures.add(has_failed=False)
        self._in_gradient += 1
        if self._ddp is not None and self._ddp.end_batch(has_failed=False, is_spoilt=False):
            self._trainer.lightning_module.zero_grad()  # the rank that failed tells of it
            return None
        return loss

    def _recover(self, batch: Batch, error: Exception) -> bool:
        """Free what the batch has allocated, and leave no rank waiting. Returns whether it can be skipped."""
        if not self._session.is_failed_allocation(error) or lightning_saving.is_tuning(error):
            return False
        self._failures.add(has_failed=True)
        if (obstacle := self._obstacle_now()) is None:
            _free(error)
            lightning_stepping.leave_failed_hook(self._trainer)
            if self._phase == Phase.FORWARD and batch.zero_grad is not None:
                batch.zero_grad()
            if self._ddp is not None and not self._ddp.stand_in(self._phase, self._loss):
                obstacle = "DDP had been given every gradient, and cannot end its pass"
        if obstacle is not None:
            self._refused = error
            self._tell_why_not(obstacle)
        return obstacle is None

    def _obstacle_now(self) -> str | None:
        if self._saver.is_updating or consistency.updates_in_backward(self._trainer.lightning_module):
            return consistency.MID_UPDATE
        if self._failures.is_too_many:
            return "batches keep failing: {} of the last {}".format(*self._failures.lately)
        return self._ddp.obstacle if self._ddp else None

    def _drop(self, batch: Batch, gist: str) -> Any:
        trainer, is_spoilt, before = self._trainer, self._phase != Phase.FORWARD, self._in_gradient
        _give_back()
        is_dropped_by_all = self._ddp is not None and self._ddp.end_batch(has_failed=True, is_spoilt=is_spoilt)
        if is_spoilt or is_dropped_by_all:
            trainer.lightning_module.zero_grad()
            self._in_gradient = 0
        is_last, is_alone = not lightning.is_accumulating(trainer), self._ddp is None
        if is_dropped_by_all or (is_alone and is_last and not self._in_gradient):
            effect = f"dropped for this step{'' if is_alone else ' on every rank'}. The weights stay as they are"
        else:
            lost = f"this batch and the {before} before it on this rank" if is_spoilt and before else "this batch"
            effect = f"the optimizer steps without {lost}, so the gradient is smaller"
        shapes = ", ".join(map(str, map(list, shapes_of(batch.contents))))
        which = f"batch {batch.number:,} of epoch {trainer.current_epoch:,}"
        card = Card.of(
            f"skipped {which}: an allocation failed in {self._phase.value}.",
            [("Shapes", shapes), ("Gradient", effect), ("Error", gist)],
        )
        self._session.tell(Message("skip", card), step=lightning.current_step(trainer))
        has_gradient = not is_dropped_by_all and (self._in_gradient or not is_alone)
        return torch.zeros(()) if has_gradient else None  # a gradient scaler steps only after a loss

    def _tell_why_not(self, why: str) -> None:
        text = f"a batch that ran out of memory is not skipped, since {why}."
        self._session.tell(notice(text), step=lightning.current_step(self._trainer))


def _obstacle(trainer: "Trainer") -> str | None:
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
    if trainer.world_size > 1 or lightning_saving.shards_the_model(trainer):
        return f"under {type(trainer.strategy).__name__} the other ranks would wait for the one that has failed"
    return None


def _free(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
    _give_back()


def _give_back() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
