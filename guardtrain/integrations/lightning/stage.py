"""All that the guard has for one call of `fit`, `validate`, `test` or `predict`."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from guardtrain.common.faults import Feature
from guardtrain.compiling.ladder import refuse_compiling_twice
from guardtrain.engine.options import Options
from guardtrain.engine.session import Session
from guardtrain.events import Results
from guardtrain.integrations.lightning import cli_config
from guardtrain.integrations.lightning.between_steps import BetweenSteps
from guardtrain.integrations.lightning.describe import describe
from guardtrain.integrations.lightning.features import StageFeatures
from guardtrain.integrations.lightning.internals import loading, loops, moments
from guardtrain.integrations.lightning.interruption import Interruption
from guardtrain.integrations.lightning.other_loggers import OtherLoggers
from guardtrain.integrations.lightning.saving import TrainerWriter
from guardtrain.integrations.lightning.skipping import BatchSkipper
from guardtrain.integrations.lightning.spawn_results import SpawnResults
from guardtrain.patching.patches import Patches
from guardtrain.resume.state.kinds import is_users
from guardtrain.supervisor.protocol import supervision

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.integrations.lightning.resume.resumer import FitResumer


class Stage:
    """Owns the session and every patch of one stage, from its `setup` to its `teardown` or its exception.

    The order is `set_up`, `start`, `close_session`, and then `finish`. `fail` ends the stage from any point.

    Args:
        name: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``.
        is_added: Whether GUARDTRAIN has added the guard, so that the script knows nothing of it.

    Attributes:
        saved_state: The guard's state, as a checkpoint had it or as the last session has left it.
        is_watching: False if the installed Lightning lacks a name without which the guard can do nothing.
        resumer: None unless the stage is a fit that may be saved.
        session: None except from the first hook of the loop to its last.
        writer, between_steps: None except in the session of a fit whose guard intervenes.
        loggers: None unless the session has loggers to pass its curves on to.
        batches_run: The batches of a stage that does not train.
    """

    def __init__(
        self,
        trainer: "Trainer",
        name: str,
        options: Options,
        results: Results,
        spawn_results: SpawnResults,
        *,
        saved_state: Any,
        is_added: bool,
    ) -> None:
        self._trainer = trainer
        self._name = name
        self.is_fit = name == "fit"
        self._options = options
        self._results = results
        self._spawn_results = spawn_results
        self.saved_state = saved_state
        self._is_added = is_added
        self._features = StageFeatures(trainer)
        self._patches = Patches()
        self._training_patches = Patches()  # those that come off sooner, as the session closes
        self._patches.on_removal(self._training_patches.remove)
        self.is_watching = False
        self._saves = False
        self.resumer: FitResumer | None = None
        self.session: Session | None = None
        self.writer: TrainerWriter | None = None
        self.between_steps: BetweenSteps | None = None
        self.loggers: OtherLoggers | None = None
        self._skipper: BatchSkipper | None = None
        self._finished_session: Session | None = None
        self.batches_run = 0

    def set_up(self) -> None:
        """Switch off what the installed versions do not allow, and step into a fit before it loads its checkpoint."""
        features = self._features
        self.is_watching = features.require(Feature.WATCHING)
        if not self.is_watching:
            features.tell_without_session(self._trainer, self._options, self._results)
            return
        if self._other_loggers():
            features.require(Feature.USERS_LOGGER)
        if self.is_fit:
            self._set_up_fit()

    def _set_up_fit(self) -> None:
        trainer = self._trainer
        options = self._options
        if options.skips and not self._features.require(Feature.SKIPPING):
            self._options = replace(self._options, skips=False)
        is_restarted = bool(options.resume) or (options.intervenes and supervision() is not None)
        if not options.stops and not is_restarted:
            return
        self._saves = self._features.require(Feature.SAVING)
        if not self._saves:
            self._options = replace(self._options, stops=False)  # so it only warns of the limit
        if not loading.is_a_search(trainer):
            from guardtrain.integrations.lightning.resume.resumer import FitResumer  # it is slow to import

            self.resumer = FitResumer(
                trainer,
                self._options,
                self._features,
                patches=self._patches,
                training_patches=self._training_patches,
                begin_training=self.start,
            )
            self.resumer.hook()
        if is_restarted and not self._is_added:
            cli_config.allow_own_config(trainer, options)

    # The session

    @property
    def may_open(self) -> bool:
        """Tell whether the session may open now. A fit with a state file opens it once that has been restored."""
        return self.is_watching and not (self.resumer is not None and self.resumer.is_yet_to_restore)

    def open_session(self) -> Session:
        """Return the session, and open it if it is not open yet."""
        if self.session is not None:
            return self.session
        trainer = self._trainer
        options = self._options
        refuse_compiling_twice(trainer.lightning_module, options.rungs)  # configure_model has run by now
        writer = TrainerWriter(trainer, self.resumer) if self.is_fit and options.intervenes else None
        described = writer.describe() if writer else None
        notices = self._features.take_notices()
        loop = describe(trainer, options, self._name, self.saved_state, described, self.resumer, notices)
        earlier_events = len(self._results.events)
        session = Session(loop, options, self._results)
        self.session = session
        self._features.session = session
        self.writer = writer
        self.batches_run = 0
        if writer is not None:
            self.between_steps = BetweenSteps(trainer, session, writer, self._training_patches, self.close_session)
        if self._saves:
            moments.around_each_validation(trainer, self._training_patches, self._run_validation)
        if self.resumer is not None:
            self.resumer.begin(session, described)
        if loggers := self._other_loggers():
            self.loggers = OtherLoggers(loggers, session, self._results.events, earlier_events)
        return session

    def start(self) -> None:
        """Open the session, and get ready for the first step."""
        trainer = self._trainer
        session = self.open_session()
        if self.resumer is not None:
            self.resumer.tell_of_resume(session)
        session.start()
        if self._options.skips and self.writer is not None:
            self._skipper = BatchSkipper(trainer, session, self.writer, self._training_patches)
        if self.resumer is not None and self.resumer.saves_at_signals and self.between_steps is not None:
            self.between_steps.interruption = Interruption(trainer, session)
        if self.is_fit and loops.is_spawned(trainer):
            moments.on_failure(trainer, self._patches, self.fail)

    def close_session(self, error: BaseException | None = None) -> None:
        """Close the session if it is open, and take off the patches that it needed."""
        session = self.session
        if session is None:
            return
        if self._skipper is not None and error is not None:
            self._skipper.explain(error)
        loggers = self.loggers
        interruption = self.between_steps.interruption if self.between_steps else None
        self.writer = None
        self.between_steps = None
        self.loggers = None
        self._skipper = None
        try:
            if interruption is not None:
                interruption.note_end(error)
            session.close(error)  # after a failed allocation it saves, and the checkpoint has its state
        finally:
            self.session = None
            self._features.session = None
            self._training_patches.remove()
            if interruption is not None:
                interruption.close(error)
            if self.resumer is not None:
                self.resumer.end_training()
        if loggers is not None:
            loggers.finish()
        self.saved_state = session.state()
        self._finished_session = session if error is None else None
        if loops.is_spawned(self._trainer):
            rank = self._trainer.global_rank
            session.faults.isolate(Feature.SPAWN_RESULTS, self._spawn_results.write, self._results, rank)

    def _run_validation(self, run: Callable[[], object]) -> object:
        resumer = self.resumer
        if resumer is not None:
            resumer.before_validation()  # first, since a save that is due stores what this has noted
        if self.between_steps is not None:
            self.between_steps.before_validation()
        outputs = run()
        if resumer is not None:
            resumer.after_validation()
        return outputs

    def _other_loggers(self) -> list[Any]:
        """List the loggers that are to get the curves, besides the one whose run has the guard's log."""
        trainer = self._trainer
        if not self._options.tracks or not trainer.is_global_zero or self._features.faults.is_off(Feature.USERS_LOGGER):
            return []
        others = [logger for logger in trainer.loggers if logger is not loops.tensorboard_logger(trainer)]
        if self._is_added and supervision() is not None:  # the script may read what its own logger has kept
            return [logger for logger in others if not is_users(type(logger))]
        return others

    # The end

    def finish(self) -> None:
        """End a stage whose hooks have all run."""
        self.close_session()
        if self._finished_session is not None:
            self._finished_session.remove_safety_checkpoints()
            self.saved_state = self._finished_session.state()
        if not self.is_watching and loops.is_spawned(self._trainer):
            self._spawn_results.write(self._results, self._trainer.global_rank)  # for the sake of the notice
        self._end(None)

    def fail(self, error: BaseException) -> None:
        """End a stage that has raised. Its checkpoints and its record stay."""
        try:
            self.close_session(error)
        finally:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        resumer = self.resumer
        self.resumer = None
        self._finished_session = None
        with self._patches:
            if resumer is not None:
                resumer.end(error)
