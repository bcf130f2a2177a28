"""Faults of an installation that are on record upstream. Nothing here imports torch."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

TRITON_NAMES = ("triton", "pytorch-triton", "pytorch-triton-rocm", "torchtriton")
_OLDEST_TORCH = (2, 6)
_TORCH_LIBRARIES = ("libshm.so", "libc10.so", "libtorch.so", "libtorch_cpu.so", "libtorch_python.so")


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def find_faults(torch_error: str | None) -> list[str]:
    """Each fault, with its fix.

    Args:
        torch_error: Why torch did not import, if it did not.
    """
    faults = [] if torch_error is None else [f"torch does not import: {torch_error}"]
    strays = list(_stray_libraries())
    if faults and not strays:
        faults[0] += ". Install it afresh: pip install --force-reinstall torch"
    return [*faults, *strays, *_leaky_triton(), *_old_torch()]


def _stray_libraries() -> Iterator[str]:
    spec = find_spec("torch")
    own = Path(spec.origin).parent / "lib" if spec and spec.origin else None
    for folder in dict.fromkeys(filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))):
        found = [name for name in _TORCH_LIBRARIES if os.path.isfile(os.path.join(folder, name))]
        # conda links torch's own libraries into the environment's lib folder.
        strays = [name for name in found if own is None or Path(folder, name).resolve() != (own / name).resolve()]
        if strays:
            yield (
                f"{folder} is on LD_LIBRARY_PATH and holds {', '.join(strays)}. These can be loaded in place of "
                "torch's own, and break `import torch` with an undefined symbol. "
                "Take that folder off LD_LIBRARY_PATH. See https://github.com/pytorch/pytorch/issues/10234"
            )


def _leaky_triton() -> Iterator[str]:
    for name in TRITON_NAMES:
        version = installed_version(name) or ""
        if re.fullmatch(r"2\.0\.0(\.dev\d+|a\d+)?(\+.*)?", version):
            yield (
                f"{name} {version} leaks host memory on each kernel launch, so compiled models grow without end. "
                "It is mended in Triton 2.0.0.post1: upgrade. See https://github.com/triton-lang/triton/pull/1359"
            )


def _old_torch() -> Iterator[str]:
    version = installed_version("torch") or ""
    if (match := re.match(r"(\d+)\.(\d+)", version)) and (int(match[1]), int(match[2])) < _OLDEST_TORCH:
        yield f"torch {version} is older than guardtrain supports. Upgrade: pip install 'torch>=2.6'"
