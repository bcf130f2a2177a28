"""Seeing to it that a fit resumes from the right checkpoint, and from the same one on every rank."""

import contextlib
import logging
import os
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain.agreement.meetings import Meetings, first_of, wait_for
from guardtrain.agreement.store import JobStore, RanksApart
from guardtrain.callbacks import lightning_loading, lightning_saving
from guardtrain.callbacks.fit_identity import identity_of
from guardtrain.checkpoint import find
from guardtrain.faults import Faults, Part
from guardtrain.outputs import console
from guardtrain.resume import records
from guardtrain.resume.records import FitRecord
from guardtrain.supervisor.protocol import Supervision

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Choice(NamedTuple):
    """The fit's own record, and the checkpoint if the guard has picked it."""

    record: FitRecord
    path: str | None = None
    is_from_this_run: bool = False


class ResumeCheck:
    """One fit's, from its `setup` until it loads its checkpoint.

    Args:
        resumes: Whether it looks for its own interrupted self.
        run: The `guardtrain run` that it is under, if any.
        notices: For the session to give, once there is one.

    Attributes:
        choice: The same on every rank.
    """

    def __init__(
        self,
        trainer: "Trainer",
        folder: str,
        faults: Faults,
        notices: list[str],
        *,
        resumes: bool,
        run: Supervision | None,
    ) -> None:
        self._trainer, self._folder, self._faults, self._store = trainer, folder, faults, JobStore()
        self._notices, self._resumes, self._run = notices, resumes, run.name if run else None
        # A script may name its folder by the time of its start.
        self._folders = list(dict.fromkeys((folder, *(run.earlier_folders if run else ()))))
        self.choice: Choice | None = None
        self._meetings: Meetings | None = None
        if trainer.world_size > 1:
            self._faults.attempt(Part.RESUMING, self._join)
        self._unhook = lightning_loading.before_loading(trainer, self._choose)

    def close(self) -> None:
        self._unhook()
        self._store.close()

    def _join(self) -> None:
        """Already, since building a large model may take one rank much longer than another."""
        with contextlib.suppress(RanksApart):
            self._meetings = Meetings(self._store, self._trainer.global_rank, self._trainer.world_size)
            self._store.sign_of_life = self._meetings.sign_of_life

    def _choose(self, path: Any) -> tuple[Any, bool]:
        """Gives `path`, unless the guard has a later checkpoint and may use it.

        Raises:
            ValueError: On every rank, if they would begin at different steps.
        """
        with contextlib.closing(self):
            self.choice = choice = self._faults.attempt(Part.RESUMING, self._choice_of_rank_zero, path)
            later = choice.path if choice else None
            path = later or self._faults.attempt(Part.CHOOSING_CHECKPOINT, self._later_than_lightnings, path) or path
            difference = self._faults.attempt(Part.RESUMING, self._compare_ranks, path)
        if difference:
            raise ValueError(
                f"The ranks would resume from different steps: {difference}. Keep the checkpoints on storage that all "
                "nodes share, or copy the latest to each node. Then start again. No checkpoint has been changed."
            )
        return path, bool(choice and choice.is_from_this_run)

    def _choice_of_rank_zero(self, path: Any) -> Choice | None:
        """A fault in choosing must not keep rank 0 from the round."""
        choose = partial(self._faults.attempt, Part.CHOOSING_CHECKPOINT, self._own_choice, path)
        own = choose() if self._trainer.is_global_zero else None
        if self._meetings is not None:
            try:
                sent = own and [asdict(own.record), *own[1:]]
                heard = wait_for(self._meetings.hold_round("fit", sent, first_of))
                return Choice(records.record_from(heard[0]), *heard[1:]) if heard else None
            except RanksApart as apart:
                self._meetings = None
                self._note_apart(apart, path)
        return own or choose()

    def _own_choice(self, path: Any) -> Choice:
        identity, given = identity_of(self._trainer, self._folder), lightning_loading.given_checkpoint(self._trainer)
        fresh = Choice(FitRecord(identity, start=find.absolute(str(path)) if path else None, run=self._run))
        if not self._resumes:
            return fresh
        is_open, near_miss = given is None or given == "last", None
        found = [(record, folder) for folder in self._folders for record in records.interrupted(folder)]
        for record, folder in sorted(found, key=lambda each: each[0].identity != identity):
            is_same_run = self._run is not None and record.run == self._run
            if folder != self._folder and not is_same_run:
                continue
            differences = identity.differences(
                record.identity, is_restart=is_same_run and not record.is_of_this_process
            )
            if not differences and (is_open or is_same_run) and (latest := record.latest(folder)):
                if given == "last" and not is_same_run and _has_come_further(path, latest):
                    break
                folders = [*record.folders, *({folder} - {self._folder})]
                own = replace(fresh.record, name=record.name, start=record.start, folders=folders)
                return Choice(own, latest, is_same_run and latest != record.start)
            if len(differences) == 1 and differences != ["order"]:
                near_miss = near_miss or differences[0]
        if near_miss and not path and self._trainer.is_global_zero:
            text = f"an interrupted fit in {self._folder} differs in its {near_miss}, so this one starts anew."
            console.show(f"{text} To carry that one on, pass its checkpoint as ckpt_path.", logging.INFO)
        return fresh

    def _later_than_lightnings(self, path: Any) -> str | None:
        is_hpc = path and find.HPC_NAME.fullmatch(os.path.basename(path))
        if not is_hpc or lightning_loading.given_checkpoint(self._trainer) is not None:
            return None
        if later := find.later_of_the_same_job(str(path), self._folder):
            self._notices.append(f"resuming from {later}, which has come further than Lightning's {path}.")
        return later

    def _note_apart(self, apart: RanksApart, path: Any) -> None:
        if path:
            self._notices.append(f"the guard cannot check that all ranks resume from this step, since {apart}.")

    def _compare_ranks(self, path: Any) -> str | None:
        if self._meetings is None:
            return None
        step = None
        if path and not lightning_saving.loads_rank_zeros_path(self._trainer):
            with contextlib.suppress(Exception):  # Lightning is about to say what is wrong with it
                step = find.step_of(str(path))
        own = [self._trainer.global_rank, str(path) if path else None, step]
        try:
            difference = wait_for(self._meetings.hold_round("resume", own, _first_difference))
        except RanksApart as apart:
            self._note_apart(apart, path)
            return None
        self._store.sign_of_life = None
        with contextlib.suppress(RanksApart):
            wait_for(self._meetings.leave())
        return difference  # type: ignore[no-any-return]


def _has_come_further(path: Any, other: str) -> bool:
    return bool(path) and (find.step_of(str(path)) or 0) > (find.step_of(other) or 0)


def _first_difference(starts: list[Any]) -> str | None:
    def words(rank: int, path: str | None, step: int | None) -> str:
        where = "no checkpoint" if path is None else path if step is None else f"step {step:,} ({path})"
        return f"rank {rank} from {where}"

    known = [each for each in starts if each[2] is not None]
    for alike, key in ((starts, lambda each: each[1] is None), (known, lambda each: each[2])):
        if other := next((each for each in alike if key(each) != key(alike[0])), None):
            return f"{words(*alike[0])}, and {words(*other)}"
    return None
