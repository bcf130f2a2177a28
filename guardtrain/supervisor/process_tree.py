"""Running a command as if it had been typed, and ending what is left of one that has failed."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import psutil

_SET_SIGNAL_AT_PARENTS_DEATH, _SET_SUBREAPER = 1, 36  # for prctl
_FROM_THE_KERNEL = 0x80  # a signal's si_code
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3.0
_GRACE_AFTER_A_SIGNAL_SECONDS = 30.0
_GRACE_TO_SAVE_SECONDS = 600.0


class ProcessTree:
    """It stays in the caller's process group, so that the command has the terminal, and Ctrl-Z stops both.

    Attributes:
        ended_by: The signal that has asked the job to end, if any.
    """

    def __init__(self) -> None:
        self.ended_by: signal.Signals | None = None
        self._has_passed_on = False
        self._ending = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
        passed_on = (*self._ending, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
        self._signals = {each for each in passed_on if signal.getsignal(each) != signal.SIG_IGN}  # as under nohup
        self._prctl = ctypes.CDLL(None).prctl
        self._mask: set[int | signal.Signals] = set()
        self._older = set(psutil.Process().children(recursive=True))

    @contextlib.contextmanager
    def receiving_signals(self) -> Iterator[None]:
        """Within it, they wait to be asked for, and each orphan of the command becomes this process's child."""
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        self._prctl(_SET_SUBREAPER, 1, 0, 0, 0)
        try:
            yield
        finally:
            self._prctl(_SET_SUBREAPER, 0, 0, 0, 0)
            while self._next_signal(0):
                pass
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, int]:
        """Wait for the command, and return its process id and its `returncode`. What it has started may still run.

        Raises:
            OSError: If it cannot be started.
        """
        self._has_passed_on = False
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=self._prepare_child)
        while child.poll() is None:
            told = self._next_signal(_POLL_SECONDS)
            if told and not (told.si_code == _FROM_THE_KERNEL and told.si_signo != signal.SIGHUP):
                child.send_signal(told.si_signo)  # the terminal sends its own to the whole group
                self._has_passed_on = True
            _reap_orphans(child.pid, self._older)
        while self._next_signal(0):  # one that came with the command's end
            pass
        return child.pid, child.returncode

    def wait_while(self, is_running: Callable[[], bool]) -> None:
        """Wait for something that the command has left running, until a signal asks the job to end."""
        while self.ended_by is None and is_running():
            self._next_signal(_POLL_SECONDS)
            _reap_orphans(None, self._older)

    def end_the_rest(self, *, is_saving: Callable[[], bool]) -> None:
        """Send SIGTERM to all that the command has left running, and SIGKILL to what outlasts its grace."""
        began = time.monotonic()
        asked: set[psutil.Process] = set()
        while left := set(psutil.Process().children(recursive=True)) - self._older:
            is_late = time.monotonic() - began > self._grace(is_saving)
            for process in left if is_late else left - asked:
                try:
                    process.send_signal(signal.SIGKILL if is_late else signal.SIGTERM)
                except psutil.AccessDenied:  # another user's, as from sudo
                    self._older.add(process)
                except psutil.NoSuchProcess:
                    pass
            asked |= left
            self._next_signal(_POLL_SECONDS)
            _reap_orphans(None, self._older)
        while self._next_signal(0):
            pass

    def _grace(self, is_saving: Callable[[], bool]) -> float:
        """A shell or a launcher that a signal has ended leaves its job behind, which may want to save."""
        if self.ended_by is None and not self._has_passed_on:
            return _GRACE_SECONDS
        return _GRACE_TO_SAVE_SECONDS if is_saving() else _GRACE_AFTER_A_SIGNAL_SECONDS

    def _prepare_child(self) -> None:
        self._prctl(_SET_SIGNAL_AT_PARENTS_DEATH, int(signal.SIGTERM), 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _next_signal(self, seconds: float) -> signal.struct_siginfo | None:
        told = signal.sigtimedwait(self._signals, seconds)
        if told is not None and told.si_signo in self._ending:
            self.ended_by = self.ended_by or signal.Signals(told.si_signo)
        return told


def _reap_orphans(command: int | None, older: set[psutil.Process]) -> None:
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == command or any(each.pid == ended.si_pid for each in older):
                return
            os.waitpid(ended.si_pid, 0)
