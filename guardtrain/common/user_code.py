"""Telling the user's code from libraries'."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType
from typing import Any

import guardtrain

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(guardtrain.__file__) + os.sep)
# Libraries that may be installed from a checkout, outside site-packages.
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "torchmetrics")

# Published libraries whose modules, datasets and callbacks people use as they are. Their lines are nobody's to mend.
_PUBLISHED = {*_FRAMEWORKS, *sys.stdlib_module_names, "guardtrain", "lightning_fabric", "lightning_utilities"}
_PUBLISHED |= {"torchvision", "torchaudio", "torchtext", "torchdata", "torch_geometric", "torchrl", "tensordict"}
_PUBLISHED |= {"transformers", "datasets", "diffusers", "peft", "timm", "webdataset", "litdata", "streaming", "monai"}
_PUBLISHED |= {"accelerate", "trl", "sentence_transformers", "deepspeed"}
_PUBLISHED |= {"numpy", "pandas", "h5py", "pyarrow", "typing_extensions"}
_PUBLISHED |= {"optuna", "optuna_integration", "ray", "wandb"}

# Most of the thousands of modules that a job imports are within these packages, and none of those is the user's.
_LARGE_PACKAGES = tuple(f"{name}." for name in (*_FRAMEWORKS, "guardtrain", "numpy", "sympy", "networkx"))

_FILES_REMEMBERED = 2**16  # a census asks of every module in turn, so a cache that is too small never has the answer

_adopted: set[str] = set()  # files, and folders with their separator


def adopt(module_names: Iterable[str]) -> None:
    """Count the packages of these modules as the user's code from now on, wherever they are installed."""
    homes = homes_of(module_names)
    if not homes <= _adopted:
        _adopted.update(homes)
        is_user_file.cache_clear()


def homes_of(module_names: Iterable[str]) -> set[str]:
    """Return the files and folders of those modules' packages, but for well-known libraries."""
    homes: set[str] = set()
    for name in module_names:
        names = getattr(sys.modules.get(name), "__dict__", {})
        if name.partition(".")[0] not in _PUBLISHED and type(filename := names.get("__file__")) is str:
            depth = name.count(".")
            if "__path__" in names:  # A package's file lies one folder deeper.
                depth += 1
            homes.add(filename.rsplit(os.sep, depth)[0] + os.sep if depth else filename)
    return homes


def possible_user_modules() -> list[tuple[str, Any]]:
    """List the imported modules with their names, less those whose name alone shows that they are not the user's."""
    return [(name, module) for name, module in sys.modules.copy().items() if not name.startswith(_LARGE_PACKAGES)]


@functools.lru_cache(maxsize=_FILES_REMEMBERED)
def is_user_file(filename: str) -> bool:
    """Tell whether a file has the user's code, be it installed or not."""
    return filename.startswith(tuple(_adopted)) or is_outside_libraries(filename)


@functools.lru_cache(maxsize=_FILES_REMEMBERED)
def is_outside_libraries(filename: str) -> bool:
    """Tell whether a file is a script, a cell or a module that no installed library owns."""
    if filename.startswith("<"):
        return filename.startswith(("<ipython", "<stdin", "<python-input"))
    if "site-packages" in filename or "dist-packages" in filename or filename.startswith(_LIBRARY_FOLDERS):
        return False
    return filename.endswith(".py") and not _is_frameworks(filename) and not _is_generated(filename)


def is_passed_through(filename: str) -> bool:
    """Tell whether a file is Python's own or a framework's, through which calls pass on their way to other code."""
    is_installed = "site-packages" in filename or "dist-packages" in filename
    is_pythons = filename.startswith(("<", *_LIBRARY_FOLDERS)) and not is_installed
    return is_pythons or _is_frameworks(filename)


def _is_frameworks(filename: str) -> bool:
    homes = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    return any(home and filename.startswith(os.path.dirname(home) + os.sep) for home in homes)


def _is_generated(filename: str) -> bool:
    """Tell whether inductor has written a file, into its usual cache or into the one that the user has chosen."""
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    is_in_chosen_cache = cache is not None and os.path.dirname(os.path.dirname(filename)) == os.path.abspath(cache)
    return is_in_chosen_cache or "torchinductor_" in filename


def format_location(filename: str, line: int, function: str) -> str:
    """Write a place in the source as ``file.py:line in function``."""
    return f"{os.path.basename(filename)}:{line} in {function}"


def user_location(frame: FrameType | None) -> str | None:
    """Return the innermost line of the user's code at or above `frame`."""
    while frame is not None:
        code = frame.f_code
        if is_user_file(code.co_filename):
            return format_location(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None
