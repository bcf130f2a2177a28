"""The lines whose allocations are not freed: by memray on the host, and by torch's own history on CUDA."""

import concurrent.futures.thread
import contextlib
import importlib.util
import multiprocessing.pool
import sys
import tempfile
import threading
import types
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from guardtrain import torch_internals as internals
from guardtrain.common.user_code import is_user_file
from guardtrain.diagnosis.census import classes
from guardtrain.diagnosis.census.user_source import Site, user_files
from guardtrain.diagnosis.program import Program

DEVICE_HISTORY_ENTRIES = 10_000  # torch's record of allocations is unbounded otherwise

_RUN_THREADS = (threading.__file__, concurrent.futures.thread.__file__, multiprocessing.pool.__file__)


class Origin(NamedTuple):
    """The user's line, if any led to it; and the innermost Python file, if that is a library's.

    Attributes:
        thread_target: The library's function that a thread was given to run, if the user has no line in that thread.
    """

    site: Site | None
    library_file: str | None
    may_be_compiled: bool
    thread_target: str | None = None


def has_memray() -> bool:
    return importlib.util.find_spec("memray") is not None


def can_use_memray() -> bool:
    """It takes the thread's profile function, and a process can have only one tracker. The user's come first."""
    values = (value for names in user_files().values() for value in list(names.values()))
    homes = (
        classes.module_globals(each).get("__name__") if type(each) is types.ModuleType else classes.class_module(each)
        for each in values
        if type(each) in (types.ModuleType, type)
    )
    return has_memray() and sys.getprofile() is None and not any(str(each).startswith("memray") for each in homes)


class HostAllocations:
    """Records with memray until `finish` or `close`. With `python_objects`, Python's small ones too, which is slow."""

    def __init__(self, program: Program, *, python_objects: bool) -> None:
        import memray

        self._waiting = _waiting_lines(program)
        self._folder = tempfile.TemporaryDirectory(prefix="guardtrain-")
        self._path = Path(self._folder.name, "allocations.bin")
        self._tracking, self._has_begun = contextlib.ExitStack(), False
        with contextlib.suppress(RuntimeError):  # the user is running memray already
            aggregated = memray.FileFormat.AGGREGATED_ALLOCATIONS
            tracker = memray.Tracker(self._path, file_format=aggregated, trace_python_allocators=python_objects)
            # On the thread that starts it, memray cuts as many frames off each stack as that thread had then.
            with ThreadPoolExecutor(1) as starter:
                starter.submit(self._tracking.enter_context, tracker).result()
            self._has_begun = True

    def finish(self) -> Counter[Origin]:
        import memray

        self._tracking.close()
        origins: Counter[Origin] = Counter()
        if self._has_begun:
            with contextlib.closing(memray.FileReader(self._path)) as reader:
                for record in reader.get_leaked_allocation_records(merge_threads=True):
                    sites = (Site(filename, line, function) for function, filename, line in record.stack_trace())
                    origins[_origin(sites, self._waiting)] += record.size
        return origins

    def close(self) -> None:
        self._tracking.close()
        self._folder.cleanup()


class DeviceAllocations:
    """Has the CUDA allocator note who asked for each block, until `close`. Only if the user is not recording."""

    def __init__(self, program: Program) -> None:
        self._waiting = _waiting_lines(program)
        internals.record_allocations(DEVICE_HISTORY_ENTRIES)

    def held(self) -> Counter[Origin]:
        """The bytes in use that were allocated since it began."""
        origins: Counter[Origin] = Counter()
        for segment in internals.allocator_snapshot()["segments"]:
            for block in segment["blocks"]:
                if block["state"] == "active_allocated" and block.get("frames"):
                    sites = (Site(each["filename"], each["line"], each["name"]) for each in block["frames"])
                    origins[_origin(sites, self._waiting)] += block["size"]
        return origins

    def close(self) -> None:
        internals.record_allocations(None)


def _waiting_lines(program: Program) -> set[tuple[str, int]]:
    return {(frame.f_code.co_filename, frame.f_lineno) for frame in program.waiting_frames()}


def _origin(stack: Iterable[Site], waiting: set[tuple[str, int]]) -> Origin:
    """`stack` has the innermost frame first."""
    sites = list(stack)
    site = next((each for each in sites if is_user_file(each.filename)), None)
    library_file = sites[0].filename if sites and sites[0] is not site else None
    may_be_compiled = not sites or any(internals.may_run_compiled(each.filename, each.function) for each in sites)
    if site is None and sites and sites[-1].filename == threading.__file__:
        target = next((each for each in reversed(sites) if each.filename not in _RUN_THREADS), sites[0])
        return Origin(None, library_file, may_be_compiled, target.function)
    return Origin(None if site is None or site[:2] in waiting else site, library_file, may_be_compiled)
