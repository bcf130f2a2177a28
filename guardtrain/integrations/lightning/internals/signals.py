"""The private Lightning names that taking a signal uses."""

import importlib
import signal
from typing import TYPE_CHECKING, Any

from guardtrain.common.endings import SIGNALLED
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
    namespace = type(connector).__module__.partition(".trainer.")[0]
    exceptions = importlib.import_module(f"{namespace}.utilities.exceptions")
    error: BaseException = exceptions.SIGTERMException()
    give_status(error)
    return error


def give_status(error: Any) -> None:
    """Lightning's `SIGTERMException` has none, so a job that is cut short would end with 0."""
    error.code = SIGNALLED + signal.SIGTERM
