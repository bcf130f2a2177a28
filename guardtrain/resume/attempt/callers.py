"""Telling from the stack on whose behalf a file is touched, and from where."""

import enum
import os
import sys
from collections.abc import Iterator
from types import FrameType

from guardtrain.common.user_code import is_user_file, user_location
from guardtrain.resume.attempt.setting import short_digest

_THIS_PACKAGE = f"{__package__}."
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
# Through these the guard writes its own files.
_PLUMBING = {*sys.stdlib_module_names, "fsspec", "torch", "numpy", "tensorboard", "PIL"}
# These keep caches, locks and stores of their own, which no result is read from.
_TRACKERS = ("wandb.", "mlflow.", "comet_ml.", "neptune.", "clearml.")
_COMPILERS = ("importlib.", "triton.", "numba.", "torch._inductor.", "torch._dynamo.")
_BYSTANDERS = (*_TRACKERS, *_COMPILERS, "coverage.", "IPython.", "filelock.", "torch.distributed.elastic.")


class Author(str, enum.Enum):
    """On whose behalf a file is touched. The journal stores the values."""

    SCRIPT = "script"
    LOGGER = "logger"  # one of Lightning's
    CHECKPOINT = "checkpoint"  # Lightning, as it saves, loads or removes one
    GUARD = "guard"
    TEMPFILE = "tempfile"
    BYSTANDER = "bystander"  # a library with files of its own, which are not recorded


def author() -> Author:
    """Tell who is acting, by the innermost frame that shows it."""
    is_direct = True  # So far, only plumbing lies between the frame and the act.
    for frame in _frames():
        module = module_of(frame)
        package = module.partition(".")[0]
        if is_user_file(frame.f_code.co_filename):
            break
        if package == "tempfile":
            return Author.TEMPFILE
        if f"{module}.".startswith(_BYSTANDERS):
            return Author.BYSTANDER
        if package in _LIGHTNING and ".loggers." in module:
            return Author.LOGGER
        if package in _LIGHTNING and ("checkpoint" in module or "checkpoint" in frame.f_code.co_name):
            return Author.CHECKPOINT
        if package == "guardtrain" and is_direct:
            return Author.GUARD
        is_direct = is_direct and package in _PLUMBING
    return Author.SCRIPT


def call_site() -> str:
    """Return a digest of the calls that have led here, without those of Python's own library and the guard."""
    calls = []
    for frame in _frames():
        package = module_of(frame).partition(".")[0]
        if package != "guardtrain" and package not in sys.stdlib_module_names:
            calls.append((os.path.basename(frame.f_code.co_filename), frame.f_lineno))
    return short_digest(calls)


def script_line() -> str | None:
    """Return the innermost line of the user's code on the stack, as a message shows it."""
    return user_location(sys._getframe())


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _frames() -> Iterator[FrameType]:
    """Yield the frames of the stack from the innermost, without those of this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not module_of(frame).startswith(_THIS_PACKAGE):
            yield frame
        frame = frame.f_back
