"""Keeping a fit's record and its job's claim, from the choice of its checkpoint to its end."""

import contextlib
import enum
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NoReturn

from guardtrain.checkpoint import files, seal
from guardtrain.common import console
from guardtrain.common.file_tree import absolute, exists
from guardtrain.common.job_names import new_name
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.resume import records, refusals, source, state_files, words
from guardtrain.resume.choosing.chooser import Choice, Chooser
from guardtrain.resume.choosing.given import Given
from guardtrain.resume.choosing.matching import Start
from guardtrain.resume.claim import Claim, Heartbeat
from guardtrain.resume.identity import ChangedValue, Identity
from guardtrain.resume.job import Job
from guardtrain.resume.leftovers import remove_checkpoints, remove_leftovers
from guardtrain.resume.records import FitRecord, Sealed
from guardtrain.resume.refusals import JobRefused, NameUnavailable
from guardtrain.sensing.limits import is_address_space_limited

_USERS_CHECKPOINTS_LISTED = 8  # a resume needs only the newest that is intact, and `save_top_k=-1` keeps them all


class Kinship(enum.Enum):
    """The reason for which a start is taken for the same job as the one before."""

    SAME_RUN = enum.auto()
    SAME_START = enum.auto()
    SAME_NAME = enum.auto()
    EDITED = enum.auto()


