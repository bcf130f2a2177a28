"""Running a job's own `write` such that no rank is left waiting in one of its collectives."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

from guardtrain import torch_internals as internals
from guardtrain.checkpoint import files
from guardtrain.common import console
from guardtrain.ranks import polls

First = Callable[[str, Any], Any]
Write = Callable[[str], object]

_CHECKED_COLLECTIVES = 64  # and every barrier. Each costs a round, and gathering a large model takes thousands


def failure_of(action: Write | None, path: str, where: str) -> str | None:
    try:
        if action is not None:
            action(path)
    except (Exception, internals.sharded_save_error()) as error:
        return f"{where}{type(error).__name__}: {error}"
    return None


def write_alone(write: Write, path: str) -> None:
    """It fails if `write` would wait for another rank before its file is whole."""
    refusal = internals.CollectivesRefused()
    try:
        with refusal:
            write(path)
    except RuntimeError:
        if not (refusal.was_a_barrier and files.is_whole_archive(path)):
            raise


def write_together(write: Write, path: str, where: str, first: First, *, may_have_collectives: bool) -> str | None:
    """Returns any rank's failure. That rank will not come to the next collective, so the others hear of it first."""
    heard: list[str] = []
    count = itertools.count()

    def before_collective(is_barrier: bool) -> None:
        if not heard and (is_barrier or next(count) < _CHECKED_COLLECTIVES) and (failure := first("failure", None)):
            heard.append(failure)
        if heard:
            raise RuntimeError(heard[0])

    with internals.BeforeCollectives(before_collective) if may_have_collectives else contextlib.nullcontext():
        own = failure_of(write, path, where)
    if heard:
        return heard[0]
    text = f"a save failed ({own}). That rank is waiting for the others to end their part of it."
    reminder = threading.Timer(polls.PATIENCE_SECONDS, console.show, (text, logging.WARNING))
    if own and where:
        with contextlib.suppress(RuntimeError):  # there may be no room for a thread
            reminder.start()
    try:
        return first("failure", own)  # type: ignore[no-any-return]
    finally:
        reminder.cancel()
