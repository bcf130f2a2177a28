"""Asking a running DataLoader worker for a diagnosis, with nothing set up in it beforehand.

The request travels with the worker's next batch of indices. Unpickling that message starts the diagnosis, and gives
the indices as they were. The answer comes in a file, so the DataLoader's own queue of results is left alone.
"""

import operator
import pickle
import tempfile
from pathlib import Path
from typing import Any

from guardtrain.policy.actions import Diagnose
from guardtrain.policy.findings import Finding

# Text, since a spawned worker that failed to import guardtrain while unpickling would die of it.
_START = """
try:
    from guardtrain.diagnosis.in_worker import start
    start(request, path)
except Exception:
    pass
"""


class WorkerRequest:
    """Until `close`."""

    def __init__(self, queue: Any, request: Diagnose) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="guardtrain-")
        self._path, self._queue = Path(self._folder.name, "findings.pickle"), queue
        start = _Call(exec, _START, {"request": pickle.dumps(request), "path": str(self._path)})

        def put(message: object, *args: Any, **kwargs: Any) -> None:
            del queue.put
            queue.put(_Call(operator.getitem, (start, message), 1), *args, **kwargs)

        queue.put = put

    def answer(self) -> tuple[Finding, ...] | None:
        return pickle.loads(self._path.read_bytes()) if self._path.exists() else None

    def close(self) -> None:
        vars(self._queue).pop("put", None)
        self._folder.cleanup()


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
