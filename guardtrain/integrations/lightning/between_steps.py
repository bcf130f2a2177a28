"""Saving and stopping a Trainer at the places that a resume can carry on from."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from guardtrain.common.faults import Feature
from guardtrain.engine.training_loop import Due
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.interruption import Interruption
from guardtrain.integrations.lightning.saving import TrainerWriter

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session


class BetweenSteps:
    """Carries out what a step has left `Due`, once all its hooks have run. A checkpoint comes before its validation.

    Args:
        close: Ends the session.

    Attributes:
        interruption: None unless it holds signals back.
    """

    def __init__(
        self, trainer: "Trainer", session: "Session", saver: TrainerWriter, close: Callable[[BaseException], None]
    ) -> None:
        self._trainer, self._session, self._saver, self._close = trainer, session, saver, close
        self.interruption: Interruption | None = None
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

    def look_for_signal(self) -> None:
        """Call after each step, on every rank."""
        if self.interruption is not None and self.interruption.has_come():
            self.end_step(Due.SIGNAL)

    def end_validation_batch(self) -> None:
        if self.interruption is not None and self.interruption.is_pending and not lightning.is_finishing(self._trainer):
            self._raise(self.interruption.save_in_validation())
        if self._session.end_validation_batch(lambda: lightning.validation_progress(self._trainer)):
            self._raise(self._session.stop_in_validation())

    def remove(self) -> None:
        self._unhook()
        if self._cancel is not None:
            self._cancel()

    def _before_validation(self) -> None:
        if self._trainer.sanity_checking:
            return
        self._session.faults.isolate(Feature.WEIGHTS, self._saver.note_weights)
        self._save_for_signal()
        if Due.CHECKPOINT in self._due:
            self._due &= ~Due.CHECKPOINT
            self._session.checkpoint()

    def _after_step(self) -> None:
        trainer, session, self._cancel = self._trainer, self._session, None
        if not lightning.would_lose_loader_state(trainer):  # or else the next step arranges it again
            self._save_for_signal()
            due, self._due = self._due, Due.NOTHING
            if Due.STOP in due:
                self._raise(session.stop())
            if Due.CHECKPOINT in due and not session.is_over:
                session.checkpoint()
        session.set_awaited(False)

    def _save_for_signal(self) -> None:
        """A fit that is finishing goes on, since that loses least."""
        if Due.SIGNAL in self._due and self.interruption is not None and not lightning.is_finishing(self._trainer):
            self._due &= ~(Due.SIGNAL | Due.CHECKPOINT)
            self._raise(self.interruption.save_between_steps())

    def _raise(self, error: BaseException | None) -> None:
        if error is not None:
            self._close(error)
            raise error