class RecordKeeper:
    """Keeps one fit's record in its job's folder. Rank 0 writes it, and another rank adds only what it saves alone.

    Attributes:
        choice: How the fit starts, once that is known. It is the same on every rank.
        changes: What differs from the start that the fit resumes.
        overruled: The changed settings of the optimizers, whose earlier values the checkpoint brings back.
        is_retry: Whether the script gives the fit the very model of the fit that it resumes.
    """

    def __init__(self, job: Job, *, is_rank_zero: bool, has_other_ranks: bool = False, is_retry: bool = False) -> None:
        self.job = job
        self.choice: Choice | None = None
        self.changes: list[ChangedValue] = []
        self.overruled: list[ChangedValue] = []
        self.is_retry = is_retry
        self._is_rank_zero = is_rank_zero
        self._has_other_ranks = has_other_ranks
        self._record: FitRecord | None = None
        self._is_written = False
        self._claims: dict[str, Claim] = {}
        self._heartbeat: Heartbeat | None = None
        self._writing = threading.Lock()  # Lightning may save the user's checkpoints on a thread

    # The start

    def chooser(self, identity: Identity, given: Given | None) -> Chooser:
        """Return a chooser for a fit that starts like this. This keeper holds the claims that it makes."""
        run = self.job.supervised.run if self.job.supervised else None
        start = Start(identity, self.job.ledger.earlier(), _process_name(os.getpid()), run)
        return Chooser(self.job, start, given, self._claim)

    def follow(self, choice: Choice) -> None:
        """Take the choice that rank 0 has made."""
        self.choice = choice
        record = choice.record
        self._record = record
        if record.identity is None:
            return
        if self._is_rank_zero:
            self.tell(
                job=record.job,
                given_name=self.job.given_name,
                folder=absolute(self.job.folder),
                values=record.identity.values,
                variables=record.identity.variables,
            )
        before = choice.earlier.identity if choice.earlier else None
        if choice.is_resume and before is not None:
            self.changes = [*record.identity.changed_values(before), *before.edited_files()]

    def note_optimizers(self, settings: Mapping[str, str]) -> None:
        """Add the optimizers' settings, as the script has made them.

        Raises:
            JobRefused: If they have changed within one `guardtrain run`.
        """
        record = self._record
        choice = self.choice
        if record is None or record.identity is None or choice is None:
            return
        identity = replace(record.identity, optimizers=settings)
        self._record = replace(record, identity=identity)
        if choice.is_resume and choice.earlier and choice.earlier.identity:
            self.overruled = identity.changed_optimizers(choice.earlier.identity)
            if self.overruled and self._is_rank_zero and self.job.is_of_this_run(choice.earlier):
                refusal = JobRefused(refusals.other_settings(self.overruled))
                self.note_refusal(refusal)
                raise refusal

    def note_refusal(self, refusal: JobRefused) -> None:
        """Tell `guardtrain run` of a refusal that comes before the fit has begun."""
        if self._is_rank_zero:
            fit = self._record.name if self._record else new_name()
            self.job.ledger.tell(fit, refusal=str(refusal), is_name_unavailable=isinstance(refusal, NameUnavailable))

    def refuse(self, reason: str) -> NoReturn:
        """End the job, on any rank and at any time. `guardtrain run` hears of it even if the script catches it."""
        reason = self.with_checkpoint(reason)
        self.tell(refusal=reason)
        refusal = JobRefused(reason)
        console.end_without_traceback(refusal, reason)
        raise refusal

    def with_checkpoint(self, refusal: str) -> str:
        """Add the path of the chosen checkpoint to a refusal whose advice needs it."""
        return refusals.with_checkpoint(refusal, self.choice.path if self.choice else None)

    @contextlib.contextmanager
    def loading(self, path: str | None) -> Iterator[None]:
        """Enclose the load of the checkpoint that the guard has chosen. If that fails, say what has changed since."""
        try:
            yield
        except JobRefused:
            raise
        except Exception:
            if path and self.choice is not None and self._is_rank_zero:
                console.show(words.not_loadable(path, self.choice.record, self.changes), logging.WARNING)
            raise

    @property
    def kinship(self) -> Kinship:
        """The way in which this start is related to the one whose state it restores."""
        choice = self.choice
        assert choice is not None and choice.earlier is not None
        if choice.record.start is not None and choice.origin is None:
            return Kinship.EDITED  # it cannot begin from the same checkpoint again
        if self.job.is_of_this_run(choice.earlier):
            return Kinship.SAME_RUN
        labels = choice.record.identity.labels if choice.record.identity else ()
        if self.overruled or any(change.name not in labels for change in self.changes):
            return Kinship.EDITED
        if self.is_retry:
            return Kinship.SAME_START  # under which a number of the model's gets its first value
        return Kinship.SAME_NAME if self.job.owns(choice.earlier) or self.changes else Kinship.SAME_START

    @property
    def had_finished(self) -> bool:
        """Tell whether the fit had come to its end in an earlier attempt."""
        return self.choice is not None and state_files.is_finished(self.choice.path or "")

    def begin(self, *, log_job: str, first_step: int, config: Sealed | None = None) -> None:
        """Note that training starts. Only a job that resumes has a record before its first save."""
        if self._record is None:
            return
        self._record = replace(self._record, log_job=log_job, config=config)
        if self._is_rank_zero:
            self.tell(first_step=first_step, config=config, has_resumed=bool(self._record.checkpoints))
            if self.job.resumes:
                self._write(self._record)

    # Checkpoints

    @property
    def guards_checkpoints(self) -> list[str]:
        """The guard's own checkpoints of this fit that may still be there, in the order in which to prune them."""
        checkpoints = self._record.checkpoints if self._record else ()
        return [saved.path for saved in checkpoints if files.is_guards(saved.path)]

    @property
    def has_checkpoints(self) -> bool:
        return self._record is not None and bool(self._record.checkpoints)

    def check_claim(self) -> None:
        """Raise `NameUnavailable` if the job's name has been taken from it. Call it before a save."""
        if self._has_lost_its_name() and self._record is not None:
            raise NameUnavailable(refusals.name_lost(self._record.job, self.job.folder))

    def note_checkpoint(self, path: str, step: int, *, is_sealed: bool = True) -> None:
        """List a checkpoint that this rank has just written."""
        saved = Sealed(absolute(path), step, seal.seal_of(path) if is_sealed else None)
        with self._writing:
            if self._record is not None:
                checkpoints = _with_newest(self._stored().checkpoints, saved)
                self._write(replace(self._record, checkpoints=checkpoints))
                self.tell(saved_step=step)

    def state_path(self, checkpoint: str, step: int, rank: int) -> str:
        """Name that rank's state file for a checkpoint of this fit."""
        assert self._record is not None
        return state_files.path_of(self.job.folder, self._record.name, checkpoint, step, rank)

    def state_to_load(self, rank: int) -> str | None:
        """Return that rank's state file for the checkpoint that was chosen, if it is there."""
        assert self.choice is not None
        record = self.choice.record
        chosen = record.checkpoints[-1]
        return state_files.find(self.job.folders, record.name, chosen.path, chosen.step, rank)

    def note_state(self, step: int, flaw: str | None) -> None:
        """Note that this rank has written a state file, or why it could not."""
        if flaw is not None:
            self.tell(flaw=flaw, flawed_step=step)
        elif self._is_rank_zero:
            self.tell(exact_step=step)

    def tell(self, **facts: object) -> None:
        """Note fields of the fit's `FitReport` in the ledger."""
        if self._record is not None:
            self.job.ledger.tell(self._record.name, **facts)

    # The end

    def finish(self) -> None:
        """Remove what the guard has kept of a fit that has finished, but for its end, which a restart would need."""
        choice = self.choice
        if choice is None or not self._is_rank_zero:
            return
        self.tell(is_finished=True)
        may_have_files = self._is_written or choice.earlier is not None or self._has_other_ranks
        if not may_have_files or self._has_lost_its_name():
            return
        record = self._stored()
        if self._has_restorable_end(record):
            self._write(replace(record, checkpoints=record.checkpoints[-1:]))
            remove_checkpoints(record, self.job.folders, keep=choice.users_file)
            self.tell(is_restorable=True)
        else:
            remove_leftovers(record, self.job.folders, keep=choice.users_file)

    def give_up(self) -> None:
        """Remove the record of a fit that has failed with nothing to resume from."""
        if not self._is_rank_zero or not self._is_written or self._has_lost_its_name():
            return
        record = self._stored()
        has_earlier = self.choice is not None and self.choice.earlier is not None
        if not record.checkpoints and record.config is None and not has_earlier:
            remove_leftovers(record, [self.job.folder])

    def release(self) -> None:
        """Let another start have the job's name. Under `guardtrain run`, that keeps it until the job's end."""
        if self._heartbeat is not None:
            self._heartbeat.stop()
            self._heartbeat = None
        while self._claims:
            name, claim = self._claims.popitem()
            if self.job.supervised is None or self._record is None or name != self._record.job:
                claim.release()

    def _has_restorable_end(self, record: FitRecord) -> bool:
        """Tell whether a restart within this `guardtrain run` could restore the fit as it has finished."""
        if self.job.supervised is None or not record.checkpoints:
            return False
        last = record.checkpoints[-1]
        if not state_files.is_finished(last.path):
            return False
        return not state_files.flaw_of(self.job.folders, record.name, last.path, last.step)

    def _claim(self, name: str) -> bool:
        if name in self._claims:
            return True
        supervised = self.job.supervised
        claim = Claim(self.job.folder, name, self.job.holder)
        processes = [ProcessIdentity.this_process(pulses=True)]
        if supervised is not None:
            processes.append(supervised.process)
        if not claim.take(processes):
            return False
        self._claims[name] = claim
        # `guardtrain run` renews its job's claims. Under `ulimit -v`, a thread would take much of the room.
        if supervised is None and self._heartbeat is None and not is_address_space_limited():
            self._heartbeat = Heartbeat(self._renew_claims)
        return True

    def _renew_claims(self) -> None:
        for claim in list(self._claims.values()):
            claim.renew()

    def _has_lost_its_name(self) -> bool:
        claim = self._claims.get(self._record.job) if self._record else None
        return claim is not None and claim.is_lost()

    def _stored(self) -> FitRecord:
        """Return the record with the checkpoints that any rank has listed."""
        assert self._record is not None
        has_been_written = self._is_written or not self._is_rank_zero or not self.job.resumes
        stored = records.read(self.job.folder, self._record.name) if has_been_written else None
        return replace(self._record, checkpoints=stored.checkpoints) if stored else self._record

    def _write(self, record: FitRecord) -> None:
        assert record.identity is not None and self.choice is not None
        job = self.job
        identity = replace(record.identity, source=source.imported_files(record.identity.source))
        slurm = job.supervised.slurm() if job.supervised else None
        self._record = replace(record, identity=identity, slurm=slurm)
        if self._is_rank_zero:
            self._claim(record.job)
        records.write(job.folder, self._record)
        if identity.source != record.identity.source:
            self.tell(source=source.by_absolute_path(identity.source))
        earlier_folder = self.choice.earlier_folder or job.folder
        if not self._is_written and os.path.realpath(earlier_folder) != os.path.realpath(job.folder):
            records.remove(earlier_folder, record.name)
        self._is_written = True


def _with_newest(checkpoints: tuple[Sealed, ...], newest: Sealed) -> tuple[Sealed, ...]:
    """List the newest checkpoint last. Forget the guard's that have been pruned, and all but the user's latest."""
    earlier = [saved for saved in checkpoints if saved.path != newest.path]
    users = [saved for saved in earlier if not files.is_guards(saved.path)][1 - _USERS_CHECKPOINTS_LISTED :]
    kept = (saved for saved in earlier if saved in users or (files.is_guards(saved.path) and exists(saved.path)))
    return (*kept, newest)


@cache
def _process_name(pid: int) -> str:
    """Name this process. The id is an argument since a fork inherits the cache."""
    return new_name()
