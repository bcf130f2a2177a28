"""What is missing skips a developer's test, and fails one in CI."""

import pytest

from tests.installed import need_library, need_module


@pytest.mark.parametrize("need", [need_library, need_module])
@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_what_is_missing_fails_only_where_it_is_required(need, required, outcome, monkeypatch):
    monkeypatch.setenv("REQUIRE_INSTALLED", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no_such_thing is not") as caught:
        need("no_such_thing")
    assert caught.type is outcome
