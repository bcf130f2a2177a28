"""Running a script that stands in for a guarded one, without torch, under `guardtrain run`."""

import subprocess
import sys
import textwrap
from pathlib import Path

from tests.supervisor.test_run import RUN

HEAD = (
    "import os, shutil, sys, time\nfrom pathlib import Path\nfrom tests.resume.attempt.fake_fit import ATTEMPT, fit\n"
)


def write_script(source, name="train.py"):
    Path(name).write_text(HEAD + textwrap.dedent(source))


def run_script(source, *flags, command=(sys.executable, "train.py"), **options):
    write_script(source)
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run([*RUN, *flags, "--", *command], capture_output=True, text=True, check=False, **options)


def tree():
    """Return the text of each file but the script, and None for each folder or link, by path."""
    paths = (path for path in Path().rglob("*") if path.name != "train.py")
    return {str(path): None if path.is_dir() or path.is_symlink() else path.read_text() for path in paths}
