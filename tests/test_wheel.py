"""The wheel as a user gets it: built from the tracked files, installed elsewhere, and used by real processes."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import test_docs as docs
from tests.processes import run_command, run_python
from tests.training import ROOT

pytestmark = pytest.mark.wheel
ENTRY_POINTS = [
    "console_scripts",
    "lightning.pytorch.callbacks_factory",
    "pytorch_lightning.callbacks_factory",
    "tensorboard_plugins",
]
PRINTS_ORIGINS = """
import inspect, json, sys
from importlib.metadata import entry_points

points = {group: entry_points(group=group)["guardtrain"] for group in sys.argv[1:]}
print(json.dumps({group: [str(p.dist.locate_file("")), inspect.getfile(p.load())] for group, p in points.items()}))
"""


def tracked(folder="."):
    names = subprocess.check_output(["git", "ls-files", "-z", folder], cwd=ROOT, text=True).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


def build_wheel(folder):
    """Build it in a copy, since setuptools would pack what an earlier build has left in the checkout."""
    for name in tracked():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder / "dist", folder)
    (wheel,) = (folder / "dist").iterdir()
    return wheel


def packages_of(home):
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": home}))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Make an environment with the wheel, and with links to every other package of this one."""
    wheel = build_wheel(tmp_path_factory.mktemp("source"))
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    for package in packages_of(sys.prefix).iterdir():
        if "guardtrain" not in package.name:
            (packages_of(home) / package.name).symlink_to(package)
    run_command(home / "bin/python", "-I", "-m", "pip", "install", "--no-index", wheel)
    return home


@pytest.fixture(autouse=True)
def activated(home, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=os.pathsep)


class Typist(docs.Reader):
    """Follows a page with real processes, and keeps what they print. It has nothing but what the page gives."""

    def __init__(self):
        self.printed = ""

    def _type(self, words):
        if words[0] not in ("pip", "tensorboard"):  # the wheel is installed, and a server would never end
            done = run_command(*words)
            self.printed += done.stdout + done.stderr


def test_every_tracked_file_is_installed(home):
    files = tracked("guardtrain")
    assert {"guardtrain/py.typed", "guardtrain/report/tab/static/page.js"} <= files
    assert {name for name in files if not (packages_of(home) / name).is_file()} == set()


def test_the_command_and_the_entry_points_are_the_wheels(home):
    assert shutil.which("guardtrain") == str(home / "bin/guardtrain")
    origins = json.loads(run_command("python", "-c", PRINTS_ORIGINS, *ENTRY_POINTS).stdout)
    assert list(origins) == ENTRY_POINTS
    assert all(Path(path).resolve().is_relative_to(home) for paths in origins.values() for path in paths), origins


def test_the_quick_start_names_its_leak_and_mends_it():
    blocks = list(docs.blocks_of(docs.DOCS / "quick-start.md"))
    card, verdict = (each for each in blocks if each.language == "text")
    before, after = Typist(), Typist()
    for block in blocks[: blocks.index(card)]:
        before.follow(block)
    assert docs.gist(card.text) in docs.gist(before.printed)
    assert run_command("guardtrain", "report", "lightning_logs", "--check", check=False).returncode == 1

    for block in blocks[blocks.index(card) :]:
        after.follow(block)
    assert "guardtrain:" not in after.printed
    assert verdict.text in after.printed
    run_command("guardtrain", "report", "lightning_logs/version_1", "--check")


def test_guardtrain_run_guards_a_script_that_does_not_name_it():
    (script,) = (each.text for each in docs.blocks_of(docs.DOCS / "quick-start.md") if each.saved_as == "train.py")
    unguarded = script.replace("from guardtrain import MemoryGuard", "").replace("MemoryGuard()", "")
    assert "guardtrain" not in unguarded
    Path("train.py").write_text(unguarded)
    done = run_command("guardtrain", "run", "--", "python", "train.py")
    assert "model.codes" in done.stdout + done.stderr
