"""Patches come off in any order, and leave their owner as it was."""

import types
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.patching.patches import Patches


class Loop:
    def run(self):
        return ["usual"]


def add(name, usual):
    return [*usual(), name]


@given(st.lists(st.integers(0, 4), max_size=16), st.booleans())
def test_exactly_the_wrappers_that_are_on_are_called(toggled, has_own):
    loop, undoings = Loop(), {}
    if has_own:
        loop.run = lambda: ["usual"]
    before = dict(vars(loop))
    for name in toggled:
        if name in undoings:
            undo = undoings.pop(name)
            undo()
            undo()  # a second call does nothing
        else:
            undoings[name] = Patches().wrap(loop, "run", partial(add, name))
        assert loop.run() == ["usual", *undoings]
    for undo in undoings.values():
        undo()
    assert vars(loop) == before


def test_somebody_elses_patch_stays_and_no_longer_reaches_the_wrapper():
    loop = Loop()
    undo = Patches().wrap(loop, "run", partial(add, "guard"))
    loop.run = partial(add, "other", loop.run)
    assert loop.run() == ["usual", "guard", "other"]
    undo()
    assert loop.run() == ["usual", "other"]


@pytest.mark.parametrize("owner", [Loop(), Loop, types.ModuleType("home")], ids=["object", "class", "module"])
def test_all_patches_come_off_at_the_end_and_after_an_error(owner):
    before = dict(vars(owner))
    with pytest.raises(ZeroDivisionError), Patches() as patches:
        patches.replace(owner, "run", "first")
        patches.replace(owner, "run", "second")
        patches.on_removal(lambda: 1 / 0)
        patches.replace(owner, "reset", "new")
        assert (owner.run, owner.reset) == ("second", "new")
    assert dict(vars(owner)) == before


def test_a_value_that_somebody_else_has_set_since_stays():
    loop = Loop()
    with Patches() as patches:
        patches.replace(loop, "run", "guard")
        loop.run = "other"
    assert loop.run == "other"


def test_a_name_that_the_table_lacks_is_not_patched():
    loop = Loop()
    with pytest.raises(KeyError, match=r"'walk' is not listed.*table\.py"):
        Patches().replace(loop, "walk", None)
    assert vars(loop) == {}
