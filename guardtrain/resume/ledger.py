"""The fits that one start of a job has begun. Their order is what tells them apart."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from guardtrain.resume.identity import Identity


class Earlier(NamedTuple):
    """The job's fits before this one: how many there were, and how those that are known had started."""

    number: int
    starts: list[Identity]


class FitLedger(Protocol):
    """Counts the fits of one start of a job, and takes notes on each."""

    def earlier(self) -> Earlier:
        """Describe the fits that have come before the one that is starting."""

    def tell(self, fit: str, **facts: object) -> None:
        """Note facts about the fit with that name. They are fields of a `FitReport`."""


@dataclass
class FitReport:
    """What is known of one fit in one start.

    Attributes:
        folder: Where the guard keeps its files.
        source: The digests of the user's source files, by absolute path.
        config: The path, step and seal of the config that LightningCLI has saved.
        has_outrun_signal: Whether SIGTERM came after its last step.
        first_step: The step that it began at, and `saved_step` the step of its latest checkpoint.
        exact_step: The step of its latest checkpoint that has the program's state.
        flaw, flawed_step: Why its latest checkpoint without that state has none, and its step.
        is_restorable: Whether it has finished, and a restart can restore its end.
        first_weights, saved_weights: Digests of a plain loop's weights, as it began and as it last saved.
        refusal: Why the guard did not let it run.
        is_name_unavailable: Whether that was because it could not claim its job's name.
    """

    name: str
    job: str = ""
    given_name: str | None = None
    folder: str = ""
    launch: int = 0
    values: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    source: Mapping[str, str] = field(default_factory=dict)
    config: tuple[str, int, str] | None = None
    has_resumed: bool = False
    first_step: int = 0
    saved_step: int = 0
    exact_step: int = 0
    flaw: str | None = None
    flawed_step: int = 0
    is_restorable: bool = False
    first_weights: str | None = None
    saved_weights: str | None = None
    is_finished: bool = False
    has_outrun_signal: bool = False
    refusal: str | None = None
    is_name_unavailable: bool = False

    @property
    def is_plain_loop(self) -> bool:
        return self.first_weights is not None


class SharedLedger:
    """Counts the fits of an attempt of `guardtrain run`, in a file to which each of its processes appends.

    Args:
        given_name: The name of the job whose fits are counted. A script may give each of its fits a name of its own.
        launch: How often a launcher within the attempt has started the script again.
    """

    def __init__(self, path: Path, given_name: str | None = None, launch: int = 0) -> None:
        self._path = path
        self._given_name = given_name
        self._launch = launch

    def earlier(self) -> Earlier:
        of_this_launch = (report for report in self.reports() if report.launch == self._launch)
        own = [report for report in of_this_launch if report.given_name == self._given_name]
        return Earlier(len(own), [Identity(report.values, variables=report.variables) for report in own])

    def tell(self, fit: str, **facts: object) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps({"name": fit, "launch": self._launch, **facts}).encode() + b"\n")

    def reports(self) -> list[FitReport]:
        """List the fits in the order in which they began."""
        facts: dict[str, dict[str, Any]] = {}
        for told in json_lines(self._path):
            facts.setdefault(told["name"], {}).update(told)
        return [FitReport(**fit) for fit in facts.values()]


class ProcessLedger:
    """Counts the fits of a script that runs by itself. Only finished ones count, so that one may be tried again."""

    def __init__(self) -> None:
        self._unfinished: dict[str, Identity] = {}
        self._finished: list[Identity] = []

    def earlier(self) -> Earlier:
        return Earlier(len(self._finished), list(self._finished))

    def tell(self, fit: str, **facts: Any) -> None:
        if "values" in facts:
            self._unfinished[fit] = Identity(facts["values"], variables=facts["variables"])
        if facts.get("is_finished") and fit in self._unfinished:
            self._finished.append(self._unfinished.pop(fit))


class SpawnedLedger(NamedTuple):
    """Counts the script's earlier processes, since a spawned rank has no memory of its earlier fits."""

    processes_before: int

    def earlier(self) -> Earlier:
        return Earlier(self.processes_before, [])

    def tell(self, fit: str, **facts: object) -> None:
        """Drop the facts, since this process ends with its fit."""


def json_lines(path: Path, *, skip: int = 0) -> Iterator[dict[str, Any]]:
    """Read a file that is still being appended to, and whose last line may be cut."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return map(json.loads, lines[skip:-1])
