"""How a fit started, and what differs between two starts."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from guardtrain.resume import source

COMMAND = "the command"
_DIGEST_MARK = "#"
_MOST_LISTED = 6


class ChangedValue(NamedTuple):
    """One thing that differs between two starts. A value is None on the side that lacks it."""

    name: str
    before: str | None = None
    now: str | None = None

    def __str__(self) -> str:
        if any(value is None or value.startswith(_DIGEST_MARK) for value in (self.before, self.now)):
            return self.name
        return f"{self.name} ({self.before}, now {self.now})"


@dataclass(frozen=True)
class Identity:
    """A description of how a fit started. Text is stored only as a digest, since it may be a secret.

    Attributes:
        values: The command, the layers, the hyperparameters and the like, by name.
        labels: The names of the values that a script may well give anew on each start, such as text or the time.
        optimizers: The settings of the optimizers and schedulers, by name. A checkpoint overrules these.
        source: The digest of each of the user's source files, by its path from the script's folder.
        variables: Digests of the script's variables where it began the fit. They only tell its own fits apart.
    """

    values: Mapping[str, str] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    optimizers: Mapping[str, str] = field(default_factory=dict)
    source: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)

    def changed_values(self, before: "Identity") -> list[ChangedValue]:
        """List the values that differ from an earlier start's."""
        return _changes(before.values, self.values)

    def changed_settings(self, before: "Identity") -> list[ChangedValue]:
        """List the changed values that are no labels, and so make it another experiment."""
        labels = {*self.labels, *before.labels}
        return [change for change in self.changed_values(before) if change.name not in labels]

    def changed_optimizers(self, before: "Identity") -> list[ChangedValue]:
        """List the optimizers' changed settings, unless either start ended before it had its optimizers."""
        if not before.optimizers or not self.optimizers:
            return []
        return _changes(before.optimizers, self.optimizers)

    def edited_files(self) -> list[ChangedValue]:
        """List the source files that are no longer as this start had them."""
        return [ChangedValue(f"the source of {name}") for name in source.edited(self.source)]


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[ChangedValue]:
    names = dict.fromkeys([*now, *before])
    return [ChangedValue(name, before.get(name), now.get(name)) for name in names if before.get(name) != now.get(name)]


def in_words(listed: Iterable[ChangedValue]) -> str:
    """Name the first few changes, and count the others."""
    words = list(map(str, listed))
    shown = ", ".join(words[:_MOST_LISTED])
    if len(words) > _MOST_LISTED:
        return f"{shown} and {len(words) - _MOST_LISTED} more"
    return shown


def command_digest() -> str | None:
    """Digest the script's name, its arguments and its Slurm array task. Return None in a notebook."""
    if "ipykernel" in sys.modules or not sys.argv:  # a notebook's command has the kernel's own file
        return None
    script = sys.orig_argv if sys.argv[0] == "-c" else os.path.basename(sys.argv[0])
    # A launcher gives each rank its own number.
    arguments = [word for word in sys.argv[1:] if not word.startswith(("--local-rank=", "--local_rank="))]
    return hidden([script, arguments, os.environ.get("SLURM_ARRAY_TASK_ID")])


def hidden(value: object) -> str:
    """Return a digest that stands for plain data in an `Identity`."""
    return _DIGEST_MARK + hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
