"""Which malloc a process has."""

import ctypes.util
import shutil
import subprocess

import pytest

from guardtrain.sensing import heap

SYSTEM_PYTHON = shutil.which("python3", path="/usr/bin")
PRINTS_THE_NAME = "import runpy, sys; print(runpy.run_path(sys.argv[1])['allocator_name']())"


@pytest.mark.slow
@pytest.mark.skipif(not SYSTEM_PYTHON, reason="needs the system's Python")
@pytest.mark.parametrize(("library", "name"), [("c", "glibc"), ("jemalloc",) * 2, ("tcmalloc_minimal", "tcmalloc")])
def test_malloc_is_known_in_the_systems_python(library, name):
    """Debian's and Ubuntu's is not position-independent, so `malloc` there is a stub within the program."""
    if not (path := ctypes.util.find_library(library)):
        pytest.skip(f"needs lib{library}")
    command = [SYSTEM_PYTHON, "-c", PRINTS_THE_NAME, heap.__file__]
    assert subprocess.check_output(command, env={"LD_PRELOAD": path}, text=True).strip() == name
