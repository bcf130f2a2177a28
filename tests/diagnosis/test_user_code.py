"""The user's code is named wherever it lives: in site-packages, in a zip, or in a notebook."""

import importlib
import json
import sys
import zipfile

import pytest
from jupyter_client.manager import start_new_kernel

from guardtrain.common.user_code import is_outside_libraries
from tests.processes import PATIENCE_SECONDS
from tests.training import diagnose, kinds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]

SOURCE = """\
from tests.training import Model, block

class Net(Model):
    capacity = None

    def on_train_batch_end(self, *args):
        self.kept.append(block(0.5))
        if self.capacity and len(self.kept) > self.capacity:
            self.kept.pop(0)
"""


@pytest.fixture(params=["site-packages", "team.zip"])
def installed(request, tmp_path, monkeypatch):
    home, files = tmp_path / request.param, {"team/__init__.py": "", "team/models.py": SOURCE}
    with zipfile.ZipFile(tmp_path / "team.zip", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        archive.extractall(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(home)
    yield importlib.import_module("team.models")
    del sys.modules["team"], sys.modules["team.models"]


def test_an_installed_package_gets_its_line(installed):
    guard = diagnose(installed.Net())
    (top,) = guard.diagnoses
    assert (top.holder, top.location, top.path) == (
        "model.kept",
        "models.py:7 in on_train_batch_end",
        installed.__file__,
    )
    assert "team/models.py:7" in guard.events[-1].message
    assert "self.kept.append(block(0.5))" in guard.events[-1].message


def test_a_package_in_site_packages_is_not_said_to_be_the_users_code(installed):
    is_said = "in an installed package: self.kept in Net" in diagnose(installed.Net()).events[-1].message
    assert is_said == ("site-packages" in installed.__file__)


def test_an_installed_packages_bound_is_seen(installed):
    (model := installed.Net()).capacity = 200
    assert kinds(diagnose(model, epoch=20)) == ["growth"]


@pytest.mark.long
def test_a_leak_in_a_real_jupyter_kernel_gets_its_cell_and_line(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(startup_timeout=PATIENCE_SECONDS)
    try:
        cells = ["from tests.training import diagnose", SOURCE, "guard = diagnose(Net())"]
        cells.append("import json; json.dump([guard.diagnoses[0].holder, guard.events[-1].message], open('out', 'w'))")
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=PATIENCE_SECONDS)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    holder, card = json.loads((tmp_path / "out").read_text())
    assert holder == "model.kept"
    assert "Cell In[2], line 7 in on_train_batch_end" in card
    assert "self.kept.append(block(0.5))" in card


def test_what_inductor_writes_into_a_chosen_cache_is_not_the_users(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/scratch/kernels")
    assert not is_outside_libraries("/scratch/kernels/ix/cixvhbqbn6.py")
    assert is_outside_libraries("/scratch/train.py")
