"""What makes a fit resumable: its record, and its position in each checkpoint."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from guardtrain import torch_internals as internals
from guardtrain.checkpoint import find
from guardtrain.checkpoint.backend import CheckpointWriter
from guardtrain.common import console
from guardtrain.common.cards import Card
from guardtrain.common.endings import Ending, ending_of
from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import Message, describe_fault, notice
from guardtrain.engine.options import Options
from guardtrain.integrations.lightning import cli_config
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import position as lightning_position
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.integrations.lightning.internals import signals as lightning_signals
from guardtrain.integrations.lightning.internals import state as lightning_state
from guardtrain.integrations.lightning.resume import fit_identity
from guardtrain.integrations.lightning.resume.exact_fit import ExactFit
from guardtrain.integrations.lightning.resume.fit_data import FitData
from guardtrain.integrations.lightning.resume.position_restorer import PositionRestorer
from guardtrain.integrations.lightning.resume.restoring import Postponed
from guardtrain.integrations.lightning.resume.resuming import ResumeCheck
from guardtrain.ranks.gathering import gather
from guardtrain.resume import words
from guardtrain.resume.identity import Change, in_words
from guardtrain.resume.job import Job, JobRefused
from guardtrain.resume.journal import Journal
from guardtrain.resume.ledger import ProcessLedger
from guardtrain.resume.position.stored import Place, Position, as_plain_data, read_position, read_rank
from guardtrain.resume.signals import keep_sigterm_for_next_fit

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session

_ADDED_KEYS = ("fit", "position")  # to the guard's state


class ResumableFit:
    """Keeps one fit resumable, from its `setup` to its `teardown`.

    Args:
        begin_training: Opens the session of a fit that `is_yet_to_restore`, once that is done.

    Attributes:
        notices: Those from before there was a session.
        has_validated: Whether the validation run that is under way has come to its last hook.
    """

    def __init__(self, trainer: "Trainer", options: Options, begin_training: Callable[[], None]) -> None:
        self._placed_by_lightning = [
            each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None
        ]
        self._trainer, self._options = trainer, options
        folder = lightning.guards_folder(trainer, options.dirpath)
        is_a_test_run = getattr(trainer, "fast_dev_run", False)
        self.job = Job(folder, ProcessLedger()) if is_a_test_run else fit_identity.job_of_fit(trainer, options, folder)
        self._resumes = self.job.resumes
        self.notices: list[str] = []
        self.has_validated = False
        self._faults = Faults(self._tell_of_fault)
        self._told_faults: set[Feature] = set()
        self._session: Session | None = None
        self._journal = Journal(self.job, is_keeper=trainer.is_global_zero, has_other_ranks=trainer.world_size > 1)
        self._journal.is_retry = fit_identity.is_retry(trainer)
        self.data = FitData(trainer, self._faults, is_thorough=self._resumes)
        self._check = ResumeCheck(trainer, self._journal, self._faults, self.notices, self.data.unload)
        self._carry_on: PositionRestorer | None = None
        self._own_save: tuple[Place | None, bool] | None = None  # and whether this rank is alone in it
        self._unhook: Callable[[], None] | None = None
        self._begin_training = begin_training
        self._undo = [lightning_state.before_first_epoch(trainer, self._before_first_epoch)]
        self._exact: ExactFit | None = None
        if self._resumes:
            self._exact = ExactFit(trainer, self.data, self._journal, self._faults, self._tell)
            # Already, since Lightning starts the workers before `on_train_start`.
            self._undo.append(internals.shield_workers(lightning_signals.signals_of(trainer)))

    @property
    def name(self) -> str | None:
        """That of its record."""
        return self._journal.choice.record.name if self._journal.choice else None

    @property
    def log_job(self) -> str | None:
        choice = self._journal.choice
        return (choice.record.log_job or choice.record.name) if choice else None

    @property
    def saves_at_signals(self) -> bool:
        """Whether it can. The ranks ask each other after each step, so none may lack a guard."""
        return self._resumes and self._check.has_met_all_ranks

    @property
    def is_yet_to_restore(self) -> bool:
        """Whether its checkpoint is loaded only after the start hooks. Until then it has no session."""
        return self._check.postponed is not None

    def keep_users_folders(self, states: dict[str, Any]) -> None:
        """A restart has a new logger version. In that folder, a `ModelCheckpoint` would forget its best model."""
        for saver in self._placed_by_lightning if self._journal.choice and self._journal.choice.path else ():
            if isinstance(earlier := states.get(saver.state_key, {}).get("dirpath"), str):
                vars(saver)["dirpath"] = earlier

    def load(self, state: dict[str, Any]) -> dict[str, Any]:
        """Take the guard's state from the checkpoint that the fit resumes, and return the session's part of it."""
        is_exact = self._exact is not None and self._exact.restoring is not None
        if self._carry_on is None and "position" in state and not (is_exact or lightning_saving.is_tuning(None)):
            self._load_position(state)
        rest = {key: value for key, value in state.items() if key not in _ADDED_KEYS}
        choice = self._journal.choice
        if choice is None or not rest:
            return rest
        if choice.is_branch:  # or it would prune the other fit's checkpoints
            return {**rest, "job": choice.record.name, "saved": []}
        return {**rest, "saved": self._journal.guards_checkpoints} if choice.path or choice.has_state else rest

    def _load_position(self, state: dict[str, Any]) -> None:
        try:
            position = read_position(state["position"])
        except ValueError as error:
            self.notices.append(f"the checkpoint's position {error}, so the data starts again from its first batch.")
            return
        if position.is_guards or self._resumes:
            stops = self._resumes and self._options.stops
            parts = (self._trainer, self.data, position, self._faults, lambda: self._session)
            self._carry_on = PositionRestorer(*parts, stops_if_endless=stops)

    def _before_first_epoch(self) -> None:
        if self._exact is not None:
            postponed, self._check.postponed = self._check.postponed, None
            if postponed is None:
                self._exact.take_baseline()
            else:
                self._restore(self._exact, postponed)
            if self._session is not None and self._journal.choice is not None:
                self._exact.begin(self._session.rooms(), self._note_users_checkpoint)
        if self._carry_on is not None:
            self._carry_on.begin()

    def _restore(self, exact: ExactFit, checkpoint: Postponed) -> None:
        if self._carry_on is not None:  # that of the checkpoint which the fit first began from
            self._carry_on.close()
        position = exact.restore(checkpoint)
        parts = (self._trainer, self.data, position, self._faults, lambda: self._session)
        self._carry_on = PositionRestorer(*parts, restoring=exact.restoring)
        self._begin_training()

    def begin(self, session: "Session", writer: CheckpointWriter | None) -> None:
        """Call once the fit has a session."""
        trainer, journal = self._trainer, self._journal
        self._check.close()
        self._session = session
        self._unhook = lightning.before_each_validation(trainer, self._before_validation)
        config = cli_config.saved_config(trainer)
        self._keep_record(journal.begin, log_job=session.state()["job"], first_step=trainer.global_step, config=config)
        if self._exact is not None:
            self._exact.writer = writer

    def tell_of_resume(self) -> None:
        journal, session = self._journal, self._session
        choice = journal.choice
        if choice is None or session is None:
            return
        if choice.passed_over:
            text = words.passed_over(choice.passed_over, has_earlier=choice.path is not None)
            session.tell(notice(text, on_all_ranks=True))
        if choice.flawed:
            session.tell(notice(words.goes_back(*choice.flawed), on_all_ranks=True))
        restoring = self._exact.restoring if self._exact else None
        if self._carry_on and not restoring and self._trainer.is_global_zero:
            console.show(words.not_restored(str(self._trainer.ckpt_path)), logging.INFO)
        path = choice.record.checkpoints[-1].path if choice.has_state else choice.path
        if path is None:
            return
        step = self._carry_on.steps_done if self._carry_on else self._trainer.global_step
        no_position = "that checkpoint does not have the loader's position, so the data may start again"
        overruled = f"the checkpoint brings back the earlier {in_words(journal.overruled)}"
        rows = [
            ("From", path),
            ("Changed", in_words(_with_paths(journal.changes, restoring.accepted if restoring else []))),
            ("Dropped", in_words(_with_paths([], restoring.dropped if restoring else []))),
            ("Not used", overruled if journal.overruled else None),
            ("Data", None if self._carry_on else no_position),
        ]
        headline = f"carrying on this job's interrupted fit, at step {step:,}."
        if journal.had_finished:
            headline = f"this fit had finished at step {step:,}, so it is restored, and is not trained again."
        card = Card.of(headline, rows)
        level = logging.WARNING if journal.overruled else logging.INFO
        session.tell(Message("resume", card, level=level, checkpoint=path, on_all_ranks=True))

    def note_own_checkpoint(self, path: str) -> None:
        """List one of the guard's. For a fit that resumes, a checkpoint that cannot be listed has failed."""
        self._journal.check_claim()
        if self._resumes:
            self._journal.note_checkpoint(path, self._trainer.global_step)
        else:
            self._keep_record(self._journal.note_checkpoint, path, self._trainer.global_step)

    @contextlib.contextmanager
    def saving(self, path: str, *, alone: bool) -> Iterator[None]:
        """Around a save of the guard's own, which changes Lightning's counters while it lasts."""
        self._own_save = (self._faults.isolate(Feature.POSITION, self._place, has_validated=False), alone)
        try:
            with self._exact.saving(path) if self._exact else contextlib.nullcontext():
                yield
        finally:
            self._own_save = None

    def add_to(self, state: dict[str, Any]) -> None:
        """The guard's state in a checkpoint that is being saved."""
        if self._session is None or not (self._own_save or self._resumes) or lightning_saving.is_tuning(None):
            return
        if self.name is not None:
            state["fit"] = self.name
        if position := self._faults.isolate(Feature.POSITION, self._position, self._session):
            state["position"] = as_plain_data(position)

    def caveat(self) -> str | None:
        """What a resume from here would not restore."""
        if self._exact is not None:
            return self._exact.caveat()
        if self._loses_batches():
            return "the loader has moved past the batches of the unfinished step, so their gradients are lost"
        is_over = lightning.is_last_batch(self._trainer) and not lightning_position.is_step_unfinished(self._trainer)
        if is_over or (obstacle := self.data.obstacle) is None:
            return None
        return f"{obstacle}. For the rest of this epoch, the data will start again from its first batch"

    def stop_watching_validation(self) -> None:
        unhook, self._unhook = self._unhook, None
        if unhook is not None:
            unhook()

    def close(self) -> None:
        """Call when training ends, in whatever way."""
        self._check.close()
        self.data.close()
        if self._exact is not None:
            self._exact.close()
        if self._carry_on is not None:
            self._carry_on.close()
        self._session = self._carry_on = None

    def end(self, error: BaseException | None) -> None:
        """Call after the fit's last hook, or with the error that has ended it."""
        self.close()
        while self._undo:
            self._undo.pop()()
        if self._exact is not None:
            self._exact.end(error)
        if isinstance(error, JobRefused):
            console.end_without_traceback(error, str(error))
        has_finished = ending_of(error) is Ending.FINISHED
        if has_finished and self._resumes and self._trainer.received_sigterm:  # Lightning passes over so late a one
            keep_sigterm_for_next_fit()
            self._keep_record(self._journal.tell, has_outrun_signal=True)
        if has_finished or not self._journal.has_checkpoints:
            fit_identity.forget(self._trainer)
        self._keep_record(self._journal.finish if has_finished else self._journal.give_up)
        self._keep_record(self._journal.release)

    def _before_validation(self) -> None:
        self.has_validated = False
        self._faults.isolate(Feature.POSITION, self.data.note_validation)

    def _place(self, *, has_validated: bool) -> Place | None:
        if self._loses_batches() or not lightning.train_loaders(self._trainer):
            return None
        return lightning_position.place_now(self._trainer, has_validated=has_validated)

    def _loses_batches(self) -> bool:
        has_state = any(map(lightning.is_stateful, lightning.train_loaders(self._trainer)))
        return has_state and lightning_position.is_step_unfinished(self._trainer)

    def _position(self, session: "Session") -> Position | None:
        trainer = self._trainer
        place, alone = self._own_save or (self._place(has_validated=self.has_validated), False)
        own = None if place is None else self.data.position_at(place)
        rank, world_size = trainer.global_rank, trainer.world_size
        ranks = [own if at == rank else None for at in range(world_size)]
        if world_size > 1 and not alone and session.are_ranks_together:
            moment = [place.steps, place.next] if place else [lightning.current_step(trainer), None]
            gathered = gather("position", moment, own and as_plain_data(own), rank, world_size)
            ranks = [each and read_rank(each) for each in gathered]
        return None if place is None else Position(place, ranks, is_guards=self._own_save is not None)

    def _note_users_checkpoint(self, path: str) -> None:
        def note() -> None:
            step = find.step_of(path)
            if step is not None and find.guard_state_of(path).get("fit") == self.name:
                self._journal.note_checkpoint(path, step)

        self._keep_record(note)

    def _keep_record(self, action: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Try it even after an earlier fault, since the storage may be back."""
        self._faults.off.discard(Feature.RECORD)
        self._faults.isolate(Feature.RECORD, action, *arguments, **options)

    def _tell_of_fault(self, part: Feature, error: Exception) -> None:
        if part in self._told_faults:
            return
        self._told_faults.add(part)
        self._tell(describe_fault(part, error))

    def _tell(self, text: str) -> None:
        if self._session is None:
            self.notices.append(text)
        else:
            self._session.tell(notice(text))


def _with_paths(changes: list[Change], paths: list[str]) -> list[Change]:
    named = {change.name for change in changes}
    return [*changes, *(Change(path) for path in dict.fromkeys(paths) if path not in named)]
