"""Saving a fit when SIGTERM or Slurm's notice comes, and then letting the signal have its usual effect."""

import signal
from typing import TYPE_CHECKING

from guardtrain.common.endings import EndedBySignal
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import signals as lightning_signals
from guardtrain.resume.signals import HeldSignals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session


class Interruption:
    """Holds those signals back for one fit, from `on_train_start`, when Lightning's handlers are in place."""

    def __init__(self, trainer: "Trainer", session: "Session") -> None:
        self._trainer = trainer
        self._session = session
        self._has_other_ranks = trainer.world_size > 1
        self._held = HeldSignals(lightning_signals.signals_of(trainer))
        self._agreed: signal.Signals | None = None
        if lightning.is_spawned(trainer):
            self._held.outlive_parent()

    @property
    def is_pending(self) -> bool:
        """Whether a signal has come to this rank."""
        return self._held.pending is not None

    def has_come(self) -> bool:
        """Tell whether a signal has come to any rank. Every rank calls it after each step."""
        if self._has_other_ranks:
            self._agreed = self._held.on_any_rank(self._trainer.strategy.root_device)
        else:
            self._agreed = self._held.pending
        return self._agreed is not None

    def save_between_steps(self) -> BaseException | None:
        """Save on all ranks, for the signal that `has_come`. Return the exception that ends the fit, if it ends."""
        assert self._agreed is not None
        self._session.save_for_signal(self._agreed)
        return self._pass_on(self._agreed)

    def save_in_validation(self) -> BaseException | None:
        """Do the same within a validation run. Several ranks cannot meet there, and wait for the next step."""
        number = self._held.pending
        if number is None or self._has_other_ranks or not self._session.save_at_once_for_signal(number):
            return None
        return self._pass_on(number)

    def note_end(self, error: BaseException | None) -> None:
        """Call before the session closes. A pending signal may have caused the error, as by killing a worker."""
        number = self._held.pending
        if number is not None and error is None:
            self._session.note_signal(number)
        elif number is not None and not self._has_other_ranks:
            self._session.save_at_once_for_signal(number, error)

    def close(self, error: BaseException | None) -> None:
        """Give the signals back once the session has closed, since Lightning's handler waits for other ranks."""
        self._held.close(has_finished=error is None)

    def _pass_on(self, number: signal.Signals) -> BaseException | None:
        handler = self._held.take(number)
        if number == signal.SIGTERM:
            return lightning_signals.end_for_sigterm(self._trainer)
        if not callable(handler):
            return EndedBySignal(number)
        self._session.note_signal(None)
        handler(number, None)  # the script's own, or Lightning's, which requeues the job
        return None
