"""Which job a fit belongs to. That is given, by a name or by `guardtrain run`, and never guessed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from guardtrain.common.job_names import new_name
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.resume.ledger import FitReport, Ledger, ProcessLedger
from guardtrain.resume.records import FitRecord, SlurmStart

_process_ledgers: dict[tuple[str, str | None], ProcessLedger] = {}


class JobRefused(RuntimeError):
    """The guard does not let a fit run, since its result would be wrong, or it would damage another job."""


class NameUnavailable(JobRefused):
    """Another live job has this job's name, or it cannot be told whether one has."""


@dataclass(frozen=True)
class Supervised:
    """What a fit knows of the `guardtrain run` that it is under.

    Attributes:
        run: A name for this one run of the command, which is the job's too unless that has its own.
        process: The process of `guardtrain run`, which keeps the job's name claimed between attempts.
        earlier_fits: Those of the earlier attempts, oldest first.
        slurm: Gives the start of the batch script that it is in, if it is in one.
    """

    run: str
    process: ProcessIdentity
    earlier_fits: Sequence[FitReport] = ()
    slurm: Callable[[], SlurmStart | None] = lambda: None


@dataclass(frozen=True)
class Job:
    """The job that a fit belongs to.

    Attributes:
        folder: Where the guard keeps its files.
        given_name: The lasting name that the user has given to it, if any.
        takes_same_start: Whether it carries on any unnamed job's fit that started exactly as its own does.
    """

    folder: str
    ledger: Ledger
    given_name: str | None = None
    takes_same_start: bool = False
    supervised: Supervised | None = None
    _token: str = field(default_factory=new_name)

    @property
    def resumes(self) -> bool:
        return bool(self.given_name or self.takes_same_start or self.supervised)

    @property
    def holder(self) -> str:
        """The name under which it claims a job's name."""
        return self.supervised.run if self.supervised else self._token

    @property
    def name(self) -> str:
        return self.given_name or self.holder

    @property
    def folders(self) -> list[str]:
        """Where its records may be. A script may name its folder by the time of its start."""
        earlier = self.supervised.earlier_fits if self.supervised else ()
        by_real_path: dict[str, str] = {}  # A restart's folder may be a link to the first attempt's.
        for folder in [self.folder, *(fit.folder for fit in reversed(earlier) if fit.folder)]:
            by_real_path.setdefault(os.path.realpath(folder), folder)
        return list(by_real_path.values())

    def owns(self, record: FitRecord) -> bool:
        """Tell whether the record is known to be of this job."""
        if self.given_name is not None:
            return record.job == self.given_name
        if self.is_of_this_run(record):
            return not record.is_named
        return self.is_requeue_of(record) and record.slurm is not None and record.slurm.is_alone

    def is_of_this_run(self, record: FitRecord) -> bool:
        return self.supervised is not None and record.run == self.supervised.run

    def is_requeue_of(self, record: FitRecord) -> bool:
        """Tell whether an earlier start of this Slurm job wrote it, with the same command."""
        now = self.supervised.slurm() if self.supervised and not self.given_name and not record.is_named else None
        before = record.slurm
        return now is not None and before is not None and now.job == before.job and now.restarts > before.restarts


def process_ledger(folder: str, name: str | None) -> ProcessLedger:
    return _process_ledgers.setdefault((folder, name), ProcessLedger())
