"""A connection to the job's c10d store that cannot hold a rank up for long."""

import contextlib
import json
import os
import queue
import threading
import weakref
from concurrent.futures import Future, TimeoutError
from typing import Any, Protocol

import torch.distributed as dist

from guardtrain import torch_internals as internals
from guardtrain.patching.lookup import MissingNames

HEARTBEAT_SECONDS = 1.0  # a heartbeat follows each such time in which a rank has not asked the store anything
_ANSWER_SECONDS = 10.0  # a store that takes longer to answer is given up for good
_PREFIX = "guardtrain/"

_Query = tuple[Future[Any], str, tuple[Any, ...]]  # where the answer goes, a method of the store, and its arguments


class AgreementEnded(Exception):
    """The ranks can no longer agree. The message is the reason, worded to follow "since"."""


class Store(Protocol):
    """A key-value store that all ranks of a job share."""

    def ask(self, method: str, key: str, *arguments: Any) -> Any:
        """Call a method of `torch.distributed.Store` that does not wait for a key."""


def read(store: Store, key: str) -> bytes:
    """Return a key's value. Where the store's own `get` would wait for the key, this creates it, empty."""
    return bytes(store.ask("compare_set", key, "", ""))


def append_line(store: Store, key: str, value: object) -> None:
    """Add a value to a key, as one line of JSON."""
    store.ask("append", key, json.dumps(value) + "\n")


def read_lines(store: Store, key: str) -> list[Any]:
    """Return the values that have been appended to a key."""
    return [json.loads(line) for line in read(store, key).splitlines()]


class JobStore:
    """The job's own store. A thread asks it, since torch would wait without end for a store whose host is frozen.

    Attributes:
        heartbeat: The key of a counter that the thread adds to whenever it is idle, or None to send no heartbeats.
    """

    def __init__(self) -> None:
        self.heartbeat: str | None = None
        self._store: Any = None
        self._client: Any = None  # the thread makes it, since connecting may hang too
        self._failure: str | None = None
        self._queries: queue.SimpleQueue[_Query | None] = queue.SimpleQueue()  # None ends the thread
        self._thread = threading.Thread(target=self._serve, name="guardtrain-store", daemon=True)
        if not (dist.is_available() and dist.is_initialized()):
            self._failure = "the job has no process group of torch.distributed"
            return
        try:
            self._store = internals.default_store()
        except MissingNames as missing:
            self._failure = str(missing).rstrip(".")

    def ask(self, method: str, key: str, *arguments: Any) -> Any:
        """Call a method of the store on one of the guard's own keys.

        Raises:
            AgreementEnded: If the store fails, or has failed before.
        """
        name = [_PREFIX + key] if method == "check" else _PREFIX + key
        return self._query(method, name, *arguments)

    def prepare_restart(self) -> None:
        """Drop the process groups' addresses from torchrun's store. A restarted rank that reads one can hang for good.

        The groups are connected already, so a script that continues after the stop does not miss them.
        """
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or not hasattr(self._store, "list_keys"):
            return
        with contextlib.suppress(AgreementEnded):
            for key in self._query("list_keys"):
                if internals.is_address_key(key):
                    self._query("delete_key", key)

    def close(self) -> None:
        """End the thread, and let go of the store."""
        self._queries.put(None)
        if self._failure is None and self._thread.is_alive():
            self._thread.join(_ANSWER_SECONDS)
        self._failure = self._failure or "the run is over"

    def _query(self, method: str, *arguments: Any) -> Any:
        if self._failure is not None:
            raise AgreementEnded(self._failure)
        answer: Future[Any] = Future()
        self._queries.put((answer, method, arguments))
        try:
            if self._thread.ident is None:
                self._thread.start()
            return answer.result(_ANSWER_SECONDS)
        except TimeoutError:
            self._failure = f"the job's store did not answer in {_ANSWER_SECONDS:g} s"
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            self._failure = f"the job's store failed ({type(error).__name__}: {first_line})"
        raise AgreementEnded(self._failure)

    def _serve(self) -> None:
        self._client = _own_client(self._store)
        while True:
            try:
                query = self._queries.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                self._send_heartbeat()
                continue
            if query is None:
                self._client = None
                self._store = None  # its host's port is free only once nothing refers to it
                return
            answer, method, arguments = query
            try:
                answer.set_result(getattr(self._client, method)(*arguments))
            except Exception as error:
                answer.set_exception(error)

    def _send_heartbeat(self) -> None:
        key = self.heartbeat  # read once, since the main thread may clear it
        if key is not None:
            with contextlib.suppress(Exception):  # the next query tells of it
                self._client.add(_PREFIX + key, 1)


# The guard's connections, by the id of the job's store, which their users keep alive. The last user closes a clone.
_clones: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _own_client(store: Any) -> Any:
    """Return the guard's own connection to a TCPStore, or else the job's store itself.

    A client of a TCPStore serves one query at a time. So any thread that waits for a key would shut the guard out.
    """
    innermost = store
    while isinstance(innermost, dist.PrefixStore):  # type: ignore[attr-defined]
        innermost = innermost.underlying_store
    if not isinstance(innermost, dist.TCPStore) or not hasattr(store, "clone"):  # type: ignore[attr-defined]
        return store
    clone = _clones.get(id(store))
    if clone is None:
        try:
            clone = store.clone()
        except RuntimeError:  # the host may have no descriptor left for another connection
            return store
        _clones[id(store)] = clone
    return clone
