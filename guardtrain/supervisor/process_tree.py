"""Running a command as if it had been typed, and ending what is left of one that has failed."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import psutil

# These are Linux's own names and numbers.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)  # A cluster may warn of its time limit with these.
_POLL_SECONDS = 0.05

# So long has a process that the command has left running, from its SIGTERM to its SIGKILL.
_GRACE_SECONDS = 3.0  # The command has failed, and a restart may be waiting for the memory.
_GRACE_AFTER_A_SIGNAL_SECONDS = 30.0  # The job was asked to end, and may be cleaning up.
_GRACE_TO_SAVE_SECONDS = 600.0  # The job was asked to end, and a fit is still saving.


class ProcessTree:
    """The processes that the command starts.

    The command stays in the caller's process group, so that it has the terminal, and Ctrl-Z stops both.

    Attributes:
        ended_by: The signal that has asked the job to end, if any.
    """

    def __init__(self) -> None:
        self.ended_by: signal.Signals | None = None
        self._has_passed_on = False
        # A signal that is ignored, as under nohup, stays so.
        passed_on = _ENDING_SIGNALS + _OTHER_SIGNALS
        self._signals = {number for number in passed_on if signal.getsignal(number) != signal.SIG_IGN}
        self._prctl = ctypes.CDLL(None).prctl
        self._mask: set[int | signal.Signals] = set()
        self._unrelated = set(psutil.Process().children(recursive=True))  # These are left alone.

    @contextlib.contextmanager
    def receiving_signals(self) -> Iterator[None]:
        """Hold signals back until they are asked for, and adopt the command's orphans, within this context."""
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        self._prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            yield
        finally:
            self._prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
            self.take_waiting_signals()
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, int]:
        """Run the command, and return its process id and its `returncode`. What it has started may still run.

        Raises:
            OSError: If it cannot be started.
        """
        self._has_passed_on = False
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=self._prepare_child)
        while child.poll() is None:
            received = self._next_signal(_POLL_SECONDS)
            if received is not None and not _is_sent_to_the_group(received):
                child.send_signal(received.si_signo)
                self._has_passed_on = True
            self._reap_orphans(command=child.pid)
        self.take_waiting_signals()  # One may have come with the command's end.
        return child.pid, child.returncode

    def wait_while(self, is_running: Callable[[], bool]) -> None:
        """Wait for something that the command has left running, until a signal asks the job to end."""
        while self.ended_by is None and is_running():
            self._next_signal(_POLL_SECONDS)
            self._reap_orphans()

    def end_the_rest(self, *, is_saving: Callable[[], bool]) -> None:
        """Send SIGTERM to all that the command has left running, and SIGKILL to what outlasts its grace."""
        began = time.monotonic()
        asked: set[psutil.Process] = set()
        while left := set(psutil.Process().children(recursive=True)) - self._unrelated:
            is_late = time.monotonic() - began > self._grace(is_saving)
            if is_late:
                self._send(signal.SIGKILL, left)
            else:
                self._send(signal.SIGTERM, left - asked)
            asked |= left
            self._next_signal(_POLL_SECONDS)
            self._reap_orphans()
        self.take_waiting_signals()

    def take_waiting_signals(self) -> None:
        """Take the signals that have come meanwhile, so that `ended_by` is up to date. None is passed on."""
        while self._next_signal(0):
            pass

    def _send(self, number: signal.Signals, processes: set[psutil.Process]) -> None:
        for process in processes:
            try:
                process.send_signal(number)
            except psutil.AccessDenied:  # It is another user's, as from sudo.
                self._unrelated.add(process)
            except psutil.NoSuchProcess:
                pass

    def _grace(self, is_saving: Callable[[], bool]) -> float:
        """Return the seconds until SIGKILL. A shell that a signal has ended leaves its job behind, which may save."""
        if self.ended_by is None and not self._has_passed_on:
            return _GRACE_SECONDS
        return _GRACE_TO_SAVE_SECONDS if is_saving() else _GRACE_AFTER_A_SIGNAL_SECONDS

    def _prepare_child(self) -> None:
        """Have the command get SIGTERM if this process dies, and give it the signal mask that this one had."""
        self._prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _next_signal(self, seconds: float) -> signal.struct_siginfo | None:
        """Wait so long for a signal, and note the first that asks the job to end."""
        received = signal.sigtimedwait(self._signals, seconds)
        if received is not None and received.si_signo in _ENDING_SIGNALS and self.ended_by is None:
            self.ended_by = signal.Signals(received.si_signo)
        return received

    def _reap_orphans(self, command: int | None = None) -> None:
        """Collect the adopted processes that have ended. The command's own status is left for `subprocess`."""
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid == command or any(process.pid == ended.si_pid for process in self._unrelated):
                    return
                os.waitpid(ended.si_pid, 0)


def _is_sent_to_the_group(received: signal.struct_siginfo) -> bool:
    """Tell whether the command has got the signal too, as it has with a terminal's Ctrl-C, but not with its hangup."""
    return received.si_code == _SI_KERNEL and received.si_signo != signal.SIGHUP
