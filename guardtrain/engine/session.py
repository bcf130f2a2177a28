"""One guarded run. `Session.end_step` is one step, from the reading to the record."""

import contextlib
import math
import signal
from collections.abc import Callable, Iterator
from typing import Any

from guardtrain.checkpoint.coordinator import SaveCoordinator
from guardtrain.checkpoint.state import GuardState, read_state
from guardtrain.common.faults import Feature
from guardtrain.common.job_names import new_name
from guardtrain.common.message import Message, notice
from guardtrain.compiling.fallback import CompileOptions, Fallback, traits_of
from guardtrain.diagnosis import between_fits
from guardtrain.diagnosis.diagnoser import Diagnoser
from guardtrain.engine import out_of_memory
from guardtrain.engine.decisions import Decisions
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.observe.calm_steps import CalmSteps
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.options import Options
from guardtrain.engine.publish.publisher import Publisher
from guardtrain.engine.publish.series_log import SeriesLog
from guardtrain.engine.stopping import Stopper
from guardtrain.engine.training_loop import Due, TrainingLoop
from guardtrain.events import MemoryLimitReached, Results
from guardtrain.policy.controller import Controller
from guardtrain.policy.observations import ValidationProgress
from guardtrain.policy.reading_forward import ReadingForward
from guardtrain.policy.settings import HOST, Settings
from guardtrain.ranks.voting import DistributedRanks, Ranks, Vote
from guardtrain.sensing.resources import RULES

_NOTHING = Due.NOTHING  # looking a member up is slow, for what runs on every step


