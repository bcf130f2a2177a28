"""Which signals end a Trainer's fit, and ending it as Lightning would."""

import importlib
import signal
from typing import TYPE_CHECKING, Any

from guardtrain.common.endings import SIGNALLED
from guardtrain.integrations.lightning.internals.loops import namespace_of
from guardtrain.resume.signals import ending_signals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def signals_of(trainer: "Trainer") -> list[signal.Signals]:
    """List the signals at which this Trainer's fit is saved."""
    environment = trainer._accelerator_connector.cluster_environment
    return ending_signals(getattr(environment, "requeue_signal", None))


def end_for_sigterm(trainer: "Trainer") -> BaseException:
    """Do what Lightning does at SIGTERM, and return its exception.

    Its handler is not called: that would signal the other ranks, and wait for them in a collective.
    """
    connector = trainer._signal_connector
    connector.received_sigterm = True
    scripts_handler: Any = connector._original_handlers.get(signal.SIGTERM)
    if callable(scripts_handler):
        scripts_handler(signal.SIGTERM, None)
    exceptions = importlib.import_module(f"{namespace_of(trainer)}.utilities.exceptions")
    error: BaseException = exceptions.SIGTERMException()
    give_status(error)
    return error


def give_status(error: Any) -> None:
    """Give Lightning's `SIGTERMException` an exit status. It has none, so a job that is cut short would end with 0."""
    error.code = SIGNALLED + signal.SIGTERM
