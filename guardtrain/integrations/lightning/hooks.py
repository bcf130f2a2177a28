"""The hooks that `MemoryGuard`, `MemoryMonitor` and `AutoCompile` share."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from guardtrain.common import console
from guardtrain.common.faults import Feature
from guardtrain.common.message import STOP_ENDS_THE_PROGRAM
from guardtrain.compiling.ladder import refuse_compiling_twice
from guardtrain.compiling.rungs import USER
from guardtrain.engine.options import Options
from guardtrain.events import Results, ShowsResults
from guardtrain.integrations.lightning import cli_config
from guardtrain.integrations.lightning.base import Callback, join_loaded_namespaces
from guardtrain.integrations.lightning.batches import shapes_of
from guardtrain.integrations.lightning.internals import loading as lightning_loading
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import signals as lightning_signals
from guardtrain.integrations.lightning.spawn_results import SpawnResults
from guardtrain.integrations.supervised import options_under_run
from guardtrain.supervisor.protocol import supervision

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

    from guardtrain.engine.session import Session
    from guardtrain.integrations.lightning.between_steps import BetweenSteps
    from guardtrain.integrations.lightning.other_loggers import OtherLoggers
    from guardtrain.integrations.lightning.resume.resumable_fit import ResumableFit
    from guardtrain.integrations.lightning.saving import TrainerWriter
    from guardtrain.integrations.lightning.skipping import BatchSkipper

_OF_THE_RUN = ("_session", "_saver", "_between_steps", "_after_fit", "_fit", "_skipper", "_loggers")


class SessionCallback(ShowsResults, Callback):
    """Turns Lightning's hooks into calls on a `Session`, which exists only while a stage runs."""

    _gives_way = False  # whether GUARDTRAIN added it, so that it leaves a Trainer that has another
    # What a fit has for as long as it runs. No pickle has them.
    _saver: "TrainerWriter | None" = None
    _between_steps: "BetweenSteps | None" = None
    _after_fit: Callable[[], None] | None = None
    _fit: "ResumableFit | None" = None
    _skipper: "BatchSkipper | None" = None
    _loggers: "OtherLoggers | None" = None

    def __init__(self, options: Options) -> None:
        join_loaded_namespaces()
        self._options = options
        self._own_results = Results(rung="eager" if options.rungs[0] == USER else options.rungs[0].label)
        self._spawn_results = SpawnResults()
        self._session: Session | None = None
        self._stage = ""
        self._state: Any = None  # as the checkpoint had it, until a session has checked it
        self._batches = 0

    @property
    def _results(self) -> Results:
        if self._session is None:
            self._own_results = self._spawn_results.read() or self._own_results
        return self._own_results

    def __getstate__(self) -> dict[str, Any]:
        # A model that is pickled or copied in mid-run may bring its Trainer's callbacks along.
        return {**vars(self), **dict.fromkeys(_OF_THE_RUN)}

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._refuse_overlap(trainer)
        refuse_compiling_twice(pl_module, self._options.rungs)
        self._stage = str(getattr(stage, "value", stage))
        self._options = options = options_under_run(self._options)
        if self._stage == "fit":
            self._own_results, self._state = Results(rung=self._own_results.rung), None
            is_restarted = bool(options.resume) or (options.intervenes and supervision() is not None)
            if (options.stops or is_restarted) and not lightning_loading.is_a_search(trainer):
                from guardtrain.integrations.lightning.resume.resumable_fit import ResumableFit

                self._fit = ResumableFit(trainer, options, partial(self._begin_training, trainer))
            if is_restarted and not self._gives_way:
                cli_config.allow_own_config(trainer, options)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._close(trainer)
        if self._after_fit is not None:
            self._after_fit()
        self._end_fit(None)
        self._forget_model()

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        if self._options.resume and lightning.is_a(exception, "SIGTERMException"):
            lightning_signals.give_status(exception)
        self._fail(trainer, exception)
        self._forget_model()
        if lightning.is_spawned(trainer) and lightning.is_a_ranks_stop(exception):
            console.end_without_traceback(exception, STOP_ENDS_THE_PROGRAM)

    # Training

    def on_sanity_check_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._fit is None or not self._fit.is_yet_to_restore:
            self._open(trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # Not sooner: the model summary runs under a dispatch mode, which would leave compiled code eager for good.
        if self._fit is None or not self._fit.is_yet_to_restore:
            self._begin_training(trainer)

    def _begin_training(self, trainer: "Trainer") -> None:
        session = self._open(trainer)
        if self._fit is not None:
            self._fit.tell_of_resume()
        session.start()
        if self._options.skips and self._saver is not None:
            from guardtrain.integrations.lightning.skipping import BatchSkipper

            self._skipper = BatchSkipper(trainer, session, self._saver)
        if self._fit is not None and self._fit.saves_at_signals and self._between_steps is not None:
            from guardtrain.integrations.lightning.interruption import Interruption

            self._between_steps.interruption = Interruption(trainer, session)
        if lightning.is_spawned(trainer):
            lightning.report_failures(trainer, partial(self._fail, trainer))

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._session is not None:
            self._session.begin_epoch()

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        if self._session is not None and self._session.watches_batches:
            self._begin_batch(batch)

    def on_before_optimizer_step(self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Any) -> None:
        if self._saver is not None:
            self._saver.is_updating = True

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        session = self._session
        if session is None:
            return
        if self._saver is not None:
            self._saver.is_updating = False
        if (step := lightning.ending_step(trainer)) is None:
            session.end_batch()
            return
        if self._between_steps is not None and self._between_steps.interruption is not None:
            self._between_steps.look_for_signal()
        if not session.end_calm_step(step):
            due = session.end_step(step)
            if self._between_steps is not None:
                self._between_steps.end_step(due)
        if self._loggers is not None:
            self._loggers.end_step(step, is_logged=lightning.is_logging_step(trainer))

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._session is not None:
            self._session.end_cycle(is_epoch=True)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._close(trainer)

    # Validation, test and predict

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._stage != "fit":
            self._open(trainer).start()
        elif self._session is not None:
            self._session.begin_validation(is_sanity_check=trainer.sanity_checking)

    def on_validation_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, *_: Any, **__: Any
    ) -> None:
        self._begin_batch(batch)

    def on_validation_batch_end(self, trainer: "Trainer", pl_module: "LightningModule", *_: Any, **__: Any) -> None:
        if self._session is None:
            return
        if self._between_steps is not None and not trainer.sanity_checking:
            self._between_steps.end_validation_batch()
        elif self._stage == "fit":
            self._session.end_batch(validating=True)
        else:
            if not self._session.end_calm_step(self._batches):
                self._session.end_step(self._batches)
            self._batches += 1
        if self._loggers is not None:
            self._loggers.send_events()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._stage != "fit":
            self._close(trainer)
        elif self._session is not None:
            self._session.end_cycle(is_epoch=False)
            if self._fit is not None:
                self._fit.has_validated = True

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def _open(self, trainer: "Trainer") -> "Session":
        if self._session is None:
            # Loaded here, so that a script that only builds or configures the callback does not wait for it.
            from guardtrain.engine.session import Session
            from guardtrain.integrations.lightning.between_steps import BetweenSteps
            from guardtrain.integrations.lightning.describe import describe
            from guardtrain.integrations.lightning.saving import TrainerWriter
            from guardtrain.resume.state.kinds import is_users

            refuse_compiling_twice(trainer.lightning_module, self._options.rungs)  # configure_model has run by now
            saver = TrainerWriter(trainer, self._fit) if self._stage == "fit" and self._options.intervenes else None
            writer = saver.describe() if saver else None
            run = describe(trainer, self._options, self._stage, self._state, writer, self._fit)
            earlier_events = len(self._own_results.events)
            self._session, self._batches, self._saver = Session(run, self._options, self._own_results), 0, saver
            if saver is not None:
                self._between_steps = BetweenSteps(trainer, self._session, saver, partial(self._close, trainer))
            if self._fit is not None:
                self._fit.begin(self._session, writer)  # last, so that it is first before a validation run
            others = [each for each in trainer.loggers if each is not lightning.tensorboard_logger(trainer)]
            if self._gives_way and supervision() is not None:  # the script may read what its own logger has kept
                others = [logger for logger in others if not is_users(type(logger))]
            if others and self._options.tracks and trainer.is_global_zero:
                from guardtrain.integrations.lightning.other_loggers import OtherLoggers

                self._loggers = OtherLoggers(others, self._session, self._own_results.events, earlier_events)
        return self._session

    def _close(self, trainer: "Trainer", error: BaseException | None = None) -> None:
        session, loggers, self._loggers = self._session, self._loggers, None
        if self._fit is not None:
            self._fit.stop_watching_validation()
        if self._skipper is not None and error is not None:
            self._skipper.explain(error)
        interruption = self._between_steps.interruption if self._between_steps else None
        for part in (self._between_steps, self._skipper):
            if part is not None:
                part.remove()
        self._saver = self._between_steps = self._skipper = None
        if session is not None:
            try:
                if interruption is not None:
                    interruption.note_end(error)
                session.close(error)  # after a failed allocation it saves, and the checkpoint has its state
            finally:
                self._session = None
                if interruption is not None:
                    interruption.close(error)
                if self._fit is not None:
                    self._fit.close()
            if loggers is not None:
                loggers.finish()
            self._state = session.state()
            self._after_fit = partial(self._remove_safety_checkpoints, session) if error is None else None
            if lightning.is_spawned(trainer):
                session.faults.isolate(
                    Feature.SPAWN_RESULTS, self._spawn_results.write, self._own_results, trainer.global_rank
                )

    def _fail(self, trainer: "Trainer", error: BaseException) -> None:
        try:
            self._close(trainer, error)
        finally:
            self._end_fit(error)

    def _end_fit(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.end(error)

    def _forget_model(self) -> None:
        # Lightning gives every callback the module's bound `log`, which would keep the model alive.
        self._after_fit = None
        vars(self).pop("log", None)
        vars(self).pop("log_dict", None)

    def _begin_batch(self, batch: Any) -> None:
        if (session := self._session) is not None:
            session.begin_batch()
            if session.is_diagnosing:
                session.note_shape(hash(tuple(shapes_of(batch))))

    def _remove_safety_checkpoints(self, session: "Session") -> None:
        session.remove_safety_checkpoints()
        self._state = session.state()

    def _refuse_overlap(self, trainer: "Trainer") -> None:
        mine = self._options
        for other in trainer.callbacks:  # type: ignore[attr-defined]
            if other is not self and isinstance(other, SessionCallback) and not other._gives_way:
                theirs = other._options
                if mine.intervenes or theirs.intervenes or mine.tracks == theirs.tracks:
                    raise ValueError(
                        f"{type(self).__name__} and {type(other).__name__} do the same work twice. "
                        "Keep one: MemoryGuard includes both MemoryMonitor and AutoCompile."
                    )
