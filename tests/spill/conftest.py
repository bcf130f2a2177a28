import pytest

from guardtrain.spill import addresses
from tests.training import ROOT


@pytest.fixture(autouse=True)
def without_the_other_tests_code(monkeypatch):
    """Some of it takes addresses, so it would depend on what was collected whether small buffers may move."""
    user_files = addresses.user_files

    def outside_the_project():
        return {path: names for path, names in user_files().items() if not path.startswith(str(ROOT))}

    monkeypatch.setattr(addresses, "user_files", outside_the_project)
