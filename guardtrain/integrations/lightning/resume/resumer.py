"""Resuming one fit of a Trainer, and keeping it resumable. The package's docstring has the order of events."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain import torch_internals
from guardtrain.checkpoint import find
from guardtrain.checkpoint.backend import CheckpointWriter
from guardtrain.common import console
from guardtrain.common.endings import Ending, ending_of
from guardtrain.common.faults import Feature
from guardtrain.common.message import notice
from guardtrain.engine.options import Options
from guardtrain.integrations.lightning import cli_config
from guardtrain.integrations.lightning.features import StageFeatures
from guardtrain.integrations.lightning.internals import counters, loops, moments, saving, signals
from guardtrain.integrations.lightning.resume import identify
from guardtrain.integrations.lightning.resume.follow_data import TrainerDataFollower
from guardtrain.integrations.lightning.resume.follow_state import TrainerStateFollower
from guardtrain.integrations.lightning.resume.pick_checkpoint import CheckpointPicker, Postponed
from guardtrain.integrations.lightning.resume.restore_position import PositionRestorer
from guardtrain.integrations.lightning.resume.restore_state import TrainerStateRestorer
from guardtrain.integrations.lightning.resume.save_state import StateSaver, UsersCheckpoints
from guardtrain.integrations.lightning.resume.start_anew import undo_earlier_start
from guardtrain.patching.patches import Patches
from guardtrain.resume import refusals, state_files, words
from guardtrain.resume.attempt import current
from guardtrain.resume.keeper import RecordKeeper
from guardtrain.resume.loggers.base import LoggingRank
from guardtrain.resume.loggers.runs import LoggerRuns
from guardtrain.resume.position.follower import is_stateful
from guardtrain.resume.position.gathering import gather_positions
from guardtrain.resume.position.stored import Place, Position, RankPosition, as_plain_data, read_position
from guardtrain.resume.refusals import JobRefused
from guardtrain.resume.signals import keep_sigterm_for_next_fit
from guardtrain.resume.state import left_behind

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session

_ADDED_KEYS = ("fit", "position")  # to the guard's state in a checkpoint


class _OwnSave(NamedTuple):
    """A save of the guard's that is under way: its place, and whether the other ranks take no part in it."""

    place: Place | None
    is_alone: bool


