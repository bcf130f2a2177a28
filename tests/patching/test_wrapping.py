"""Wrappers of a method come off in any order, and leave its owner as it was."""

from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from guardtrain.patching.wrapping import wrap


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
            undoings[name] = wrap(loop, "run", partial(add, name))
        assert loop.run() == ["usual", *undoings]
    for undo in undoings.values():
        undo()
    assert vars(loop) == before


def test_somebody_elses_patch_stays_and_no_longer_reaches_the_wrapper():
    loop = Loop()
    undo = wrap(loop, "run", partial(add, "guard"))
    loop.run = partial(add, "other", loop.run)
    assert loop.run() == ["usual", "guard", "other"]
    undo()
    assert loop.run() == ["usual", "other"]
