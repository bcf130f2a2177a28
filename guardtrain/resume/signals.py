"""Holding back a signal that would end the job, until the step under way is done and saved."""

import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

_outrun: list[signal.Signals] = []  # a SIGTERM that came as a fit was finishing is for the next one


def ending_signals(slurm_notice: signal.Signals | None = None) -> list[signal.Signals]:
    """List SIGTERM, and under Slurm the signal by which a job is told of its time limit."""
    if "SLURM_JOB_ID" not in os.environ or not hasattr(signal, "SIGUSR1"):
        return [signal.SIGTERM]
    return list(dict.fromkeys([signal.SIGTERM, slurm_notice or signal.SIGUSR1]))


def keep_sigterm_for_next_fit() -> None:
    """Have the process's next fit begin with a SIGTERM pending."""
    _outrun[:] = [signal.SIGTERM]


class HeldSignals:
    """Takes the place of some signals' handlers until it is closed, and only notes that a signal has come.

    Attributes:
        pending: The signal that has come, if any.
    """

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self.pending = _outrun.pop() if _outrun else None
        self._usual: dict[signal.Signals, Any] = {}
        self._pid = os.getpid()
        self._parent = os.getppid()
        for number in numbers:
            self._take_over(number)

    def outlive_parent(self) -> None:
        """Take the parent's death for a SIGTERM. torch tells a spawned rank of it by SIGINT, which saves nothing."""
        if callable(signal.getsignal(signal.SIGINT)):
            self._take_over(signal.SIGINT)

    def on_any_rank(self, device: torch.device) -> signal.Signals | None:
        """Return the signal that has come to any rank. It is an all-reduce, so all ranks call it at one step."""
        number = torch.tensor([int(self.pending or 0)], device=device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        highest = int(number.item())
        return signal.Signals(highest) if highest else None

    def take(self, number: signal.Signals) -> Any:
        """Note that the signal has been dealt with, and return the handler that it would have had."""
        if self.pending == number:
            self.pending = None
        return self._usual.get(number, signal.SIG_DFL)

    def close(self, *, has_finished: bool) -> None:
        """Give the signals back to their handlers."""
        while self._usual:
            number, usual = self._usual.popitem()
            if signal.getsignal(number) == self._note:
                signal.signal(number, usual)
        if has_finished and self.pending == signal.SIGTERM:
            keep_sigterm_for_next_fit()

    def _take_over(self, number: signal.Signals) -> None:
        usual = signal.getsignal(number)
        if threading.current_thread() is threading.main_thread() and usual not in (None, signal.SIG_IGN):
            self._usual[number] = usual
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a fork has inherited this handler, and has nothing to save
            signal.signal(number, self._usual[signal.Signals(number)])
            signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if os.getppid() == self._parent:
                self._usual[signal.SIGINT](number, frame)
                return
            number = signal.SIGTERM
        if self.pending != signal.SIGTERM:
            self.pending = signal.Signals(number)
