"""Telling whether a process is alive, on this machine or on another. The log and the claim of a job both ask here."""

import functools
import hashlib
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

HEARTBEAT_SECONDS = 10.0
_PATIENCE_SECONDS = 120.0  # a bucket gets the log twice a minute, and NFS may hide a write for one
_PATIENCE_WITHOUT_PULSES = 86_400.0  # no step takes a day
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class ProcessIdentity:
    """What tells one process from all others.

    Attributes:
        machine: The same for processes that can see each other by id.
        started: Seconds after boot, which tells it from a later process with its id.
        pulses: Whether it writes a heartbeat every `HEARTBEAT_SECONDS`, however long a step takes.
    """

    machine: str = ""
    pid: int = 0
    started: float = 0.0
    pulses: bool = False

    @classmethod
    def this_process(cls, *, pulses: bool) -> "ProcessIdentity":
        """Return the identity of the calling process."""
        return cls(_machine(), os.getpid(), _started(psutil.Process()), pulses)

    @property
    def is_visible(self) -> bool:
        """Whether the calling process can look this one up by its id."""
        return self.machine == _machine()

    def is_alive(self, last_time: float) -> bool | None:
        """Tell whether the process still runs, given the time of its last write. None means that nobody can tell."""
        if self.is_visible:
            try:
                process = psutil.Process(self.pid)
                is_the_same = abs(_started(process) - self.started) < 2
                return is_the_same and process.status() != psutil.STATUS_ZOMBIE
            except (psutil.Error, ValueError, OverflowError):
                return False
        silence = time.time() - last_time
        if silence < _PATIENCE_SECONDS:
            return True
        if self.pulses or silence > _PATIENCE_WITHOUT_PULSES:
            return False
        return None


def _started(process: psutil.Process) -> float:
    return round(float(process.create_time() - psutil.boot_time()), 2)


@functools.cache
def _machine() -> str:
    """Return a digest of this machine. It includes the user, since /proc may hide another user's processes."""
    boot = _BOOT_ID.read_bytes() if os.access(_BOOT_ID, os.R_OK) else b""
    facts = (socket.gethostname(), boot, pid_namespace(), os.getuid() if hasattr(os, "getuid") else 0)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def pid_namespace() -> int:
    """Return the identity of the namespace in which this process's id is valid, or 0 if it is unknown."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0