class Session:
    """Built when a run starts, and closed when it ends. The adapters call its own methods, and nothing below it.

    Attributes:
        end_calm_step: Call it first after each step. Nearly every healthy one ends there.
        watches_batches: Whether `begin_batch` and `note_shape` have to be called.
    """

    def __init__(self, loop: TrainingLoop, options: Options, results: Results) -> None:
        self._loop, self._options = loop, options
        self._is_leaving_alone = False
        self._has_saved_for_signal = False
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as cleanup:
            self._events = events = EventLog(loop, results, options.on_event)
            self.faults = faults = events.faults
            cleanup.callback(events.close)
            if loop.rank == 0 and options.tracks:
                events.open()
            is_fit = loop.stage == "fit"
            resumed = self._resumed_state()
            self._state = state = resumed or GuardState(loop.log_job or new_name())
            self._observer = observer = Observer(loop, options, faults)
            cleanup.callback(observer.close)
            ranks = Ranks(loop.rank, loop.world_size)
            if is_fit and loop.world_size > 1:
                ranks = DistributedRanks(loop.rank, loop.world_size, observer, events)
            self._ranks = ranks
            on_failure.callback(ranks.close, cleanly=False)
            observer.start()
            # Outside a fit, ranks run different numbers of batches, so they cannot agree on anything.
            may_change = is_fit or loop.world_size == 1
            compile_options = CompileOptions(
                options.rungs,
                compiles=options.compiles,
                intervenes=options.intervenes,
                tries_smallest_cure=options.tries_smallest_cure,
            )
            self._fallback = fallback = Fallback(
                loop.program.model, compile_options, faults, events.emit, observer.read_pools, may_change=may_change
            )
            cleanup.callback(fallback.ladder.remove)
            fallback.prepare()
            self.begin_batch = fallback.begin_batch
            self._diagnoser = Diagnoser(
                loop.program, observer.readers, fallback.ladder, faults, finds_parts=options.tries_smallest_cure
            )
            may_stop = options.stops and is_fit
            settings = Settings(
                rungs=traits_of(options.rungs),
                ignore=options.ignore,
                may_stop=may_stop,
                lag=ranks.lag,
                saves_anyway=loop.checkpoints.saves_anyway,
                saves_in_validation=loop.rank == 0,
                tries_smallest_cure=options.tries_smallest_cure,
            )
            self._controller = Controller(settings, RULES)
            self._checkpointer = SaveCoordinator(
                loop.checkpoints, state, ranks, observer, events, keeps_files=is_fit and loop.rank == 0
            )
            self._stopper = Stopper(loop, ranks, self._checkpointer, events, self._controller.main_account)
            self._decisions = Decisions(
                loop, self._controller, observer, fallback, self._diagnoser, self._checkpointer, self._stopper, events
            )
            self._calm = CalmSteps(observer, fallback, events)
            self.end_calm_step = self._calm.end_step
            self.watches_batches = True
            self._series = series = SeriesLog(loop, observer, self._controller, events)
            self._publisher = Publisher(loop, results, observer, fallback, self._controller, ranks, events, series)
            self._publisher.record_start(job=state.job, resumed=resumed is not None, diagnosing=options.intervenes)
            for text in loop.notices:
                events.emit(notice(text, on_all_ranks=True))
            self._cleanup = cleanup.pop_all()
            on_failure.pop_all()

    # One step

    def end_step(self, step: int) -> Due:
        """Read, decide, act, agree and record. Returns whether it has to `checkpoint` or `stop` now.

        Call it only if `end_calm_step` gives False.
        """
        self._events.step = step
        if (times := self._fallback.times) is not None:
            times.end_step(self._diagnoser.running is not None)
        controller, observer, self.watches_batches = self._controller, self._observer, True
        if not (observer.end_step(controller.calm_bands) and controller.is_idle and self._fallback.is_settled):
            self._decisions.decide("step")
        elif observer.steps_run < self._ranks.due_at:
            self._publisher.record_curves()
            self._allow_calm_steps()
            return _NOTHING
        due = self._agree_and_record()
        if not due and controller.is_idle and self._fallback.is_settled:
            self._allow_calm_steps()
        return due

    def _allow_calm_steps(self) -> None:
        self.watches_batches = self._fallback.ladder.is_in_use or self.is_diagnosing
        self._calm.allow(self._controller.calm_bands, self._ranks.due_at - self._observer.steps_run - 1)

    def _agree_and_record(self) -> Due:
        outcome = self._agree()
        self._publisher.record()
        if (times := self._fallback.times) is not None:
            times.begin_step()
        if outcome is None:
            steps = self._ranks.steps_to_own_call
            is_late = steps and self.faults.isolate(Feature.LIMITS, self._controller.can_wait, steps) is False
            return Due.CHECKPOINT if is_late and self._checkpointer.stop_waiting() else _NOTHING
        due = Due.CHECKPOINT if outcome.checkpoint else _NOTHING
        return due | Due.STOP if outcome.stop and not self.is_over else due

    def _agree(self) -> Vote | None:
        fallback, ranks = self._fallback, self._ranks
        vote = Vote(self._stopper.reason is not None, self._checkpointer.take_vote(), fallback.wanted, fallback.settled)
        gap = self.faults.isolate(Feature.LIMITS, self._controller.steps_between_polls) if ranks.lag else None
        is_poll = self._observer.steps_run >= ranks.due_at
        outcome = self.faults.isolate(Feature.RANKS, ranks.vote, vote, math.inf if gap is None else gap)
        if self.faults.is_off(Feature.RANKS):
            outcome = vote
            self.faults.isolate(Feature.LEAVING_RANKS, ranks.go_on_alone)
        if outcome is not None:
            fallback.follow(outcome.rung, outcome.settled_rung, self._events.step)
        if ranks.lag:
            self._publisher.share(is_poll=is_poll)
        if (
            is_poll
            and outcome is not None
            and self.faults.isolate(Feature.SHARING, self._checkpointer.has_request_of_another)
        ):
            return outcome._replace(checkpoint=True)
        return outcome

    # The rest of a run

    def start(self) -> None:
        """Call just before the first step."""
        self._fallback.start(self._state.compile_state, self._loop.first_step)
        found = None
        if self._options.intervenes and self._loop.stage == "fit":
            parts = (self._loop.program, self._options.ignore, self._observer.readers.values(), self._events)
            found = self.faults.isolate(Feature.BETWEEN_FITS, between_fits.compare, *parts)
        self._publisher.start(found or [])
        self._series.begin_training()

    def end_batch(self, *, validating: bool = False) -> None:
        """Call after a batch that ends no step."""
        if validating or not self._calm.end_batch():
            self._observer.read(validating)
        if validating:
            self._series.add_validation_batch()

    def begin_validation(self, *, is_sanity_check: bool) -> None:
        """Within a fit."""
        self._series.begin_validation(is_sanity_check=is_sanity_check)

    def begin_epoch(self) -> None:
        self._series.begin_training()

    def end_validation_batch(self, progress: Callable[[], ValidationProgress]) -> bool:
        """The same in a fit's validation, where it may save. Returns whether this rank has to `stop_in_validation`."""
        is_calm = self._observer.end_validation_batch()
        self._series.add_validation_batch()
        if is_calm:
            return False
        self._decisions.decide("validation_batch", validation=progress())
        if (reason := self._stopper.reason) is not None and reason.is_in_validation:
            return True
        if self._checkpointer.take_vote():
            self._checkpointer.save_in_validation()
        return False

    def end_cycle(self, *, is_epoch: bool) -> None:
        """An epoch or a validation run has ended."""
        self._observer.end_cycle(after_validation=not is_epoch)
        self._decisions.decide("epoch_end" if is_epoch else "validation_end")
        self._series.end_cycle(is_epoch=is_epoch)

    @property
    def is_diagnosing(self) -> bool:
        return self._diagnoser.running is not None

    def note_shape(self, batch_shape: int) -> None:
        """Call with a hash of each batch's shapes, while it `is_diagnosing`."""
        self._diagnoser.note_shape(batch_shape)

    def scalars(self) -> dict[str, float]:
        """The latest point of every curve."""
        return {**self._observer.dense, **self._publisher.curves()}

    def set_awaited(self, is_awaited: bool) -> None:
        """True from a step that has left something due, until that is done or put off for another step."""
        self._ranks.set_awaited(is_awaited)

    def tell(self, message: Message, *, step: int | None = None) -> None:
        """Record what the adapter has done."""
        self._events.step = self._events.step if step is None else step
        self._events.emit(message)

    def first_not_none(self, topic: str, own: Any) -> Any:
        """The lowest rank's value that is not None. Every rank has to call it."""
        return self._stopper.first_not_none(topic, own)

    @property
    def are_ranks_together(self) -> bool:
        return self._ranks.are_together

    def is_failed_allocation(self, error: BaseException) -> bool:
        return out_of_memory.exhausted(error, self._observer) is not None

    @contextlib.contextmanager
    def reading_forward(self) -> Iterator[Callable[[int, int], bool]]:
        """Gives a function that tells if there is room to read on, from the batches read and those to go."""
        watch = ReadingForward()
        self._ranks.set_awaited(True)
        try:
            yield lambda *batches: watch.may_go_on(self._observer.read_again(HOST), *batches)
        finally:
            self._ranks.set_awaited(False)

    def rooms(self) -> dict[str, float]:
        """Return the memory that is left just now, by the type of device."""
        self._observer.read()
        readers = (
            reader
            for reader in self._observer.readers.values()
            if reader.spec.name == HOST or reader is self._observer.device_memory
        )
        return {reading.device.partition(":")[0]: reading.room for reading in (reader.reading() for reader in readers)}

    @property
    def is_over(self) -> bool:
        """Whether no step is left to run."""
        return self._loop.schedule().steps_to_go == 0

    def checkpoint(self) -> None:
        """Save and go on."""
        self._checkpointer.save_for_safety()

    def stop(self) -> MemoryLimitReached | None:
        """Save, on every rank, and return the exception to raise; or None, if the room has come back."""
        self._observer.read()
        self._decisions.decide("before_stop")
        if not self._stopper.is_still_wanted():
            return None
        self._decisions.decide("run_end")
        self._publisher.share_with_all(is_last=False)
        return self._stopper.stop()

    def stop_in_validation(self) -> MemoryLimitReached:
        """Save, on this rank alone, and return the exception to raise."""
        self._is_leaving_alone = True
        return self._stopper.stop_in_validation()

    def save_for_signal(self, number: signal.Signals) -> None:
        """Save before a signal takes effect. Every rank calls it at the same step."""
        self.note_signal(number)
        self._checkpointer.save_for_signal(number.name)
        self._has_saved_for_signal = True

    def save_at_once_for_signal(self, number: signal.Signals, error: BaseException | None = None) -> bool:
        """Do the same in a job of one process, wherever it is. Return False if it cannot be saved just now."""
        saved = self.faults.isolate(Feature.LAST_SAVE, self._checkpointer.save_at_once, error)
        if saved is None or not saved.is_new:
            return False
        self.note_signal(number)
        self._checkpointer.tell_of_signal(number.name, saved)
        return True

    def note_signal(self, number: signal.Signals | None) -> None:
        """Tell `guardtrain run` of a signal that has come, or with None that the run goes on in spite of it."""
        self._has_saved_for_signal = False
        if self._events.supervisor is not None:
            self._events.supervisor.note_signal(number)

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        saved = tuple(self._checkpointer.saver.saved)
        return GuardState(self._state.job, saved, self._fallback.compile_state()).as_plain_data()

    def close(self, error: BaseException | None = None) -> None:
        """End the run, and take off whatever was installed. It waits for other ranks only if there is no `error`."""
        ranks = self._ranks
        is_planned = isinstance(error, MemoryLimitReached) or self._has_saved_for_signal
        is_stop = is_planned and ranks.are_together and not self._is_leaving_alone
        is_clean = error is None or is_stop
        ranks.set_awaited(is_clean)
        with contextlib.ExitStack() as last, self._cleanup as cleanup:
            last.callback(self.faults.isolate, Feature.LEAVING_RANKS, ranks.close, cleanly=is_clean)
            cleanup.callback(self._publisher.end, error, is_failing=not is_clean)
            cleanup.callback(self._diagnoser.close)
            if error is None:
                self._decisions.decide("run_end")
            if is_clean:
                self._publisher.share_with_all(is_last=True)
            elif (
                error is not None
                and self._options.intervenes
                and (exhausted := out_of_memory.exhausted(error, self._observer))
            ):
                self._diagnoser.close()
                if self._options.stops and self._loop.stage == "fit":  # first, since the account takes memory too
                    saved = self.faults.isolate(Feature.LAST_SAVE, self._checkpointer.save_at_once, error)
                    self._decisions.last_save = saved or self._decisions.last_save
                self._observer.read()
                self._decisions.decide("out_of_memory", exhausted)
        if self._loop.stage == "fit":
            between_fits.note_length(self._observer.steps_run)

    def remove_safety_checkpoints(self) -> None:
        """Call once the fit has finished, after the last of its hooks."""
        self._checkpointer.remove_safety_checkpoints()

    def _resumed_state(self) -> GuardState | None:
        if self._loop.saved_state in (None, {}):
            return None
        try:
            return read_state(self._loop.saved_state)
        except ValueError as error:
            self._events.emit(notice(f"the checkpoint's guard state {error}, and is not used.", on_all_ranks=True))
            return None
