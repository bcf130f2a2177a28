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
    """Return the version of a package without importing it, or None if it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def find_faults(torch_error: str | None) -> list[str]:
    """Describe each known fault of this installation, with its fix.

    Args:
        torch_error: Why torch did not import, if it did not.
    """
    strays = list(_stray_libraries())
    faults = []
    if torch_error is not None:
        fault = f"torch does not import: {torch_error}"
        if not strays:  # a stray library is the likelier cause, and has its own fix
            fault += ". Reinstall it: pip install --force-reinstall torch"
        faults.append(fault)
    return [*faults, *strays, *_leaky_triton(), *_old_torch()]


def _stray_libraries() -> Iterator[str]:
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    for folder in dict.fromkeys(folders):
        strays = [name for name in _TORCH_LIBRARIES if _is_stray(Path(folder, name))]
        if strays:
            yield (
                f"{folder} is on LD_LIBRARY_PATH and holds {', '.join(strays)}. These can be loaded in place of "
                "torch's own, and break `import torch` with an undefined symbol. "
                "Take that folder off LD_LIBRARY_PATH. See https://github.com/pytorch/pytorch/issues/10234"
            )


def _is_stray(library: Path) -> bool:
    """Tell whether `library` exists, and is not the installed torch's own file of that name."""
    if not os.path.isfile(library):
        return False
    spec = find_spec("torch")
    if spec is None or not spec.origin:
        return True
    own = Path(spec.origin).parent / "lib" / library.name
    return library.resolve() != own.resolve()  # conda links torch's own libraries into the environment's lib folder


def _leaky_triton() -> Iterator[str]:
    for name in TRITON_NAMES:
        version = installed_version(name) or ""
        if re.fullmatch(r"2\.0\.0(\.dev\d+|a\d+)?(\+.*)?", version):
            yield (
                f"{name} {version} leaks host memory on each kernel launch, so compiled models grow without end. "
                "It is fixed in Triton 2.0.0.post1: upgrade. See https://github.com/triton-lang/triton/pull/1359"
            )


def _old_torch() -> Iterator[str]:
    version = installed_version("torch") or ""
    match = re.match(r"(\d+)\.(\d+)", version)
    if match and (int(match[1]), int(match[2])) < _OLDEST_TORCH:
        yield f"torch {version} is older than guardtrain supports. Upgrade: pip install 'torch>=2.6'"
