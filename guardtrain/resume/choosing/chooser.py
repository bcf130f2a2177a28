"""Choosing the checkpoint that a fit starts from. One rank does it for all.

The fit resumes the first of these records that there is, and otherwise gets a new one:

1. its own, among those of its job, which is known by a name or by its `guardtrain run`;
2. that of an unnamed job which started exactly as this one does, under `resume=True` or after a Slurm requeue;
3. that of the fit which wrote the checkpoint that the script has passed, if that is the same experiment.

Within that record it takes the newest checkpoint that is intact and has no flaw, unless the script has passed another.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from guardtrain.checkpoint import seal
from guardtrain.common import console
from guardtrain.common.file_tree import exists
from guardtrain.common.job_names import new_name
from guardtrain.resume import records, refusals, state_files, words
from guardtrain.resume.choosing import matching
from guardtrain.resume.choosing.given import Given
from guardtrain.resume.choosing.matching import Start
from guardtrain.resume.claim import Claim
from guardtrain.resume.identity import COMMAND, ChangedValue
from guardtrain.resume.job import Job
from guardtrain.resume.records import FitRecord, Sealed
from guardtrain.resume.refusals import JobRefused, NameUnavailable


class _Found(NamedTuple):
    """A record, and the folder that has it."""

    record: FitRecord
    folder: str


@dataclass(frozen=True)
class Choice:
    """The record and the checkpoint with which a fit starts.

    Attributes:
        record: The fit's record, as this start will write it.
        earlier: The record that the fit resumes, if any, and `earlier_folder` where that is.
        path: The checkpoint to load in place of the one that was given, if any.
        is_trusted: Whether the file that it loads is intact, and has this job's seal.
        is_branch: Whether it was given a checkpoint of another unfinished fit, whose files it has to leave alone.
        users_file: The checkpoint that it was given, unless that is known to be its own job's. It outlasts the fit.
        passed_over: The job's newer checkpoints that are damaged, or have been changed.
        has_state: Whether the program's state is restored too, from the last of the record's checkpoints.
        origin: The checkpoint that such a fit first began from, if that is still as it was.
        flawed: The newest checkpoint from which no resume would be exact, and why.
        finished_fits: How many of the job's fits have finished, and are kept for a restart to pass through.
    """

    record: FitRecord
    earlier: FitRecord | None = None
    earlier_folder: str | None = None
    path: str | None = None
    is_trusted: bool = False
    is_branch: bool = False
    users_file: str | None = None
    passed_over: tuple[str, ...] = ()
    has_state: bool = False
    origin: str | None = None
    flawed: tuple[str, str] | None = None
    finished_fits: int = 0

    @property
    def is_resume(self) -> bool:
        """Tell whether the guard loads a checkpoint of the earlier record."""
        return bool(self.path or self.has_state)

    def as_plain_data(self) -> dict[str, Any]:
        earlier = self.earlier.as_plain_data() if self.earlier else None
        return {**vars(self), "record": self.record.as_plain_data(), "earlier": earlier}

    @staticmethod
    def from_plain_data(data: dict[str, Any]) -> "Choice":
        earlier = records.record_from(data["earlier"]) if data["earlier"] else None
        return Choice(**{**data, "record": records.record_from(data["record"]), "earlier": earlier})


class Chooser:
    """Finds the record that a starting fit resumes, and the checkpoint in it.

    Args:
        claim: Claims the name of a job for this one. It returns False if a live job has that name.
    """

    def __init__(self, job: Job, start: Start, given: Given | None, claim: Callable[[str], bool]) -> None:
        self._job = job
        self._start = start
        self._given = given
        self._claim = claim

    def note_optimizers(self, settings: Mapping[str, str]) -> None:
        """Add the optimizers' settings to the description of this start."""
        self._start = self._start._replace(identity=replace(self._start.identity, optimizers=settings))

    def needs_optimizers(self) -> bool:
        """Tell whether only the optimizers' settings can show that an interrupted fit started as this one does."""
        if self._job.given_name is not None:
            return False
        found = self._records()
        return self._own(found) is None and bool(self._same_starts(found))

    def choose(self) -> Choice:
        """Choose how the fit starts.

        Raises:
            JobRefused: If the job's name is in use, the job has changed within one `guardtrain run`, or each of the
                fit's checkpoints has a flaw.
        """
        try:
            return replace(self._choose(), finished_fits=self._count_finished_fits())
        except OSError as error:
            if self._job.given_name is None:
                raise
            # To start anew could overwrite the checkpoints of a job that has come far, or that still runs.
            raise NameUnavailable(refusals.folder_unusable(self._job.name, self._job.folder, error)) from error

    def _choose(self) -> Choice:
        job = self._job
        if job.given_name or job.supervised:
            self._claim_or_refuse(job.name)
        job.refuse_edited_source()
        found = self._records()
        if own := self._own(found):
            self._claim_or_refuse(own.record.job)
            self._refuse_other_settings(own.record)
            return self._resume(own)
        for same in self._same_starts(found):
            if self._claim(same.record.job):
                return self._resume(same)
        if writer := self._writer_of_given(found):
            if self._is_continuation_of(writer.record) and self._claim(writer.record.job):
                return self._resume(writer)
            return Choice(self._new_record(), is_branch=True)
        self._tell_of_others(found)
        return Choice(self._new_record())

    def _count_finished_fits(self) -> int:
        if self._job.supervised is None:
            return 0
        own = (record for record, _ in self._records() if self._job.owns(record) and record.checkpoints)
        return sum(state_files.is_finished(record.checkpoints[-1].path) for record in own)

    def _records(self) -> list[_Found]:
        """List the records that may matter, newest first."""
        job = self._job
        if not job.resumes and self._given is None:
            return []
        found = [_Found(record, folder) for folder in job.folders for record in records.records_in(folder)]
        kept = (entry for entry in found if entry.folder == job.folder or job.is_of_this_run(entry.record))
        return sorted(kept, key=lambda entry: -entry.record.written)

    def _own(self, found: list[_Found]) -> _Found | None:
        """Find this very fit's record among those of its job."""
        own = [entry for entry in found if self._job.owns(entry.record)]
        record = matching.own_record(self._start, [entry.record for entry in own])
        return next((entry for entry in own if entry.record is record), None)

    def _same_starts(self, found: list[_Found]) -> list[_Found]:
        """List the records of other jobs' fits that started exactly as this one does."""
        candidates = (entry for entry in found if self._may_take_if_same(entry.record))
        in_place = (entry for entry in candidates if entry.record.repeat == self._start.repeat)
        alike = (entry for entry in in_place if not self._differences(entry.record))
        return [entry for entry in alike if not matching.has_been_passed(self._start, entry.record)]

    def _writer_of_given(self, found: list[_Found]) -> _Found | None:
        """Find the record of the fit that wrote the checkpoint which the script has passed."""
        given = self._given
        if given is None:
            return None
        return next((entry for entry in found if given.was_written_by(entry.record)), None)

    def _may_take_if_same(self, record: FitRecord) -> bool:
        job = self._job
        if record.is_named or job.given_name or job.is_of_this_run(record):
            return False
        return job.takes_same_start or job.is_requeue_of(record)

    def _differences(self, record: FitRecord) -> list[ChangedValue]:
        differences = matching.differences(self._start, record)
        given = self._given
        if given is None:
            has_same_origin = record.start is None
        else:
            has_same_origin = self._leaves_the_choice(record) or given.place_in(record) is not None
        return differences if has_same_origin else [*differences, ChangedValue("ckpt_path")]

    def _is_continuation_of(self, record: FitRecord) -> bool:
        """Tell whether a fit that was given the record's checkpoint is that fit, perhaps with its leak mended."""
        if self._job.owns(record) or record.identity is None:
            return True
        if record.is_named or record.run is not None:
            return False
        return all(change.name == COMMAND for change in self._start.identity.changed_settings(record.identity))

    # The checkpoint

    def _resume(self, found: _Found) -> Choice:
        earlier = found.record
        record = replace(self._new_record(), name=earlier.name, job=earlier.job, log_job=earlier.log_job)
        choice = Choice(record, earlier, found.folder)
        is_own = self._job.owns(earlier)
        place = self._given.place_in(earlier) if self._given else None
        if self._given and not (is_own and place is not None):
            choice = replace(choice, users_file=self._given.sealed.path)
        is_restart = is_own and self._job.is_of_this_run(earlier)
        if is_restart or self._leaves_the_choice(earlier):
            return self._from_latest(choice, earlier)
        if place is not None:
            return self._from_given(choice, earlier, place)
        return choice  # it has been told to start from another checkpoint

    def _leaves_the_choice(self, record: FitRecord) -> bool:
        """Tell whether the script leaves it to the guard which of that fit's checkpoints to load."""
        given = self._given
        return self._job.resumes and (given is None or given.means_the_latest_of(record) or given.is_start_of(record))

    def _from_latest(self, choice: Choice, earlier: FitRecord) -> Choice:
        """Take the newest checkpoint that is intact and has no flaw."""
        existing = [saved for saved in earlier.checkpoints if exists(saved.path)]
        damaged: list[str] = []
        flaws: list[tuple[str, str]] = []
        usable = list(existing)
        while usable:
            if not _is_intact(usable[-1]):
                damaged.insert(0, usable[-1].path)
            elif flaw := self._flaw_of(earlier, usable[-1]):
                flaws.append((usable[-1].path, flaw))
            else:
                break
            usable.pop()
        if flaws and not usable:
            path, flaw = flaws[0]
            raise JobRefused(refusals.inexact(flaw, path))
        # The checkpoints that are passed over come first, so that they are the first to be pruned.
        record = replace(choice.record, checkpoints=(*existing[len(usable) :], *usable))
        choice = replace(choice, record=record, passed_over=tuple(damaged), flawed=flaws[0] if flaws else None)
        if not usable:
            return choice
        choice = replace(choice, record=replace(record, start=earlier.start), path=usable[-1].path)
        return choice if usable[-1].seal is None else _with_state(choice)

    def _from_given(self, choice: Choice, earlier: FitRecord, place: int) -> Choice:
        """Go back to the checkpoint that was given. Those after it no longer count."""
        given = earlier.checkpoints[place]
        record = replace(choice.record, checkpoints=earlier.checkpoints[: place + 1])
        # Whoever sends a folder can put a record in it, so a path alone makes no file trusted.
        is_trusted = self._job.resumes and given.seal is not None and _is_intact(given)
        if is_trusted and self._flaw_of(earlier, given) is None:
            return _with_state(replace(choice, record=replace(record, start=earlier.start)))
        return replace(choice, record=record, is_trusted=is_trusted)

    def _flaw_of(self, record: FitRecord, saved: Sealed) -> str | None:
        """Say why a resume from the checkpoint would not be exact, or return None."""
        if saved.seal is None:  # it is a plain loop's or an earlier release's, and never had a state file
            return None
        return state_files.flaw_of(self._job.folders, record.name, saved.path, saved.step)

    def _new_record(self) -> FitRecord:
        job = self._job
        start = self._start
        return FitRecord(
            name=new_name(),
            job=job.name,
            is_named=job.given_name is not None,
            order=start.order,
            repeat=start.repeat,
            identity=start.identity,
            start=self._given.sealed if self._given else None,
            run=start.run,
            process=start.process,
        )

    # Refusals and hints

    def _claim_or_refuse(self, name: str) -> None:
        if not self._claim(name):
            raise NameUnavailable(refusals.name_in_use(name, self._job.folder))

    def _refuse_other_settings(self, record: FitRecord) -> None:
        if not self._job.is_of_this_run(record) or record.identity is None:
            return
        if changed := self._start.identity.changed_settings(record.identity):
            raise JobRefused(refusals.other_settings(changed))

    def _tell_of_others(self, found: list[_Found]) -> None:
        """Say how to resume an interrupted fit that the user may have meant."""
        job = self._job
        start = self._start
        if not job.resumes or self._given or job.earlier_fits:
            return
        others = [record for record, _ in found if record.checkpoints and record.order == start.order]
        others = [record for record in others if not Claim(job.folder, record.job, "").seems_live()]
        if job.given_name and start.order == 0:
            is_unfinished = any(record.job == job.given_name for record, _ in found)
            describe = words.starts_anew if is_unfinished else words.new_job
            console.show(describe(job.given_name, job.folder), logging.INFO)
        elif job.takes_same_start and others:
            nearest = min(others, key=lambda record: len(self._differences(record)))
            console.show(words.other_start(nearest, job.folder, self._differences(nearest)), logging.INFO)
        elif job.supervised and not job.given_name:
            command = start.identity.values.get(COMMAND)
            same = next((record for record in others if record.identity is None or record.has_command(command)), None)
            if same is not None:
                console.show(words.left_alone(same, job.folder), logging.INFO)


def _with_state(choice: Choice) -> Choice:
    """Have the choice restore the program's state, after a start from the same checkpoint as the first time."""
    start = choice.record.start
    origin = None
    if start is not None and exists(start.path) and _has_its_seal(start):
        origin = start.path
    return replace(choice, is_trusted=True, has_state=True, origin=origin)


def _has_its_seal(saved: Sealed) -> bool:
    return saved.seal is None or seal.has_seal(saved.path, saved.seal)


def _is_intact(saved: Sealed) -> bool:
    return _has_its_seal(saved) and seal.is_undamaged(saved.path)
