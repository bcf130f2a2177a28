"""Telling the user's code from libraries'."""

import functools
import os
import sys
import sysconfig
from types import FrameType

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(__file__) + os.sep)
# Libraries that may be installed from a checkout, outside site-packages.
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "torchmetrics")


@functools.lru_cache(maxsize=8192)
def is_user_file(filename: str) -> bool:
    if filename.startswith("<"):
        return filename.startswith(("<ipython", "<stdin", "<python-input"))
    if "site-packages" in filename or "dist-packages" in filename or filename.startswith(_LIBRARY_FOLDERS):
        return False
    homes = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    if any(home and filename.startswith(os.path.dirname(home) + os.sep) for home in homes):
        return False
    return filename.endswith(".py") and "torchinductor_" not in filename


def format_location(filename: str, line: int, function: str) -> str:
    return f"{os.path.basename(filename)}:{line} in {function}"


def user_location(frame: FrameType | None, outermost: frozenset[int] = frozenset()) -> str | None:
    """The innermost line of the user's code at or above `frame`.

    Args:
        outermost: Ids of frames at which to give up, such as the one that waits in ``trainer.fit``.
    """
    while frame is not None and id(frame) not in outermost:
        code = frame.f_code
        if is_user_file(code.co_filename):
            return format_location(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None
