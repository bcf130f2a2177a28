"""Saving and stopping a Trainer at the places from which it can be resumed."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from guardtrain.common.faults import Feature
from guardtrain.engine.training_loop import Due
from guardtrain.integrations.lightning.internals import counters, loops, moments
from guardtrain.integrations.lightning.interruption import Interruption
from guardtrain.integrations.lightning.saving import TrainerWriter
from guardtrain.patching.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session


class BetweenSteps:
    """Carries out what a step has left `Due`, once all its hooks have run. A checkpoint comes before its validation.

    Args:
        close_session: Called with the exception that is about to end the fit.

    Attributes:
        interruption: What holds signals back, if the fit is saved at one.
    """

    def __init__(
        self,
        trainer: "Trainer",
        session: "Session",
        writer: TrainerWriter,
        patches: Patches,
        close_session: Callable[[BaseException], None],
    ) -> None:
        self._trainer = trainer
        self._session = session
        self._writer = writer
        self._patches = patches
        self._close_session = close_session
        self.interruption: Interruption | None = None
        self._due = Due.NOTHING
        self._is_waiting = False

    def end_step(self, due: Due) -> None:
        """Arrange for what is due to be done after this step's last hook."""
        if due is Due.NOTHING and self._due is Due.NOTHING:
            return
        self._session.set_awaited(True)
        if Due.CHECKPOINT in due and loops.ends_a_stream_unvalidated(self._trainer):
            due &= ~Due.CHECKPOINT
            self._session.checkpoint()  # the epoch's end may be what does not fit
        self._due |= due
        if not self._is_waiting:
            self._is_waiting = True
            moments.after_this_step(self._trainer, self._patches, self._after_step)

    def look_for_signal(self) -> None:
        """Make a save due if a signal has come to any rank. Every rank calls it after each step."""
        if self.interruption is not None and self.interruption.has_come():
            self.end_step(Due.SIGNAL)

    def before_validation(self) -> None:
        """Save what is due before any hook of a validation run, which may be what does not fit."""
        if self._trainer.sanity_checking:
            return
        self._session.faults.isolate(Feature.WEIGHTS, self._writer.note_weights)
        self._save_for_signal()
        if Due.CHECKPOINT in self._due:
            self._due &= ~Due.CHECKPOINT
            self._session.checkpoint()

    def end_validation_batch(self) -> None:
        """Save or stop within a validation run, if that cannot wait for the next step."""
        if self.interruption is not None and self.interruption.is_pending and not loops.is_finishing(self._trainer):
            self._raise(self.interruption.save_in_validation())
        if self._session.end_validation_batch(lambda: loops.validation_progress(self._trainer)):
            self._raise(self._session.stop_in_validation())

    def _after_step(self) -> None:
        self._is_waiting = False
        if not counters.would_lose_loader_state(self._trainer):  # or else the next step arranges it again
            self._do_what_is_due()
        self._session.set_awaited(False)

    def _do_what_is_due(self) -> None:
        self._save_for_signal()
        due = self._due
        self._due = Due.NOTHING
        if Due.STOP in due:
            self._raise(self._session.stop())
        if Due.CHECKPOINT in due and not self._session.is_over:
            self._session.checkpoint()

    def _save_for_signal(self) -> None:
        """Save if a signal has come. A fit that is finishing runs to its end instead, since that loses least."""
        if Due.SIGNAL in self._due and self.interruption is not None and not loops.is_finishing(self._trainer):
            self._due &= ~(Due.SIGNAL | Due.CHECKPOINT)
            self._raise(self.interruption.save_between_steps())

    def _raise(self, error: BaseException | None) -> None:
        if error is not None:
            self._close_session(error)
            raise error
