"""What a diagnosis finds: plain data, with no words."""

import fnmatch
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from guardtrain.policy.arrangement import NamedRung

RootKind = Literal["model", "data", "trainer", "component", "class", "global", "local", "library"]
Change = Literal["shape", "dtype", "identity", "length", "value", "cache"]

_PLAIN_KINDS = ("Tensor", "")
# Fabric's and torch.compile's wrappers pass attributes through, so nobody types these. DDP may lie within Fabric's.
_WRAPPERS = re.compile(r"\.(_forward_module(\.module)?|_original_module|_orig_mod)(?=\.)")
_THROUGH_A_LOADER = re.compile(r"^.*\.dataset_iter\b")
_MOST_HOPS, _FIRST_HOPS, _LAST_HOPS = 8, 3, 4


@dataclass(frozen=True)
class HolderPath:
    """The way to a holder.

    Attributes:
        root_kind: What the path starts from. A ``"component"`` is a callback, an optimizer or a logger.
        parts: The root's name, then a label for each hop: ``("model", ".outputs", '["loss"]')``.
        shortcut: If it leads through a library to something that the user wrote: the parts up to there, and its name.
    """

    root_kind: RootKind
    parts: tuple[str, ...]
    shortcut: tuple[int, str] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return "".join(self.parts)

    @property
    def short(self) -> str:
        """As a card shows it."""
        skipped, start = self.shortcut or (0, "")
        text = _THROUGH_A_LOADER.sub("iter(dataset)", _WRAPPERS.sub("", start + "".join(self.parts[skipped:])))
        hops = re.findall(r'(?:\["(?:\\.|[^"\\])*"\]|[^.])+', text)
        is_long = len(hops) > _MOST_HOPS and self.root_kind != "model"
        return f"{'.'.join(hops[:_FIRST_HOPS])}...{'.'.join(hops[-_LAST_HOPS:])}" if is_long else text

    @property
    def names(self) -> list[str]:
        """The names along it, without keys and indexes."""
        return [name for part in self.parts if not part.startswith("[") for name in part.split(".") if name]


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's code.

    Attributes:
        path: Its file's full path.
        location: As `Diagnosis.location` has it.
        title: As a card has it: with enough of the path to open it, or with its notebook cell.
    """

    path: str
    location: str
    title: str
    text: str


@dataclass(frozen=True)
class Recompiles:
    """Why dynamo keeps recompiling: what changes, and in which value."""

    change: Change
    value: str | None = None


@dataclass(frozen=True)
class GrowingPart:
    """A compiled part that was seen to recompile, or else to keep memory."""

    name: str
    recompiles: Recompiles | None = None


@dataclass(frozen=True)
class Cure:
    """The rung on which it grew, and where the model or its parts had to go."""

    leaky: NamedRung
    sound: tuple[NamedRung, ...]


@dataclass(frozen=True)
class Finding:
    """One thing that grows.

    Attributes:
        cause: A key of `causes.CAUSES`.
        rate: The gain a step, in the resource's unit.
        details: What the words for its cause depend on. The cause's own file says which there are.
        kind: The type that multiplies.
        line: The line that fills its holder or, with no holder, that makes what stays.
        bytes_per_step: The memory that its holder gains, where that is not `rate`.
        remaining_bound: How much more it can gain, if its holder is bounded.
        is_sample_cache: Whether that bound is one entry for each sample of a dataset.
        age: For how many steps its holder seems to have been filling.
        is_recountable: Whether a census can tell that it was given back, and that would make it harmless.
        is_in_children: Whether it grows in child processes, which have a curve of their own.
        may_be_compile: Whether only a trial in eager can clear compilation.
        cause_once_cleared: What its cause is, if such a trial does.
        may_be_kernel_cache: Whether a cache of kernels for each input shape would look the same for a while.
        parts: Where in compiled code it grows, if that could be measured.
        release: The key in `remedies.RELEASES` of what was shown to give it back.
    """

    cause: str
    rate: float
    details: Mapping[str, str | float | None] = field(default_factory=dict)
    path: HolderPath | None = None
    kind: str | None = None
    line: SourceLine | None = None
    bytes_per_step: float | None = None
    remaining_bound: float = math.inf
    is_sample_cache: bool = False
    age: float = math.inf
    is_never_harmless: bool = False
    is_recountable: bool = False
    is_in_children: bool = False
    may_be_compile: bool = False
    cause_once_cleared: str | None = None
    may_be_kernel_cache: bool = False
    recompiles: Recompiles | None = None
    parts: tuple[GrowingPart, ...] = ()
    cure: Cure | None = None
    release: str | None = None

    @property
    def holder(self) -> str | None:
        """As `Diagnosis.holder` has it."""
        if self.path is None:
            return self.kind
        return self._with_kind(self.path.short)

    def is_ignored(self, patterns: Iterable[str]) -> bool:
        """By its holder as a card shows it, or in full."""
        in_full = self._with_kind(_WRAPPERS.sub("", str(self.path))) if self.path else None
        return any(is_ignored(each, patterns) for each in (self.holder, in_full))

    def _with_kind(self, path: str) -> str:
        return f"{path} ({self.kind})" if self.kind and self.kind not in _PLAIN_KINDS else path


def is_ignored(holder: str | None, patterns: Iterable[str]) -> bool:
    """Whether a pattern names the holder, an object that it is inside, or the end of its path."""
    if holder is None:
        return False
    ends = [holder, *(holder[at + 1 :] for at, letter in enumerate(holder) if letter == ".")]
    # Brackets are far more often an index, as the card shows it, than a set of characters.
    forms = [form for each in patterns for form in (each, each.replace("[", "[[]"))]
    tails = ("", ".*", "[[]*", " (*)")
    return any(fnmatch.fnmatchcase(end, form + tail) for end in ends for form in forms for tail in tails)
