"""Saving a fit when SIGTERM or Slurm's notice comes, and then letting the signal have its usual effect."""

import signal
from typing import TYPE_CHECKING

from guardtrain.common.endings import EndedBySignal
from guardtrain.integrations.lightning.internals import loops, signals
from guardtrain.resume.signals import HeldSignals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session


class Interruption:
    """Holds back the signals that would end one fit, from `on_train_start`, when Lightning's handlers are in place."""

    def __init__(self, trainer: "Trainer", session: "Session") -> None:
        self._trainer = trainer
        self._session = session
        self._has_other_ranks = trainer.world_size > 1
        self._held = HeldSignals(signals.signals_of(trainer))
        self._agreed: signal.Signals | None = None
        if loops.is_spawned(trainer):
            self._held.outlive_parent()

    @property
    def is_pending(self) -> bool:
        """Tell whether a signal has come to this rank."""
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
        """Save within a validation run, and return the exception that ends the fit, if it ends.

        Several ranks cannot agree on a save there, so they wait for the next step.
        """
        number = self._held.pending
        if number is None or self._has_other_ranks or not self._session.save_at_once_for_signal(number):
            return None
        return self._pass_on(number)

    def note_end(self, error: BaseException | None) -> None:
        """Deal with a pending signal before the session closes. It may have caused the error, by killing a worker."""
        number = self._held.pending
        if number is None:
            return
        if error is None:
            self._session.note_signal(number)
        elif not self._has_other_ranks:
            self._session.save_at_once_for_signal(number, error)

    def close(self, error: BaseException | None) -> None:
        """Give the signals back once the session has closed, since Lightning's handler waits for other ranks."""
        self._held.close(has_finished=error is None)

    def _pass_on(self, number: signal.Signals) -> BaseException | None:
        """Let the signal have its usual effect, and return the exception that ends the fit, if it ends."""
        handler = self._held.take(number)
        if number == signal.SIGTERM:
            return signals.end_for_sigterm(self._trainer)
        if not callable(handler):
            return EndedBySignal(number)
        self._session.note_signal(None)
        handler(number, None)  # the script's own, or Lightning's, which requeues the job
        return None
