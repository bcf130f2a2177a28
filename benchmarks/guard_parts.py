"""Taking the guard's parts away one after another, to see what each of them costs in a healthy step."""

import contextlib
import itertools
import math
from collections import deque
from functools import partial
from unittest.mock import patch

import lightning.pytorch as L

from benchmarks.small_job import Variant
from guardtrain import MemoryGuard
from guardtrain.engine.session import Session
from guardtrain.engine.training_loop import Due
from guardtrain.integrations.lightning.hooks import SessionCallback
from guardtrain.integrations.lightning.resume.follow_data import TrainerDataFollower
from guardtrain.log.write.point_buffer import PointBuffer

STEP_HOOKS = ("on_before_optimizer_step", "on_train_batch_end")  # all that a healthy step calls
SETTLED_STEP = 150  # by then the guard has warmed up, and the measuring has not begun


def without_writing():
    take = PointBuffer.take
    return patch.object(PointBuffer, "take", lambda buffer: take(buffer)[:0])


def without_full_readings():
    usual = Session.end_step

    def end_step(session, step):
        if step < SETTLED_STEP:
            return usual(session, step)
        session._observer._calm_steps_left = math.inf
        session._observer._add_point = deque(maxlen=0).append
        session.watches_batches = False
        return Due.NOTHING

    return patch.object(Session, "end_step", end_step)


def without_hooks():
    empty = {name: getattr(L.Callback, name) for name in STEP_HOOKS}
    return patch.multiple(SessionCallback, on_train_batch_start=None, **empty)


def without_following():
    return patch.object(TrainerDataFollower, "hook", lambda follower: None)


def without_calls():
    return patch.multiple(SessionCallback, **dict.fromkeys(STEP_HOOKS))


# Each part with the way to take it away, in an order in which none needs one that has gone.
PARTS = {
    "writing the log": without_writing,
    "reading all sensors, and deciding": without_full_readings,
    "the hooks' own work": without_hooks,
    "following the DataLoader": without_following,
    "Lightning's calls of the hooks": without_calls,
}


@contextlib.contextmanager
def without_first(count):
    with contextlib.ExitStack() as stack:
        for take_away in list(PARTS.values())[:count]:
            stack.enter_context(take_away())
        yield


class Inert(L.Callback):
    """A callback of which Lightning calls nothing in a step."""

    on_before_zero_grad = on_before_backward = on_after_backward = None
    on_train_batch_start = on_before_optimizer_step = on_train_batch_end = None


# The whole guard, the guard without the first part, without the first two, and so on down to a bare Trainer.
LESS_AND_LESS = [
    *(Variant(MemoryGuard, partial(without_first, count)) for count in range(len(PARTS) + 1)),
    Variant(Inert),
    Variant(),
]
ROWS = [*PARTS, "the rest of having been set up", "being in Lightning's list of callbacks"]


def rows_of(figures):
    """Given a figure for each of `LESS_AND_LESS`, return what each part adds to it, and what the whole guard does."""
    parts = {name: more - less for name, (more, less) in zip(ROWS, itertools.pairwise(figures), strict=True)}
    return {**parts, "the whole guard": figures[0] - figures[-1]}
