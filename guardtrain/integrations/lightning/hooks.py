"""The hooks that `MemoryGuard`, `MemoryMonitor` and `AutoCompile` share."""

from typing import TYPE_CHECKING, Any

from guardtrain.common import console
from guardtrain.common.message import STOP_ENDS_THE_PROGRAM
from guardtrain.compiling.ladder import refuse_compiling_twice
from guardtrain.compiling.rungs import USER
from guardtrain.engine.options import Options
from guardtrain.events import Results, ShowsResults
from guardtrain.integrations.any_program import hook
from guardtrain.integrations.lightning.base import Callback, join_loaded_namespaces
from guardtrain.integrations.lightning.batches import shapes_of
from guardtrain.integrations.lightning.hook_switch import HookSwitch
from guardtrain.integrations.lightning.internals import loops, signals
from guardtrain.integrations.lightning.spawn_results import SpawnResults
from guardtrain.integrations.supervised import options_under_run

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

    from guardtrain.engine.session import Session
    from guardtrain.integrations.lightning.stage import Stage

_BOUND_TO_THE_MODEL = ("log", "log_dict")  # Lightning gives these methods of the module to every callback


class SessionCallback(ShowsResults, Callback):
    """Turns Lightning's hooks into calls on a `Stage` and its session, which exist only while the Trainer runs."""

    _gives_way = False  # whether GUARDTRAIN added it, so that it leaves a Trainer that has another

    def __init__(self, options: Options) -> None:
        join_loaded_namespaces()
        hook.give_way()
        self._options = options
        self._own_results = Results(rung="eager" if options.rungs[0] == USER else options.rungs[0].label)
        self._spawn_results = SpawnResults()
        self._saved_state: Any = None  # as the last stage has left it
        self._stage: Stage | None = None
        self._outer_stages: list[Stage] = []  # a hook of a fit may call `trainer.test`
        self._hook_switch = HookSwitch()

    @property
    def _session(self) -> "Session | None":
        return None if self._stage is None else self._stage.session

    @property
    def _results(self) -> Results:
        if self._session is None:
            self._own_results = self._spawn_results.read() or self._own_results
        return self._own_results

    def __getstate__(self) -> dict[str, Any]:
        """Pickle as the options and the results. A model that is copied in mid-run may bring the callback along."""
        left_out = (*_BOUND_TO_THE_MODEL, *self._hook_switch.names)
        kept = {name: value for name, value in vars(self).items() if name not in left_out}
        return {**kept, "_stage": None, "_outer_stages": [], "_hook_switch": HookSwitch()}

    # A stage

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        # Loaded here, so that a script that only builds or configures the callback does not wait for it.
        from guardtrain.integrations.lightning.stage import Stage

        hook.give_way()  # a spawned rank gets a copy of this callback, and so has not run `__init__`
        name = str(getattr(stage, "value", stage))
        self._make_way_for(name)
        self._refuse_overlap(trainer)
        refuse_compiling_twice(pl_module, self._options.rungs)
        self._options = options_under_run(self._options)
        if name == "fit":
            self._own_results = Results(rung=self._own_results.rung)
            self._saved_state = None
        self._stage = Stage(
            trainer,
            name,
            self._options,
            self._own_results,
            self._spawn_results,
            saved_state=self._saved_state,
            is_added=self._gives_way,
        )
        self._stage.set_up()
        self._hook_switch.take_over(self, SessionCallback, loops.callbacks_of(trainer))

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if self._stage is not None:
            self._stage.finish()
        self._leave_stage()

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        if self._options.resume and loops.is_a(exception, "SIGTERMException"):
            signals.give_status(exception)
        try:
            if self._stage is not None:
                self._stage.fail(exception)
        finally:
            self._leave_stage()
        if loops.is_spawned(trainer) and loops.is_a_ranks_stop(exception):
            console.end_without_traceback(exception, STOP_ENDS_THE_PROGRAM)

    def _make_way_for(self, name: str) -> None:
        """Set aside a stage that has not ended as another begins."""
        if name == "fit":
            while self._stage is not None:  # another callback has raised in `on_exception`, before this one's turn
                self._stage.fail(RuntimeError("the stage was left without its last hook"))
                self._leave_stage()
        elif self._stage is not None:
            self._stage.close_session()
            self._saved_state = self._stage.saved_state
            self._outer_stages.append(self._stage)
            self._stage = None

    def _leave_stage(self) -> None:
        if self._stage is not None:
            self._saved_state = self._stage.saved_state
        self._stage = self._outer_stages.pop() if self._outer_stages else None
        self._forget_model()
        self._hook_switch.give_back()

    def _forget_model(self) -> None:
        for name in _BOUND_TO_THE_MODEL:
            vars(self).pop(name, None)

    def _refuse_overlap(self, trainer: "Trainer") -> None:
        mine = self._options
        for other in loops.callbacks_of(trainer):
            if other is self or not isinstance(other, SessionCallback) or other._gives_way:
                continue
            theirs = other._options
            if mine.intervenes or theirs.intervenes or mine.tracks == theirs.tracks:
                raise ValueError(
                    f"{type(self).__name__} and {type(other).__name__} do the same work twice. "
                    "Keep one: MemoryGuard includes both MemoryMonitor and AutoCompile."
                )

    # Training. The hooks of a batch do their work in place, since each further call would slow every healthy step.

    def on_sanity_check_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._stage is not None and self._stage.may_open:
            self._stage.open_session()

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # Not sooner: the model summary runs under a dispatch mode, which would leave compiled code eager for good.
        if self._stage is not None and self._stage.may_open:
            self._stage.start()
        self._hook_switch.switch_batch_start(is_on=True)  # the Tuner trains several times in one stage

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._session is not None:
            self._session.begin_epoch()

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        stage = self._stage
        if stage is not None and stage.session is not None and stage.session.watches_batches:
            _begin_batch(stage.session, batch)

    def on_before_optimizer_step(self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Any) -> None:
        stage = self._stage
        if stage is not None and stage.writer is not None:
            stage.writer.is_updating = True

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        stage = self._stage
        if stage is None or stage.session is None:
            return
        session = stage.session
        if stage.writer is not None:
            stage.writer.is_updating = False
        step = loops.ending_step(trainer)
        if step is None:
            session.end_batch()
            session.note_batch(batch)
            return
        between_steps = stage.between_steps
        if between_steps is not None and between_steps.interruption is not None:
            between_steps.look_for_signal()
        if not session.end_calm_step(step):
            due = session.end_step(step)
            session.note_batch(batch)
            self._hook_switch.switch_batch_start(is_on=session.watches_batches)
            if between_steps is not None:
                between_steps.end_step(due)
        if stage.loggers is not None:
            stage.loggers.end_step(step, is_logged=loops.is_logging_step(trainer))

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._session is not None:
            self._session.end_cycle(is_epoch=True)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._stage is not None:
            self._stage.close_session()

    # Validation, test and predict

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        stage = self._stage
        if stage is None:
            return
        if not stage.is_fit and stage.may_open:
            stage.start()
        elif stage.session is not None:
            stage.session.begin_validation(is_sanity_check=trainer.sanity_checking)

    def on_validation_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, *_: Any, **__: Any
    ) -> None:
        stage = self._stage
        if stage is not None and stage.session is not None:
            _begin_batch(stage.session, batch)

    def on_validation_batch_end(self, trainer: "Trainer", pl_module: "LightningModule", *_: Any, **__: Any) -> None:
        stage = self._stage
        if stage is None or stage.session is None:
            return
        session = stage.session
        if stage.between_steps is not None and not trainer.sanity_checking:
            stage.between_steps.end_validation_batch()
        elif stage.is_fit:
            session.end_unsaved_batch(lambda: loops.validation_progress(trainer))
        else:
            if not session.end_calm_step(stage.batches_run):
                session.end_step(stage.batches_run)
            stage.batches_run += 1
        if stage.loggers is not None:
            stage.loggers.send_events()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        stage = self._stage
        if stage is None or stage.session is None:
            return
        if not stage.is_fit:
            stage.close_session()
            return
        stage.session.end_cycle(is_epoch=False)
        if stage.resumer is not None:
            stage.resumer.has_validated = True

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    on_predict_start = on_validation_start
    on_predict_batch_start = on_validation_batch_start
    on_predict_batch_end = on_validation_batch_end
    on_predict_end = on_validation_end


class StatefulCallback(SessionCallback):
    """Also keeps the job's name, its compile state and its position in checkpoints, as plain data."""

    def state_dict(self) -> dict[str, Any]:
        if self._session is not None:
            return self._session.state()
        state = self._saved_state if self._stage is None else self._stage.saved_state
        return dict(state) if isinstance(state, dict) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stage = self._stage
        if stage is None:
            self._saved_state = state_dict
        elif stage.resumer is not None and isinstance(state_dict, dict):
            stage.saved_state = stage.resumer.load(state_dict)
        elif stage.is_watching:  # otherwise later checkpoints would have this one's position
            stage.saved_state = state_dict

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if self._stage is not None and self._stage.resumer is not None:
            self._stage.resumer.keep_users_folders(checkpoint["callbacks"])

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        # Not in `state_dict`, which one rank may call alone.
        resumer = None if self._stage is None else self._stage.resumer
        if resumer is not None and self.state_key in checkpoint["callbacks"]:
            resumer.add_to(checkpoint["callbacks"][self.state_key])


def _begin_batch(session: "Session", batch: Any) -> None:
    session.begin_batch()
    if session.is_diagnosing:
        session.note_shape(hash(tuple(shapes_of(batch))))
