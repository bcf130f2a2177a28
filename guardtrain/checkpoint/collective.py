"""Running a job's own `write` such that no rank is left waiting in one of its collectives.

A user's `write` may gather shards, or end with a barrier. If it fails on one rank, that rank never comes to the next
collective, and the others would hang there. So before each collective the ranks all-reduce through the store whether
any has failed. A rank that has failed joins that all-reduce as its own last one, and all leave `write` together.
"""

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from guardtrain import torch_internals as internals
from guardtrain.checkpoint import files
from guardtrain.common import console
from guardtrain.ranks import polls

# From a topic and this rank's value, it gives the lowest rank's value that is not None. It may raise `AgreementEnded`.
FirstNotNone = Callable[[str, Any], Any]
Write = Callable[[str], object]

# Only this many collectives are checked, besides every barrier, since gathering a large model takes thousands.
_CHECKED_COLLECTIVES = 64


def failure_of(action: Write, path: str, where: str) -> str | None:
    """Call `action` with the path. Return its error as text that begins with `where`, or None if it has worked."""
    try:
        action(path)
    except (Exception, internals.sharded_save_error()) as error:
        return f"{where}{type(error).__name__}: {error}"
    return None


def write_alone(write: Write, path: str) -> None:
    """Write on one rank of several. Raise if `write` would wait for another rank before its file is whole."""
    refusal = internals.CollectivesRefused()
    try:
        with refusal:
            write(path)
    except RuntimeError:
        if not (refusal.was_a_barrier and files.is_whole_archive(path)):
            raise


def write_together(
    write: Write, path: str, where: str, first_not_none: FirstNotNone, *, may_have_collectives: bool
) -> str | None:
    """Write on every rank. Return the failure of any rank, which is the same on all, or None if all have worked."""
    others_failure: str | None = None
    collectives = itertools.count()

    def check_for_failures(is_barrier: bool) -> None:
        nonlocal others_failure
        if others_failure is None and (is_barrier or next(collectives) < _CHECKED_COLLECTIVES):
            others_failure = first_not_none("failure", None)
        if others_failure is not None:
            raise RuntimeError(others_failure)

    checks = internals.BeforeCollectives(check_for_failures) if may_have_collectives else contextlib.nullcontext()
    with checks:
        own_failure = failure_of(write, path, where)
    if others_failure is not None:
        return others_failure
    has_other_ranks = bool(where)
    reminder = _shown_if_it_takes_long(own_failure) if own_failure and has_other_ranks else contextlib.nullcontext()
    with reminder:
        return first_not_none("failure", own_failure)  # type: ignore[no-any-return]


@contextlib.contextmanager
def _shown_if_it_takes_long(failure: str) -> Iterator[None]:
    """Show this rank's failure if the other ranks keep it waiting within the context."""
    text = f"a save failed ({failure}). That rank is waiting for the others to end their part of it."
    timer = threading.Timer(polls.PATIENCE_SECONDS, console.show, (text, logging.WARNING))
    with contextlib.suppress(RuntimeError):  # there may be no room for a thread
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
