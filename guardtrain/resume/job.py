"""Which job a fit belongs to. That is given, by a name or by `guardtrain run`, and never guessed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from guardtrain.common.job_names import new_name
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.resume import refusals, source
from guardtrain.resume.ledger import FitLedger, FitReport, ProcessLedger
from guardtrain.resume.records import FitRecord, SlurmStart
from guardtrain.resume.refusals import JobRefused

_process_ledgers: dict[tuple[str, str | None], ProcessLedger] = {}


@dataclass(frozen=True)
class Supervised:
    """What a fit knows of the `guardtrain run` that it is under.

    Attributes:
        run: A name for this one run of the command, which is the job's too unless that has its own.
        process: The process of `guardtrain run`, which keeps the job's name claimed between attempts.
        earlier_fits: The fits of the earlier attempts, oldest first.
        slurm: Returns the start of the batch script that the run is in, or None outside Slurm.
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
        given_name: The lasting name that the user has given to the job, if any.
        takes_same_start: Whether the job resumes any unnamed job's fit that started exactly as its own does.
    """

    folder: str
    ledger: FitLedger
    given_name: str | None = None
    takes_same_start: bool = False
    supervised: Supervised | None = None
    _token: str = field(default_factory=new_name)

    @property
    def resumes(self) -> bool:
        """Tell whether the job's fits are resumed when it is started again."""
        return bool(self.given_name or self.takes_same_start or self.supervised)

    @property
    def holder(self) -> str:
        """The name under which this start claims a job's name."""
        return self.supervised.run if self.supervised else self._token

    @property
    def name(self) -> str:
        return self.given_name or self.holder

    @property
    def earlier_fits(self) -> Sequence[FitReport]:
        """The fits of the earlier attempts of its `guardtrain run`, oldest first."""
        return self.supervised.earlier_fits if self.supervised else ()

    @property
    def folders(self) -> list[str]:
        """The folders that may have the job's records. A script may name its folder by the time of its start."""
        by_real_path: dict[str, str] = {}  # A restart's folder may be a link to the first attempt's.
        for folder in [self.folder, *(fit.folder for fit in reversed(self.earlier_fits) if fit.folder)]:
            by_real_path.setdefault(os.path.realpath(folder), folder)
        return list(by_real_path.values())

    def refuse_edited_source(self) -> None:
        """Raise `JobRefused` if a source file has been edited since an earlier attempt ran it."""
        edited = [name for fit in self.earlier_fits for name in source.edited(fit.source)]
        if edited:
            raise JobRefused(refusals.edited_source(edited))

    def owns(self, record: FitRecord) -> bool:
        """Tell whether the record is known to be of this job."""
        if self.given_name is not None:
            return record.job == self.given_name
        if self.is_of_this_run(record):
            return not record.is_named
        return self.is_requeue_of(record) and record.slurm is not None and record.slurm.is_alone

    def is_of_this_run(self, record: FitRecord) -> bool:
        """Tell whether an attempt of this same `guardtrain run` wrote the record."""
        return self.supervised is not None and record.run == self.supervised.run

    def is_requeue_of(self, record: FitRecord) -> bool:
        """Tell whether an earlier start of this Slurm job wrote the record, with the same command."""
        if self.supervised is None or self.given_name or record.is_named:
            return False
        now = self.supervised.slurm()
        before = record.slurm
        return now is not None and before is not None and now.job == before.job and now.restarts > before.restarts


def process_ledger(folder: str, name: str | None) -> ProcessLedger:
    """Return the ledger in which this process counts the fits of one job."""
    return _process_ledgers.setdefault((folder, name), ProcessLedger())
