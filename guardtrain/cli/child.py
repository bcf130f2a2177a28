"""Calling a function in a fresh process, which may fail, crash or hang without taking the command with it.

The two sides share a temporary folder. The parent writes the file ``call``, and the child writes ``reply``. A child
that ends without a reply has crashed, and the file ``output`` has what it printed.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from guardtrain.cli.errors import describe

# With -c or -m the working folder would be on the path, and a user's `random.py` there would shadow Python's.
_START = "import sys; sys.path[:] = sys.argv[2:]; from guardtrain.cli.child import serve; serve(sys.argv[1])"
_WAIT_SECONDS = 1.0  # between two calls of `on_wait`
_LAST_OUTPUT_BYTES = 200  # the most that is quoted from a child that crashed


class ChildFailed(Exception):
    """A child process gave no result. The message is the reason, on one line."""


def call_in_child(
    function: str, arguments: dict[str, Any], *, timeout_seconds: float, on_wait: Callable[[], object] = lambda: None
) -> Any:
    """Call ``"module:function"`` with keyword `arguments`. They and its result travel as JSON.

    The child has empty compiler caches and a temporary folder of its own. What it prints is not shown.
    `on_wait` is called each second while the child runs.

    Raises:
        ChildFailed: If the child raises, dies, or runs out of time.
    """
    with tempfile.TemporaryDirectory(prefix="guardtrain-", ignore_cleanup_errors=True) as name, _exit_on_sigterm():
        folder = Path(name)
        (folder / "call").write_text(json.dumps([function, arguments]))
        process = _start(folder)
        try:
            status = _wait(process, timeout_seconds, on_wait)
        finally:
            _end(process)
        if not (folder / "reply").exists():
            raise ChildFailed(_cause_of_death(status, folder / "output"))
        reply = json.loads((folder / "reply").read_text())
    if "error" in reply:
        raise ChildFailed(reply["error"])
    return reply["value"]


def serve(folder: str) -> None:
    """Make the call that the parent has left in `folder`, write the reply, and end this process."""
    function, arguments = json.loads(Path(folder, "call").read_text())
    module, _, name = function.partition(":")
    try:
        reply = {"value": getattr(import_module(module), name)(**arguments)}
    except BaseException as error:  # the user's code may call sys.exit
        reply = {"error": describe(error)}
    Path(folder, "reply").write_text(json.dumps(reply))
    os._exit(0)  # a thread that the user's code left running would hold up a normal exit


def _start(folder: Path) -> subprocess.Popen[bytes]:
    environment = {
        **os.environ,
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TMPDIR": str(folder),
        "GUARDTRAIN": "0",
    }
    with open(folder / "output", "wb") as output:
        return subprocess.Popen(
            [sys.executable, "-c", _START, str(folder), *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )


def _wait(process: subprocess.Popen[bytes], timeout_seconds: float, on_wait: Callable[[], object]) -> int:
    """Wait for the child to end, and return its exit status."""
    deadline = time.monotonic() + timeout_seconds
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(min(left, _WAIT_SECONDS))
        on_wait()
    raise ChildFailed(f"timed out after {timeout_seconds:g} s")


def _end(process: subprocess.Popen[bytes]) -> None:
    """End the child, and the compilers and workers that it started."""
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # they have all ended
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _cause_of_death(status: int, output: Path) -> str:
    signal_names = {-number.value: number.name for number in signal.Signals}
    ending = signal_names.get(status, f"exit status {status}")
    cause = f"crashed with {ending}"
    if ending == "SIGKILL":
        cause += ", as when memory runs out"
    last_line = _last_line(output)
    if last_line:
        cause += f"; its last output was: {last_line}"
    return cause


def _last_line(output: Path) -> str:
    with open(output, "rb") as file:
        file.seek(max(0, output.stat().st_size - _LAST_OUTPUT_BYTES))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`. The child has a session of its own, and would else outlive the command."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
