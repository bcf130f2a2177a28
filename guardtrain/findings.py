"""What a diagnosis finds: plain data, with no words."""

import fnmatch
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

RootKind = Literal["model", "data", "trainer", "component", "class", "global", "local", "library"]
Change = Literal["shape", "dtype", "identity", "length", "value", "cache"]

_PLAIN_KINDS = ("Tensor", "")
# Fabric's and torch.compile's wrappers pass attributes through, so nobody types these. DDP may lie within Fabric's.
_WRAPPERS = re.compile(r"\.(_forward_module(\.module)?|_original_module|_orig_mod)(?=\.)")


@dataclass(frozen=True)
class HolderPath:
    """The way to a holder.

    Attributes:
        root_kind: What the path starts from. A ``"component"`` is a callback, an optimizer or a logger.
        parts: The root's name, then a label for each hop: ``("model", ".outputs", '["loss"]')``.
    """

    root_kind: RootKind
    parts: tuple[str, ...]

    def __str__(self) -> str:
        return "".join(self.parts)

    @property
    def names(self) -> list[str]:
        """The names along it, without keys and indexes."""
        return [name for part in self.parts if not part.startswith("[") for name in part.split(".") if name]


@dataclass(frozen=True)
class Recompiles:
    """Why dynamo keeps recompiling: what changes, and in which value."""

    change: Change
    value: str | None = None


@dataclass(frozen=True)
class Finding:
    """One thing that grows.

    Attributes:
        cause: A key of `causes.CAUSES`.
        rate: The gain a step, in the resource's unit.
        details: What the words for its cause depend on. The cause's own file says which there are.
        kind: The type that multiplies.
        is_kept_at: Whether `location` is where the holder is filled, and not where the memory is made.
        bytes_per_step: The memory that its holder gains, where that is not `rate`.
        remaining_bound: How much more it can gain, if its holder is bounded.
        age: For how many steps its holder seems to have been filling.
        is_recountable: Whether a census can tell that it was given back, and that would make it harmless.
        is_in_children: Whether it grows in child processes, which have a curve of their own.
        may_be_compile: Whether only a trial in eager can clear compilation.
        may_be_kernel_cache: Whether a cache of kernels for each input shape would look the same for a while.
        release: The key in `remedies.RELEASES` of what was shown to give it back.
    """

    cause: str
    rate: float
    details: Mapping[str, str | float | None] = field(default_factory=dict)
    path: HolderPath | None = None
    kind: str | None = None
    location: str | None = None
    is_kept_at: bool = False
    bytes_per_step: float | None = None
    remaining_bound: float = math.inf
    age: float = math.inf
    is_never_harmless: bool = False
    is_recountable: bool = False
    is_in_children: bool = False
    may_be_compile: bool = False
    may_be_kernel_cache: bool = False
    recompiles: Recompiles | None = None
    release: str | None = None

    @property
    def holder(self) -> str | None:
        """As `Diagnosis.holder` has it."""
        if self.path is None:
            return self.kind
        path = _WRAPPERS.sub("", str(self.path))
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