class FitResumer:
    """Resumes one fit and keeps it resumable, on one rank, from its `setup` to its `teardown`.

    If the installed versions lack a name that resuming needs, the fit still gets its record, and every resume of a job
    that has to be exact is refused.

    Args:
        patches: Takes the patches that last until `teardown`, and `training_patches` those that end with training.
        begin_training: Opens the session of a fit that `is_yet_to_restore`, once it has been restored.

    Attributes:
        has_validated: Whether the validation run that is under way has come to its last hook.
    """

    def __init__(
        self,
        trainer: "Trainer",
        options: Options,
        features: StageFeatures,
        *,
        patches: Patches,
        training_patches: Patches,
        begin_training: Callable[[], None],
    ) -> None:
        self._trainer = trainer
        self._spill = options.spill
        self._stops = options.stops
        self._features = features
        self._faults = features.faults
        self._patches = patches
        self._training_patches = training_patches
        self._begin_training = begin_training
        self._placed_by_lightning = [
            saver for saver in trainer.checkpoint_callbacks if getattr(saver, "dirpath", "") is None
        ]
        self.job = identify.job_of_fit(trainer, options)
        self._keeper = RecordKeeper(
            self.job,
            is_rank_zero=trainer.is_global_zero,
            has_other_ranks=trainer.world_size > 1,
            is_retry=identify.is_retry(trainer),
        )
        # Following the position uses the names of saving too.
        self._can_hook = features.require(Feature.POSITION, needs=Feature.SAVING)
        self._unsupported = self._why_unsupported()
        self.data = TrainerDataFollower(trainer, self._faults, training_patches, is_thorough=self.job.resumes)
        self._picker = CheckpointPicker(trainer, self._keeper, features, self.data.unload, self._unsupported)
        self.has_validated = False
        self._takes_signals = False
        self._own_save: _OwnSave | None = None
        self._writer: CheckpointWriter | None = None
        self._position_restorer: PositionRestorer | None = None
        # Only a job that resumes has these.
        self._state: TrainerStateFollower | None = None
        self._state_restorer: TrainerStateRestorer | None = None
        self._state_saver: StateSaver | None = None
        self._users_checkpoints: UsersCheckpoints | None = None

    @property
    def name(self) -> str | None:
        """The name of the fit's record, once it has one."""
        choice = self._keeper.choice
        return choice.record.name if choice else None

    @property
    def is_branch(self) -> bool:
        """Tell whether the fit was given a checkpoint of another unfinished fit, and does not continue that."""
        choice = self._keeper.choice
        return choice is not None and choice.is_branch

    @property
    def log_job(self) -> str | None:
        """The job's name in the log and in checkpoints, once the fit has a record."""
        choice = self._keeper.choice
        if choice is None:
            return None
        return choice.record.log_job or choice.record.name

    @property
    def saves_at_signals(self) -> bool:
        """Tell whether a signal saves the fit. The ranks ask each other after each step, so none may lack a guard."""
        return self._takes_signals and self._picker.ranks.has_met_all_ranks

    @property
    def is_yet_to_restore(self) -> bool:
        """Tell whether the checkpoint is loaded only after the start hooks. Until then the fit has no session."""
        return self._picker.postponed is not None

    # Setting up

    def hook(self) -> None:
        """Step into the fit. Raise `JobRefused` if that cannot be done, and the fit would have to resume."""
        if self._stops:
            self._features.require(Feature.RECYCLING, needs=Feature.POSITION)
        if not self._can_hook:
            self._picker.choose_without_loading()
            return
        trainer = self._trainer
        self.data.hook()
        self._picker.hook(self._training_patches)
        moments.before_first_epoch(trainer, self._patches, self._before_first_epoch)
        if not self.job.resumes:
            return
        self._state = TrainerStateFollower(trainer, self.data, self._logger_runs(), self._faults)
        self._takes_signals = self._features.require(Feature.SIGNALS)
        if self._takes_signals:
            # Already, since Lightning starts the workers before `on_train_start`.
            self._patches.on_removal(torch_internals.shield_workers(signals.signals_of(trainer)))

    def _why_unsupported(self) -> str | None:
        """Return the flaw of every checkpoint of a job that resumes, if a name that resuming needs is missing."""
        if not self.job.resumes or (self._can_hook and self._features.require(Feature.STATE)):
            return None
        return refusals.missing_names(self._features.missing_names(Feature.SAVING, Feature.POSITION, Feature.STATE))

    def _logger_runs(self) -> LoggerRuns:
        trainer = self._trainer
        loggers = trainer.loggers
        if loggers and not self._features.require(Feature.LOGGER_RUN):
            loggers = []
        rank = LoggingRank(is_zero=trainer.is_global_zero, is_spawned=loops.is_spawned(trainer))
        return LoggerRuns(loggers, self.job, rank, self._faults)

    # Loading

    def keep_users_folders(self, states: dict[str, Any]) -> None:
        """Give each `ModelCheckpoint` its earlier folder. In a new logger version's, it would forget its best model."""
        choice = self._keeper.choice
        if choice is None or not choice.path:
            return
        for saver in self._placed_by_lightning:
            earlier = states.get(saver.state_key, {}).get("dirpath")
            if isinstance(earlier, str):
                vars(saver)["dirpath"] = earlier

    def load(self, state: dict[str, Any]) -> dict[str, Any]:
        """Take the guard's state from the checkpoint that the fit loads, and return the session's share of it."""
        if not saving.is_tuning(None):
            self._load_position(state)
        rest = {key: value for key, value in state.items() if key not in _ADDED_KEYS}
        choice = self._keeper.choice
        if choice is None or not rest:
            return rest
        if choice.is_branch or not self._can_hook:  # or it would prune another fit's checkpoints
            return {**rest, "job": choice.record.name, "saved": []}
        if choice.is_resume:
            return {**rest, "saved": self._keeper.guards_checkpoints}
        return rest

    def _load_position(self, state: dict[str, Any]) -> None:
        """Arrange to restore the position that a checkpoint without a state file has."""
        if not self._can_hook:
            if self._unsupported is not None:  # the script or Lightning has picked what may be this job's checkpoint
                self._keeper.refuse(refusals.unsupported_version(self._unsupported))
            return
        if "position" not in state or self._position_restorer is not None or self._state_restorer is not None:
            return
        try:
            position = read_position(state["position"])
        except ValueError as error:
            self._features.tell(
                f"the checkpoint's place in the data {error}, so the data starts again from its first batch."
            )
            return
        if position.is_guards or self.job.resumes:
            self._restore_position(position, stops_if_endless=self.job.resumes and self._stops)

    def _restore_position(self, position: Position, *, stops_if_endless: bool = False) -> None:
        self._position_restorer = PositionRestorer(
            self._trainer,
            self.data,
            position,
            self._features,
            self._training_patches,
            exact=self._state_restorer,
            stops_if_endless=stops_if_endless,
        )

    def _before_first_epoch(self) -> None:
        state = self._state
        if state is not None:
            postponed = self._picker.postponed
            self._picker.postponed = None
            self.data.forget_sanity_check()
            state.loggers.flush()
            if postponed is None:
                if self._picker.ranks.has_met_all_ranks:
                    undo_earlier_start(self._keeper, state.loggers, self._trainer.strategy.barrier)
                state.isolate(state.take_baseline)
            else:
                self._restore_state(state, postponed)
                self._begin_training()
            if self._features.session is not None and self._keeper.choice is not None:
                self._begin_saving_state(state, self._features.session)
        if self._position_restorer is not None:
            self._position_restorer.begin()

    def _restore_state(self, state: TrainerStateFollower, checkpoint: Postponed) -> None:
        if self._position_restorer is not None:  # it is that of the checkpoint which the fit first began from
            self._position_restorer.leave_counters_alone()
        self._state_restorer = TrainerStateRestorer(self._trainer, state, self.data, self._keeper)
        with self._keeper.loading(checkpoint.path):
            position = self._state_restorer.restore(state.take_baseline(), checkpoint, self._spill)
        self._restore_position(position)

    def _begin_saving_state(self, state: TrainerStateFollower, session: "Session") -> None:
        trainer = self._trainer
        state.rooms = session.rooms()
        state.spilled_and_needed = session.spilled_and_needed
        self._state_saver = StateSaver(
            trainer, state, self._keeper, self._writer, self._features, self._training_patches
        )
        self._users_checkpoints = UsersCheckpoints(
            trainer, self._patches, around=self._saving_for_user, after=self._note_users_checkpoint
        )
        could_resume = current.lasting_obstacle() is None
        current.begin_training()
        if self.job.given_name and could_resume and (obstacle := current.lasting_obstacle()):
            self._features.tell(f"this job could not resume after an interruption, since {obstacle}.")

    # Training

    def begin(self, session: "Session", writer: CheckpointWriter | None) -> None:
        """Note in the record that the fit has a session."""
        trainer = self._trainer
        self._picker.close()
        self._writer = writer
        self._keep_record(
            self._keeper.begin,
            log_job=session.state()["job"],
            first_step=trainer.global_step,
            config=cli_config.saved_config(trainer),
        )

    def tell_of_resume(self, session: "Session") -> None:
        """Say which checkpoint the fit resumes from, and which it has passed over."""
        keeper = self._keeper
        choice = keeper.choice
        if choice is None:
            return
        if choice.passed_over:
            text = words.passed_over(choice.passed_over, has_earlier=choice.path is not None)
            session.tell(notice(text, on_all_ranks=True))
        if choice.flawed:
            session.tell(notice(words.goes_back(*choice.flawed), on_all_ranks=True))
        position = self._position_restorer
        state = self._state_restorer
        if position and not state and self._trainer.is_global_zero:
            console.show(words.not_restored(str(self._trainer.ckpt_path)), logging.INFO)
        path = choice.record.checkpoints[-1].path if choice.has_state else choice.path
        if path is None:
            return
        message = words.resumed(
            path,
            position.steps_done if position else self._trainer.global_step,
            changes=keeper.changes,
            accepted=state.accepted if state else [],
            dropped=state.dropped if state else [],
            overruled=keeper.overruled,
            has_position=position is not None,
            had_finished=keeper.had_finished,
        )
        session.tell(message)

    def before_validation(self) -> None:
        """Remember the fit as it is before any hook of a validation run."""
        if self._state_saver is not None:
            self._state_saver.before_validation()
        self.has_validated = False
        self._faults.isolate(Feature.POSITION, self.data.note_validation)

    def after_validation(self) -> None:
        """Note that a validation run has ended without an error."""
        if self._state_saver is not None:
            self._state_saver.after_validation()

    # Saving

    @contextlib.contextmanager
    def saving(self, path: str, *, alone: bool) -> Iterator[None]:
        """Enclose a save of the guard's own. The place is read first, since the save rewrites Lightning's counters."""
        self._own_save = _OwnSave(self._faults.isolate(Feature.POSITION, self._place, has_validated=False), alone)
        try:
            with self._saving_state(path, is_users=False):
                yield
        finally:
            self._own_save = None

    def add_to(self, state: dict[str, Any]) -> None:
        """Add the fit's name and its position to the guard's state, in a checkpoint that is being saved."""
        session = self._features.session
        is_wanted = self._own_save is not None or self.job.resumes
        if session is None or not is_wanted or saving.is_tuning(None):
            return
        if self.name is not None:
            state["fit"] = self.name
        if position := self._faults.isolate(Feature.POSITION, self._position, session):
            state["position"] = as_plain_data(position)

    def note_own_checkpoint(self, path: str) -> None:
        """List a checkpoint of the guard's. For a job that resumes, one that cannot be listed has failed."""
        keeper = self._keeper
        step = self._trainer.global_step
        keeper.check_claim()
        if not self.job.resumes:
            self._keep_record(keeper.note_checkpoint, path, step)
            return
        keeper.note_checkpoint(path, step)
        if not self._can_hook and self._unsupported is not None and keeper.choice is not None:
            state_files.write_flaw(keeper.state_path(path, step, rank=0), self._trainer.world_size, self._unsupported)
            keeper.note_state(step, self._unsupported)

    def why_no_resume(self) -> str | None:
        """Say why the job's next start will not resume from the latest checkpoint, if that is known."""
        if not self.job.resumes:
            return None
        if obstacle := current.lasting_obstacle():
            return f"not possible, since {obstacle}. {refusals.THEN_START_OVER}"
        flaw = self._state_saver.flaw if self._state_saver else self._unsupported
        if flaw is None:
            return None
        return f"not from there, since {flaw} The next start goes back to an earlier checkpoint, or is refused"

    def caveat(self) -> str | None:
        """Say what a resume from the latest checkpoint would not restore, or why this run will not restart the job."""
        if self.job.resumes:
            obstacle = current.restart_obstacle()
            return None if obstacle is None else f"this run will not restart the job, since {obstacle}"
        if not self._can_hook:
            return (
                "the guard cannot track the loader in this version, so the data will start again from its first batch"
            )
        if self._loses_batches():
            return "the loader has moved past the batches of the unfinished step, so their gradients are lost"
        is_over = loops.is_last_batch(self._trainer) and not counters.is_step_unfinished(self._trainer)
        if is_over or (obstacle := self.data.obstacle) is None:
            return None
        return f"{obstacle}. For the rest of this epoch, the data will start again from its first batch"

    def _saving_state(self, path: str, *, is_users: bool) -> contextlib.AbstractContextManager[None]:
        if self._state_saver is None:
            return contextlib.nullcontext()
        return self._state_saver.saving(path, is_users=is_users)

    def _saving_for_user(self, path: str) -> contextlib.AbstractContextManager[None]:
        self._keeper.check_claim()
        return self._saving_state(path, is_users=True)

    def _note_users_checkpoint(self, path: str) -> None:
        def note() -> None:
            step = find.step_of(path)
            if step is not None and find.guard_state_of(path).get("fit") == self.name:
                self._keeper.note_checkpoint(path, step)

        self._keep_record(note)

    def _place(self, *, has_validated: bool) -> Place | None:
        if self._loses_batches() or not loops.train_loaders(self._trainer):
            return None
        return counters.place_now(self._trainer, has_validated=has_validated)

    def _loses_batches(self) -> bool:
        """Tell whether a loader's own state has moved past batches that would have to be run again."""
        has_state = any(map(is_stateful, loops.train_loaders(self._trainer)))
        return has_state and counters.is_step_unfinished(self._trainer)

    def _position(self, session: "Session") -> Position | None:
        """Return the position of all ranks that take part in the save."""
        trainer = self._trainer
        save = self._own_save or _OwnSave(self._place(has_validated=self.has_validated), is_alone=False)
        own = None if save.place is None else self.data.position_at(save.place)
        ranks: list[RankPosition | None] = [None] * trainer.world_size
        ranks[trainer.global_rank] = own
        if trainer.world_size > 1 and not save.is_alone and session.can_ranks_agree:
            step = loops.current_step(trainer)
            ranks = gather_positions(own, save.place, step, trainer.global_rank, trainer.world_size)
        if save.place is None:
            return None
        return Position(save.place, ranks, is_guards=self._own_save is not None)

    # The end

    def end_training(self) -> None:
        """Let go of the loaders, and write no more state files. Call it when training ends, in whatever way."""
        self._picker.close()
        self.data.close()
        self._writer = None
        self._state_saver = None
        self._position_restorer = None

    def end(self, error: BaseException | None) -> None:
        """End the fit's record. Call it after the fit's last hook, or with the error that has ended the fit."""
        keeper = self._keeper
        self.end_training()
        if self._users_checkpoints is not None:
            current.end_training()
            self._users_checkpoints.wait()
        if self._state is not None:
            self._state.loggers.close(has_failed=self._trainer.interrupted)
        if error is not None and self._state_restorer is not None and left_behind.is_caused_by_stand_in(error):
            keeper.tell(refusal=keeper.with_checkpoint(refusals.uses_what_was_left_behind(error)))
        if isinstance(error, JobRefused):
            console.end_without_traceback(error, str(error))
        has_finished = ending_of(error) is Ending.FINISHED
        if has_finished and self._takes_signals and self._trainer.received_sigterm:
            # It came after the last step, where Lightning passes over it.
            keep_sigterm_for_next_fit()
            self._keep_record(keeper.tell, has_outrun_signal=True)
        if has_finished or not keeper.has_checkpoints:
            identify.forget(self._trainer)
        self._keep_record(keeper.finish if has_finished else keeper.give_up)
        self._keep_record(keeper.release)

    def _keep_record(self, action: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Change the record even after an earlier fault in that, since the storage may be back."""
        self._faults.off.discard(Feature.RECORD)
        self._faults.isolate(Feature.RECORD, action, *arguments, **options)
