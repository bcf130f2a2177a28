"""Checking and changing memory while no other Python thread runs.

Python hands the GIL to another thread only between two bytecodes, or in a C function that gives it up. So the steps
here are all C functions that keep it, and they are strung together by `map`, `chain` and `any`, which are C too. One
call then runs them all, with no bytecode between. The collector has to be off meanwhile, since it runs finalizers.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, starmap
from operator import ne
from typing import Any

from guardtrain.spill.native import WORDS, index_of

_is_nothing = frozenset[bool]().__contains__  # a C function that is false of every result


class Transaction:
    """Steps that run later, in order, until one of them gives a true value. Checks come before changes."""

    __slots__ = ("steps",)

    def __init__(self) -> None:
        self.steps: list[Iterable[object]] = []

    def expect_words(self, words: Mapping[int, int]) -> None:
        """Go on only if these addresses have these words."""
        self.steps.append(map(ne, map(WORDS.__getitem__, list(map(index_of, words))), list(words.values())))

    def expect(self, result: object, function: Callable[..., Any], *arguments: object) -> None:
        """Call a C function, and go on only if it has that result."""
        self.steps.append(map(ne, starmap(function, [arguments]), [result]))

    def call(self, function: Callable[..., None], *arguments: object) -> None:
        """Call a C function that has no result."""
        self.steps.append(starmap(function, [arguments]))

    def write_words(self, words: Mapping[int, int]) -> None:
        """Write these words to these addresses."""
        self.steps.append(map(WORDS.__setitem__, list(map(index_of, words)), list(words.values())))

    def attempt(self, other: "Transaction") -> None:
        """Run another transaction as one step, and go on whatever becomes of it."""
        self.steps.append(filter(_is_nothing, starmap(any, [(chain.from_iterable(other.steps),)])))

    def as_callback(self) -> Callable[[object], object]:
        """Return a C function of one argument that runs the steps, as they are by then."""
        return partial(next, filter(None, chain.from_iterable(self.steps)))

    def run(self) -> None:
        """Run the steps."""
        any(chain.from_iterable(self.steps))
