"""The job's c10d store, such that it cannot hold a rank up for long."""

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

PREFIX = "guardtrain/"
HEARTBEAT_SECONDS = 1.0
_ANSWER_SECONDS = 10.0


class RanksApart(Exception):
    """The ranks cannot agree, for the reason that it gives."""


class Store(Protocol):
    def ask(self, method: str, key: str, *arguments: Any) -> Any:
        """Call a method of `torch.distributed.Store` that does not wait for a key."""


def read(store: Store, key: str) -> bytes:
    """Empty if nothing has been written, where the store's own `get` would wait. It creates the key."""
    return bytes(store.ask("compare_set", key, "", ""))


def append_line(store: Store, key: str, value: object) -> None:
    store.ask("append", key, json.dumps(value) + "\n")


def read_lines(store: Store, key: str) -> list[Any]:
    return [json.loads(line) for line in read(store, key).splitlines()]


class JobStore:
    """Makes each request on a thread, since torch would wait without end for a store whose host is frozen.

    Attributes:
        sign_of_life: A counter that the thread adds to after each second with no request.
    """

    def __init__(self) -> None:
        is_up = dist.is_available() and dist.is_initialized()
        self._store: Any = internals.default_store() if is_up else None
        self._client: Any = None  # the thread makes it, since connecting may hang too
        self._failure = None if is_up else "the job has no process group of torch.distributed"
        self._requests: queue.SimpleQueue[tuple[Future[Any], str, tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="guardtrain-store", daemon=True)
        self.heartbeat: str | None = None

    def ask(self, method: str, key: str, *arguments: Any) -> Any:
        """Call a method of the store on one of the guard's own keys.

        Raises:
            RanksApart: If the store fails, or has failed before.
        """
        name = [PREFIX + key] if method == "check" else PREFIX + key
        return self._request(method, name, *arguments)

    def prepare_restart(self) -> None:
        """Drop the process groups' addresses from torchrun's store. A restarted rank that reads one can hang for good.

        The groups are connected already, so a script that goes on after the stop does not miss them.
        """
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or not hasattr(self._store, "list_keys"):
            return
        with contextlib.suppress(RanksApart):
            for key in self._request("list_keys"):
                if internals.is_address_key(key):
                    self._request("delete_key", key)

    def close(self) -> None:
        self._requests.put(None)
        if self._failure is None and self._thread.is_alive():
            self._thread.join(_ANSWER_SECONDS)
        self._failure = self._failure or "the run is over"

    def _request(self, method: str, *arguments: Any) -> Any:
        if self._failure is None:
            answer: Future[Any] = Future()
            self._requests.put((answer, method, arguments))
            try:
                if self._thread.ident is None:
                    self._thread.start()
                return answer.result(_ANSWER_SECONDS)
            except TimeoutError:
                self._failure = f"the job's store did not answer in {_ANSWER_SECONDS:g} s"
            except Exception as error:
                self._failure = f"the job's store failed ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        raise RanksApart(self._failure)

    def _serve(self) -> None:
        self._client = _own_client(self._store)
        while True:
            try:
                request = self._requests.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                self._send_heartbeat()
                continue
            if request is None:
                self._client = None
                self._store = None  # its host's port is free only once nothing refers to it
                return
            answer, method, arguments = request
            try:
                answer.set_result(getattr(self._client, method)(*arguments))
            except Exception as error:
                answer.set_exception(error)

    def _send_heartbeat(self) -> None:
        if (key := self.heartbeat) is not None:
            with contextlib.suppress(Exception):  # the next request tells of it
                self._client.add(PREFIX + key, 1)


# By the id of the job's store, which each user of a clone keeps alive. A clone is closed with its last user.
_clones: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _own_client(store: Any) -> Any:
    """Return the guard's own connection to a TCPStore, or else the job's store itself.

    A client of a TCPStore serves one request at a time. So any thread that waits for a key would shut the guard out.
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
