"""Saving and stopping a Trainer at the places that a resume can carry on from."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from guardtrain.callbacks import lightning_internals as lightning
from guardtrain.callbacks.saving import TrainerSaver
from guardtrain.events import MemoryLimitReached
from guardtrain.faults import Part
from guardtrain.runtime.run import Due

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.session import Session


class BetweenSteps:
    """Carries out what a step has left `Due`, once all its hooks have run. A checkpoint comes before its validation.

    Args:
        close: Ends the session.
    """

    def __init__(
        self, trainer: "Trainer", session: "Session", saver: TrainerSaver, close: Callable[[BaseException], None]
    ) -> None:
        self._trainer, self._session, self._saver, self._close = trainer, session, saver, close
        self._due = Due.NOTHING
        self._cancel: Callable[[], None] | None = None
        self._unhook = lightning.before_each_validation(trainer, self._before_validation)

    def end_step(self, due: Due) -> None:
        if due is Due.NOTHING and self._due is Due.NOTHING:
            return
        self._session.set_awaited(True)
        if Due.CHECKPOINT in due and lightning.ends_a_stream_unvalidated(self._trainer):
            due &= ~Due.CHECKPOINT
            self._session.checkpoint()  # the epoch's end may be what does not fit
        self._due |= due
        if self._cancel is None:
            self._cancel = lightning.after_this_step(self._trainer, self._after_step)

    def end_validation_batch(self) -> None:
        if self._session.end_validation_batch(lambda: lightning.validation_progress(self._trainer)):
            self._raise(self._session.stop_in_validation())

    def remove(self) -> None:
        self._unhook()
        if self._cancel is not None:
            self._cancel()

    def _before_validation(self) -> None:
        if self._trainer.sanity_checking:
            return
        self._session.faults.attempt(Part.WEIGHTS, self._saver.note_weights)
        if Due.CHECKPOINT in self._due:
            self._due &= ~Due.CHECKPOINT
            self._session.checkpoint()

    def _after_step(self) -> None:
        trainer, session, self._cancel = self._trainer, self._session, None
        if not lightning.would_lose_loader_state(trainer):  # or else the next step arranges it again
            due, self._due = self._due, Due.NOTHING
            if Due.STOP in due and (error := session.stop()):
                self._raise(error)
            if Due.CHECKPOINT in due and not session.is_over:
                session.checkpoint()
        session.set_awaited(False)

    def _raise(self, error: MemoryLimitReached) -> None:
        self._close(error)
        raise error
