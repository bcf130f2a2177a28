"""Seeing to it that two live jobs never share a name, on one machine or on several.

A job claims its name with a file in its folder, and rewrites that file every few seconds. Whoever finds the file looks
up the processes that it lists. If those are on another machine, it watches the file for a change, so that no two
clocks have to agree. The files of one name are numbered, and each is created exclusively. So of two jobs that both
find the last holder dead, only one gets the next number.
"""

import contextlib
import hashlib
import json
import posixpath
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from guardtrain.common.file_tree import is_local, list_folder, locate, remove_file, replace_file
from guardtrain.common.liveness import ProcessIdentity

HEARTBEAT_SECONDS = 2.0  # between two heartbeats
PATIENCE_SECONDS = 20.0  # without a heartbeat, after which a job on another machine counts as dead
_LONG_DEAD_SECONDS = 900.0  # more than any two clocks of a cluster differ
_READS_A_HEARTBEAT = 8  # while another job's claim is watched
_SUFFIX = ".claim"


class Claim:
    """One holder's claim on a job's name.

    Args:
        holder: A name that all processes share which may hold it together, as the attempts of a `guardtrain run` do.
    """

    def __init__(self, folder: str, job: str, holder: str) -> None:
        self._folder = folder
        self._prefix = f"guard-{hashlib.sha256(ascii(job).encode()).hexdigest()[:12]}-"
        self._holder = holder

    def take(self, processes: Sequence[ProcessIdentity]) -> bool:
        """Claim the name for as long as any of these processes lives. Return False if a live job has it."""
        content = {"holder": self._holder, "processes": list(map(asdict, processes)), "time": time.time()}
        number, found = self._latest()
        if found is not None and _parsed(found).get("holder") == self._holder:
            replace_file(self._path(number), json.dumps(content).encode())
            return True
        if found is not None and self._is_live(number, found):
            return False
        try:
            self._create(number + 1, json.dumps(content).encode())
        except FileExistsError:
            return False
        for older in self._numbers():
            if older <= number:
                remove_file(self._path(older))
        return True

    def seems_live(self) -> bool:
        """Tell at a glance whether some job has the name. It does not wait, so it trusts another machine's clock."""
        _, found = self._latest()
        return found is not None and _is_holder_alive(_parsed(found), PATIENCE_SECONDS) is not False

    def is_lost(self) -> bool:
        """Tell whether another job has taken the name, as one may while this job is suspended."""
        _, found = self._latest()
        return found is not None and _parsed(found).get("holder") != self._holder

    def renew(self) -> None:
        """Write a heartbeat into the claim, if this holder still has it."""
        number, found = self._latest()
        content = _parsed(found or b"")
        if content.get("holder") == self._holder:
            replace_file(self._path(number), json.dumps({**content, "time": time.time()}).encode())

    def release(self) -> None:
        """Free the name, if this holder still has it."""
        number, found = self._latest()
        if _parsed(found or b"").get("holder") == self._holder:
            remove_file(self._path(number))

    def _is_live(self, number: int, found: bytes) -> bool:
        """Tell whether another holder lives, and wait for its next heartbeat if nothing else can tell."""
        is_alive = _is_holder_alive(_parsed(found), _LONG_DEAD_SECONDS)
        if is_alive is not None:
            return is_alive
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / _READS_A_HEARTBEAT)
            now = self._latest()
            if now != (number, found):
                return now[1] is not None
        return False

    def _latest(self) -> tuple[int, bytes | None]:
        """Return the highest number that is in use, and its file's content. That is None if there is no claim."""
        number = max(self._numbers(), default=0)
        if not number:
            return 0, None
        system, path = locate(self._path(number))
        try:
            return number, system.cat_file(path)
        except FileNotFoundError:
            return number, None

    def _numbers(self) -> list[int]:
        names = map(posixpath.basename, list_folder(*locate(self._folder)))
        own = (name for name in names if name.startswith(self._prefix) and name.endswith(_SUFFIX))
        numbers = (name.removeprefix(self._prefix).removesuffix(_SUFFIX) for name in own)
        return [int(number) for number in numbers if number.isdecimal()]

    def _create(self, number: int, content: bytes) -> None:
        system, path = locate(self._path(number))
        if is_local(system):
            system.makedirs(posixpath.dirname(path), exist_ok=True)
            with open(path, "xb") as file:
                file.write(content)
        else:
            system.pipe_file(path, content, mode="create")

    def _path(self, number: int) -> str:
        return posixpath.join(self._folder, f"{self._prefix}{number}{_SUFFIX}")


class Heartbeat:
    """Calls a function every `HEARTBEAT_SECONDS`, on a thread, since a step may take minutes."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="guardtrain-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread, and wait for a call that is under way."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # the storage may be back by the next beat
                self._beat()


def _parsed(content: bytes) -> dict[str, Any]:
    """Parse a claim's file. One that is still being written gives an empty claim."""
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(content), dict):
            return parsed
    return {}


def _is_holder_alive(claim: dict[str, Any], most_silence: float) -> bool | None:
    """Tell whether the claim's holder lives. Return None if only watching the claim can tell."""
    with contextlib.suppress(KeyError, TypeError):
        processes = [ProcessIdentity(**process) for process in claim["processes"]]
        if all(process.is_visible for process in processes):
            return any(process.is_alive(claim["time"]) for process in processes)
        if time.time() - claim["time"] > most_silence:
            return False
    return None
