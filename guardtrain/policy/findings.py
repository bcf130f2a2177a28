"""What a diagnosis finds: plain data, with no words."""

import fnmatch
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from guardtrain.policy.arrangement import NamedRung

RootKind = Literal["model", "data", "trainer", "component", "class", "global", "local", "library"]
RecompileKind = Literal["shape", "dtype", "identity", "length", "value", "cache"]

_PLAIN_KINDS = ("Tensor", "")
# Fabric's and torch.compile's wrappers pass attributes through, so nobody types these. DDP may lie within Fabric's.
_WRAPPERS = re.compile(r"\.(_forward_module(\.module)?|_original_module|_orig_mod)(?=\.)")
_THROUGH_A_LOADER = re.compile(r"^.*\.dataset_iter\b")
_HOP = re.compile(r'(?:\["(?:\\.|[^"\\])*"\]|[^.])+')  # a dot within a quoted key does not end a hop
_MOST_HOPS = 8  # a longer path would not fit on a card's line, so its middle is left out
_FIRST_HOPS = 3  # the hops that are shown before the gap
_LAST_HOPS = 4  # the hops that are shown after the gap


@dataclass(frozen=True)
class HolderPath:
    """The way from a root to a holder, which is an object that holds more and more.

    Attributes:
        root_kind: What the path starts from. A ``"component"`` is a callback, an optimizer or a logger.
        parts: The root's name, then a label for each hop: ``("model", ".outputs", '["loss"]')``.
        shortcut: If the path leads through a library to an object that the user wrote, the number of labels up to
            that object, and the object's name.
    """

    root_kind: RootKind
    parts: tuple[str, ...]
    shortcut: tuple[int, str] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return "".join(self.parts)

    @property
    def short(self) -> str:
        """The path as a card shows it: without wrappers, and shortened if it is long."""
        skipped, start = self.shortcut or (0, "")
        text = _WRAPPERS.sub("", start + "".join(self.parts[skipped:]))
        text = _THROUGH_A_LOADER.sub("iter(dataset)", text)
        hops = _HOP.findall(text)
        if len(hops) <= _MOST_HOPS or self.root_kind == "model":
            return text
        return f"{'.'.join(hops[:_FIRST_HOPS])}...{'.'.join(hops[-_LAST_HOPS:])}"

    @property
    def names(self) -> list[str]:
        """The names along the path, without keys and indexes."""
        return [name for hop in self.parts if not hop.startswith("[") for name in hop.split(".") if name]


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's code.

    Attributes:
        path: The full path of the line's file.
        location: The file's name, the line's number and its function, for `Diagnosis.location`.
        title: The place as a card shows it: with enough of the path to open the file, or with the notebook's cell.
        text: The code on the line.
    """

    path: str
    location: str
    title: str
    text: str

    @property
    def with_text(self) -> str:
        """The place over the code, as a card shows them."""
        return f"{self.title}\n{self.text}".strip()


@dataclass(frozen=True)
class Recompiles:
    """The reason why dynamo keeps recompiling: what changes, and in which value."""

    change: RecompileKind
    value: str | None = None


@dataclass(frozen=True)
class GrowingPart:
    """A compiled part that was seen to recompile, or else to keep memory."""

    name: str
    recompiles: Recompiles | None = None


@dataclass(frozen=True)
class Cure:
    """The rung on which memory grew, and the rungs of the model or its parts on which it stopped."""

    leaky: NamedRung
    sound: tuple[NamedRung, ...]


@dataclass(frozen=True)
class Finding:
    """One thing that grows.

    Attributes:
        cause: A key of `guardtrain.diagnosis.advice.CAUSES`.
        rate: The gain a step, in the resource's unit.
        details: What the words for the cause depend on. The cause's function in `CAUSES` lists the keys.
        path: The way to the holder, if one was found.
        kind: The type that multiplies.
        line: The line that fills its holder or, with no holder, that makes what stays.
        bytes_per_step: The memory that its holder gains, where that is not `rate`.
        remaining_bound: How much more it can gain, if its holder is bounded.
        is_sample_cache: Whether the bound is one entry for each sample of a dataset.
        age: For how many steps its holder seems to have been filling.
        is_never_harmless: Whether it is a leak even before it has outlived an epoch, as a chain of graphs is.
        is_endless: Whether it is known to have no bound, so that there is no point in waiting for it to level off.
        is_trained: Whether its holder is a parameter that an optimizer trains.
        is_recountable: Whether a census can tell that it was given back, and that would make it harmless.
        is_gathered: Whether the end of the epoch or the stage is presumed to empty its holder, or to hand it over.
        is_in_children: Whether it grows in child processes, which have a curve of their own.
        may_be_compile: Whether it is inside compiled code, or may be, so that a lower rung may end it.
        needs_proof: Whether it stays a suspect only if it is measured inside compiled code.
        cause_once_cleared: The cause that it gets if compilation is cleared.
        may_be_kernel_cache: Whether a cache of kernels for each input shape would look the same for a while.
        recompiles: The reason why dynamo keeps recompiling, if it does.
        parts: The compiled parts in which it grows, if that could be measured.
        cure: The change of rung that ended it.
        release: The key in `remedies.release.RELEASES` of what was shown to give it back.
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
    is_endless: bool = False
    is_trained: bool = False
    is_recountable: bool = False
    is_gathered: bool = False
    is_in_children: bool = False
    may_be_compile: bool = False
    needs_proof: bool = False
    cause_once_cleared: str | None = None
    may_be_kernel_cache: bool = False
    recompiles: Recompiles | None = None
    parts: tuple[GrowingPart, ...] = ()
    cure: Cure | None = None
    release: str | None = None

    @property
    def holder(self) -> str | None:
        """The text of `Diagnosis.holder`: the short path, with the type that multiplies."""
        if self.path is None:
            return self.kind
        return self._with_kind(self.path.short)

    def inside_compiled_code(self) -> "Finding":
        """Return this finding once it has been measured inside compilations or compiled calls."""
        return replace(
            self,
            cause="compile",
            cause_once_cleared=self.cause_once_cleared or self.cause,
            needs_proof=False,
            may_be_kernel_cache=False,
            is_gathered=False,
        )

    def cleared(self, *, ruled_out: str) -> "Finding":
        """Return this finding once compilation has been shown not to be its cause.

        Args:
            ruled_out: What was shown, for the words of an unknown cause.
        """
        cause = self.cause_once_cleared or self.cause
        if cause == "unknown":
            return Finding(cause, self.rate, {"ruled_out": ruled_out}, may_be_kernel_cache=self.may_be_kernel_cache)
        return replace(self, cause=cause, cause_once_cleared=None, may_be_compile=False, needs_proof=False)

    def is_ignored(self, patterns: Iterable[str]) -> bool:
        """Tell whether a pattern names the holder, either as a card shows it or by its full path."""
        in_full = self._with_kind(_WRAPPERS.sub("", str(self.path))) if self.path else None
        return is_ignored(self.holder, patterns) or is_ignored(in_full, patterns)

    def _with_kind(self, path: str) -> str:
        return f"{path} ({self.kind})" if self.kind and self.kind not in _PLAIN_KINDS else path


def is_ignored(holder: str | None, patterns: Iterable[str]) -> bool:
    """Tell whether a pattern names the holder, an object that it is inside, or the end of its path."""
    if holder is None:
        return False
    ends = [holder, *(holder[at + 1 :] for at, letter in enumerate(holder) if letter == ".")]
    # Brackets are far more often an index, as the card shows it, than a set of characters.
    forms = [form for pattern in patterns for form in (pattern, pattern.replace("[", "[[]"))]
    tails = ("", ".*", "[[]*", " (*)")
    return any(fnmatch.fnmatchcase(end, form + tail) for end in ends for form in forms for tail in tails)
