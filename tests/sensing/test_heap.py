"""Which malloc a process has."""

import shutil
import subprocess

import pytest

from guardtrain.sensing import heap
from tests.installed import need, need_library

SYSTEM_PYTHON = shutil.which("python3", path="/usr/bin")
PRINTS_THE_NAME = "import runpy, sys; print(runpy.run_path(sys.argv[1])['allocator_name']())"


@pytest.mark.slow
@pytest.mark.parametrize(("library", "name"), [("c", "glibc"), ("jemalloc",) * 2, ("tcmalloc_minimal", "tcmalloc")])
def test_malloc_is_known_in_the_systems_python(library, name):
    """Debian's and Ubuntu's is not position-independent, so `malloc` there is a stub within the program."""
    path = need_library(library)
    command = [need(SYSTEM_PYTHON, "the system's Python"), "-c", PRINTS_THE_NAME, heap.__file__]
    assert subprocess.check_output(command, env={"LD_PRELOAD": path}, text=True).strip() == name
