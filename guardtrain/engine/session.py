"""One guarded run: a stage of a job, on one rank.

An integration describes its loop as a `TrainingLoop`, and then calls a `Session` in this order::

    session = Session(loop, options, results)
    session.start()
    for epoch in epochs:
        session.begin_epoch()
        for batch in batches:
            if session.watches_batches:
                session.begin_batch()  # and `note_shape`, while it `is_diagnosing`
            train(batch)
            if not ends_a_step:
                session.end_batch()
                session.note_batch(batch)
            elif not session.end_calm_step(step):
                due = session.end_step(step)
                session.note_batch(batch)
                # If something is due, call `set_awaited(True)`, and then, at the next point where the loop can be
                # saved, `stop` or `checkpoint`, and `set_awaited(False)`.

        session.begin_validation(is_sanity_check=False)
        for batch in validation_batches:
            validate(batch)
            if session.end_validation_batch(progress):
                raise session.stop_in_validation()
        session.end_cycle(is_epoch=False)

        session.end_cycle(is_epoch=True)
    session.close(error)  # always, with the exception that ended the run, if any
    session.remove_safety_checkpoints()  # only if the fit has finished

A loop may leave out `note_batch`, and the calls for epochs and validation runs. In a stage other than a fit, each batch
is a step.
"""

import contextlib
import math
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from guardtrain.checkpoint.coordinator import SaveCoordinator
from guardtrain.checkpoint.state import GuardState, read_state
from guardtrain.common.faults import Feature
from guardtrain.common.job_names import new_name
from guardtrain.common.message import Message, notice
from guardtrain.compiling.fallback import CompileOptions, Fallback, traits_of
from guardtrain.compiling.rungs import USER
from guardtrain.diagnosis import between_fits
from guardtrain.diagnosis.diagnoser import Diagnoser
from guardtrain.engine import out_of_memory
from guardtrain.engine.decisions import Decisions
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.failed_allocation import elements_in, read_failure
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.options import Options
from guardtrain.engine.publish.publisher import Publisher
from guardtrain.engine.publish.series_log import SeriesLog
from guardtrain.engine.stopping import Stopper
from guardtrain.engine.training_loop import Due, TrainingLoop
from guardtrain.events import MemoryLimitReached, Results
from guardtrain.log.write.relayed_log import RelayedLog
from guardtrain.policy.controller import Controller
from guardtrain.policy.observations import ValidationProgress
from guardtrain.policy.reading_forward import ReadingForward
from guardtrain.policy.settings import HOST, Settings
from guardtrain.ranks.voting import DistributedRanks, Ranks, RanksWithoutStore, Vote
from guardtrain.sensing.resources import RULES

_NOTHING = Due.NOTHING  # looking a member up is slow, for what runs on every step


class Session:
    """Guards one run, from its start to `close`. The integrations call its own methods, and nothing below it.

    Attributes:
        faults: The faults of this run, each of which switches a feature off.
        begin_batch: Call it before each batch, while `watches_batches` is true.
        end_calm_step: Call it first after each step. It returns True if that is all, as for nearly every healthy step.
        watches_batches: Whether `begin_batch` and `note_shape` have to be called.
    """

    def __init__(self, loop: TrainingLoop, options: Options, results: Results) -> None:
        self._loop = loop
        self._options = options
        self._is_fit = loop.stage == "fit"
        self._is_leaving_alone = False
        self._has_saved_for_signal = False
        self.watches_batches = True
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as cleanup:
            self._events = EventLog(loop, results, options.on_event)
            cleanup.callback(self._events.close)
            self.faults = self._events.faults
            if loop.keeps_log and options.tracks:
                self._events.open()
            elif loop.has_peers and options.tracks:
                self._events.series = RelayedLog(loop.rank)
            self._switch_off_unsupported_features()
            resumed_state = self._resumed_state()
            state = resumed_state or GuardState(loop.log_job or new_name())
            self._state = replace(state, attempt=new_name())

            self._observer = Observer(loop, options, self._events)
            cleanup.callback(self._observer.close)
            self._ranks = self._join_ranks()
            on_failure.callback(self._ranks.close, cleanly=False)
            self._observer.start()

            self._fallback = self._make_fallback()
            cleanup.callback(self._fallback.ladder.remove)
            self._fallback.prepare()
            if loop.is_only_watched:
                self._fallback.ladder.count_earlier_graphs()

            self._set_up_decisions()
            self._set_up_publishing(results, resumed_state)
            self._cleanup = cleanup.pop_all()
            on_failure.pop_all()
        # These two run on every step, and are bound here to save a call.
        self.begin_batch = self._fallback.begin_batch
        self.end_calm_step = self._observer.end_calm_step

    def start(self) -> None:
        """Compile the model, and compare the memory with that of earlier fits. Call it just before the first step."""
        self._fallback.start(self._state.compile_state, self._loop.first_step)
        found = None
        if self._options.intervenes and self._is_fit:
            found = self.faults.isolate(
                Feature.BETWEEN_FITS,
                between_fits.compare,
                self._loop.program,
                self._options.ignore,
                self._observer.readers.values(),
                self._events,
            )
        self._publisher.start(found or [])
        self._series.begin_training()

    # One step

    @property
    def is_diagnosing(self) -> bool:
        """Tell whether a diagnosis is under way."""
        return self._diagnoser.running is not None

    def note_shape(self, batch_shape: int) -> None:
        """Note a hash of a batch's shapes. Call it for each batch while the session `is_diagnosing`."""
        self._diagnoser.note_shape(batch_shape)

    def note_batch(self, batch: Any) -> None:
        """Note the size of a training batch, if it has set the device's peak. Call it after the batch's reading."""
        allocator = self._observer.allocator
        if allocator is not None and allocator.has_new_peak:
            allocator.note_peak_batch(self.faults.isolate(Feature.BATCH_SIZE, elements_in, batch) or 0)

    def end_batch(self) -> None:
        """Read after a training batch that ends no step."""
        self._observer.end_batch()

    def end_step(self, step: int) -> Due:
        """Read, decide, act, agree and record. Return whether `checkpoint` or `stop` has to be called.

        Call it only if `end_calm_step` has returned False.
        """
        self._events.step = step
        self.watches_batches = True
        if self._fallback.times is not None:
            self._fallback.times.end_step(is_slowed=self.is_diagnosing)
        needs_look = self._observer.end_step(self._controller.calm_bands)
        if needs_look or not self._is_idle():
            self._decisions.decide("step")
            self._series.note_spilled()
        elif self._observer.steps_run < self._ranks.due_at:
            self._publisher.record_curves()
            self._allow_calm_steps()
            return _NOTHING
        outcome = self._agree()
        self._publisher.record()
        if self._fallback.times is not None:
            self._fallback.times.begin_step()
        due = self._due_while_waiting() if outcome is None else self._due_after(outcome)
        if not due and self._is_idle():
            self._allow_calm_steps()
        return due

    def _is_idle(self) -> bool:
        return self._controller.is_idle and self._fallback.is_settled

    def _allow_calm_steps(self) -> None:
        ladder = self._fallback.ladder
        self.watches_batches = ladder.is_in_use or self.is_diagnosing
        steps_before_poll = self._ranks.due_at - self._observer.steps_run - 1
        most_steps = min(steps_before_poll, self._series.most_calm_steps)
        self._observer.allow_calm_steps(self._controller.calm_bands, most_steps, ladder, self._fallback.times)

    def _agree(self) -> Vote | None:
        """Return what the ranks have agreed to do after this step, or None if they have not come to it yet."""
        is_poll = self._observer.steps_run >= self._ranks.due_at
        outcome = self._vote()
        if outcome is not None:
            self._fallback.follow(outcome.rung, outcome.settled_rung, self._events.step)
        if self._ranks.lag:
            self._publisher.share(is_poll=is_poll)
        if outcome is None or not is_poll:
            return outcome
        if self.faults.isolate(Feature.SHARING, self._saves.has_request_of_another):
            return outcome._replace(checkpoint=True)
        return outcome

    def _vote(self) -> Vote | None:
        vote = Vote(
            stop=self._stopper.reason is not None,
            checkpoint=self._saves.take_vote(),
            rung=self._fallback.wanted,
            settled_rung=self._fallback.settled,
        )
        gap = self.faults.isolate(Feature.LIMITS, self._controller.steps_between_polls) if self._ranks.lag else None
        outcome = self.faults.isolate(Feature.RANKS, self._ranks.vote, vote, math.inf if gap is None else gap)
        if self.faults.is_off(Feature.RANKS):
            self.faults.isolate(Feature.LEAVING_RANKS, self._ranks.end_agreement)
            return vote
        return outcome

    def _due_after(self, outcome: Vote) -> Due:
        due = Due.CHECKPOINT if outcome.checkpoint else _NOTHING
        if outcome.stop and not self.is_over:
            due |= Due.STOP
        return due

    def _due_while_waiting(self) -> Due:
        """Have this rank save alone, if it has asked the others for a checkpoint and cannot wait for their answer."""
        steps = self._ranks.steps_to_own_request
        if not steps:
            return _NOTHING
        can_wait = self.faults.isolate(Feature.LIMITS, self._controller.can_wait, steps)
        if can_wait is False and self._saves.stop_waiting():
            return Due.CHECKPOINT
        return _NOTHING

    # Epochs and validation runs

    def begin_epoch(self) -> None:
        """Note that an epoch begins."""
        self._series.begin_training()

    def begin_validation(self, *, is_sanity_check: bool) -> None:
        """Note that a validation run begins within a fit."""
        if self._observer.allocator is not None:
            self._observer.allocator.begin_validation()
        self._series.begin_validation(is_sanity_check=is_sanity_check)

    def end_validation_batch(self, progress: Callable[[], ValidationProgress]) -> bool:
        """Read after a batch of a fit's validation, and perhaps save. Return whether to `stop_in_validation`."""
        needs_look = self._observer.end_validation_batch()
        self._publisher.record_validation_batch()
        if not needs_look:
            return False
        self._decisions.decide("validation_batch", validation=progress())
        self._series.note_spilled()
        reason = self._stopper.reason
        if reason is not None and reason.is_in_validation:
            return True
        if self._saves.take_vote():
            self._saves.save_in_validation()
        return False

    def end_unsaved_batch(self, progress: Callable[[], ValidationProgress]) -> None:
        """Read after a batch of a fit's validation at which nothing may be saved, as in a sanity check."""
        needs_look = self._observer.end_validation_batch()
        self._publisher.record_validation_batch()
        if needs_look and self._options.spill:
            self._decisions.decide("sanity_batch", validation=progress())
            self._series.note_spilled()

    def end_cycle(self, *, is_epoch: bool) -> None:
        """Read and decide at the end of an epoch, or of a validation run."""
        self._observer.end_cycle(after_validation=not is_epoch)
        self._decisions.decide("epoch_end" if is_epoch else "validation_end")
        self._series.note_spilled()
        self._publisher.record_cycle_end(is_epoch=is_epoch)

    # Saving and stopping

    def set_awaited(self, is_awaited: bool) -> None:
        """Have the other ranks wait for this one, from a step that left something due until that is done or put off."""
        self._ranks.set_awaited(is_awaited)

    def checkpoint(self) -> None:
        """Save a safety checkpoint, after which the run continues."""
        self._saves.save_for_safety()

    def stop(self) -> MemoryLimitReached | None:
        """Save, on every rank, and return the exception to raise. Return None if the room has come back."""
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
        self._saves.save_for_signal(number.name)
        self._has_saved_for_signal = True

    def save_at_once_for_signal(self, number: signal.Signals, error: BaseException | None = None) -> bool:
        """Save a job of one process for a signal, wherever it is. Return False if it cannot be saved just now."""
        saved = self.faults.isolate(Feature.LAST_SAVE, self._saves.save_at_once, error)
        if saved is None or not saved.is_new:
            return False
        self.note_signal(number)
        self._saves.tell_of_signal(number.name, saved)
        return True

    def note_signal(self, number: signal.Signals | None) -> None:
        """Tell `guardtrain run` of a signal that has come, or with None that the run continues in spite of it."""
        self._has_saved_for_signal = False
        if self._events.supervisor is not None:
            self._events.supervisor.note_signal(number)

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of the guard."""
        saved = tuple(self._saves.store.saved)
        return replace(self._state, saved=saved, compile_state=self._fallback.compile_state()).as_plain_data()

    # What an integration may ask at any time

    @property
    def is_over(self) -> bool:
        """Tell whether no step is left to run."""
        return self._loop.schedule().steps_to_go == 0

    @property
    def can_ranks_agree(self) -> bool:
        """Tell whether the ranks can still agree."""
        return self._ranks.can_agree

    def first_not_none(self, topic: str, own: Any) -> Any:
        """Return the lowest rank's value that is not None. Every rank has to call it."""
        return self._stopper.first_not_none(topic, own)

    def scalars(self) -> dict[str, float]:
        """Return the latest point of every curve."""
        return {**self._observer.dense, **self._publisher.curves()}

    def tell(self, message: Message, *, step: int | None = None) -> None:
        """Record, as an event, what the integration has done."""
        if step is not None:
            self._events.step = step
        self._events.emit(message)

    def is_failed_allocation(self, error: BaseException) -> bool:
        """Tell whether an exception means that memory ran out."""
        return out_of_memory.exhausted(error, self._observer) is not None

    def spilled_and_needed(self) -> list[Any]:
        """List the holders that have been spilled and are no leak, and that a resume thus has to bring back."""
        return [holder for _, holder in self._loop.program.find(self._controller.spilled_and_needed())]

    def rooms(self) -> dict[str, float]:
        """Return the memory that is left just now, by the type of device."""
        self._observer.read()
        readers = filter(None, [self._observer.readers[HOST], self._observer.device_memory])
        return {reader.device.partition(":")[0]: reader.reading().room for reader in readers}

    @contextlib.contextmanager
    def reading_forward(self) -> Iterator[Callable[[int, int], bool]]:
        """Give a function that tells whether there is room to read on, from the batches read and those to go."""
        watch = ReadingForward()
        self._ranks.set_awaited(True)
        try:
            yield lambda batches_read, to_go: watch.may_continue(self._observer.read_again(HOST), batches_read, to_go)
        finally:
            self._ranks.set_awaited(False)

    # The end

    def close(self, error: BaseException | None = None) -> None:
        """End the run, and take off whatever was installed.

        It waits for the other ranks only if there is no `error`, or if all of them end with it.
        """
        is_planned = isinstance(error, MemoryLimitReached) or self._has_saved_for_signal
        do_all_stop = is_planned and self._ranks.can_agree and not self._is_leaving_alone
        is_clean = error is None or do_all_stop
        self._ranks.set_awaited(is_clean)
        with contextlib.ExitStack() as last, self._cleanup as cleanup:
            last.callback(self.faults.isolate, Feature.LEAVING_RANKS, self._ranks.close, cleanly=is_clean)
            cleanup.callback(self._publisher.end, error, is_failing=not is_clean)
            cleanup.callback(self._diagnoser.close)
            if error is None:
                self._decisions.decide("run_end")
            if is_clean:
                self._series.end()
                self._publisher.share_with_all(is_last=True)
            elif error is not None and self._options.intervenes:
                self._explain_if_out_of_memory(error)
        if self._is_fit:
            between_fits.note_length(self._observer.steps_run)

    def remove_safety_checkpoints(self) -> None:
        """Delete the safety checkpoints. Call it once the fit has finished, after the last of its hooks."""
        self._saves.remove_safety_checkpoints()

    def _explain_if_out_of_memory(self, error: BaseException) -> None:
        exhausted = out_of_memory.exhausted(error, self._observer)
        if exhausted is None:
            return
        self._diagnoser.close()
        failure = None
        if exhausted != HOST:
            failure = self.faults.isolate(Feature.OUT_OF_MEMORY, read_failure, error, self._loop.program)
        if self._options.stops and self._is_fit:  # the save comes first, since the explanation takes memory too
            saved = self.faults.isolate(Feature.LAST_SAVE, self._saves.save_at_once, error)
            if saved is not None:
                self._decisions.last_save = saved
        if self._observer.allocator is not None:
            self._observer.allocator.note_failure()
        self._observer.read()
        self._decisions.decide("out_of_memory", exhausted, failure=failure)

    # Setting up

    def _switch_off_unsupported_features(self) -> None:
        """Check that torch has the private names of each feature that this run would use."""
        options = self._options
        is_used = {
            Feature.COMPILING: options.compiles,
            Feature.DIAGNOSIS: options.intervenes,
            Feature.SPILLING: bool(options.spill),
            Feature.RANKS: self._loop.has_peers,
            Feature.CHECKPOINT_SIZE: options.intervenes and self._loop.checkpoints.writer is not None,
            Feature.CONTENTS: self._events.series is not None,
        }
        self._events.require(feature for feature in is_used if is_used[feature])
        if self.faults.is_off(Feature.COMPILING):  # or the results would name a rung that never ran
            self._options = replace(options, rungs=[USER])

    def _resumed_state(self) -> GuardState | None:
        if self._loop.saved_state in (None, {}):
            return None
        try:
            return read_state(self._loop.saved_state)
        except ValueError as error:
            self._events.emit(notice(f"the checkpoint's guard state {error}, and is not used.", on_all_ranks=True))
            return None

    def _join_ranks(self) -> Ranks:
        loop = self._loop
        if not loop.has_peers:
            return Ranks(loop.rank, loop.world_size)
        if self.faults.is_off(Feature.RANKS):
            return RanksWithoutStore(loop.rank, loop.world_size)
        return DistributedRanks(loop.rank, loop.world_size, self._observer, self._events)

    def _make_fallback(self) -> Fallback:
        options = self._options
        compile_options = CompileOptions(
            options.rungs,
            compiles=options.compiles,
            intervenes=options.intervenes,
            tries_smallest_cure=options.tries_smallest_cure,
        )
        model = self._loop.program.given_model
        return Fallback(
            nn.Module() if model is None else model,  # the ladder keeps it, so it must be none that was only found
            compile_options,
            self.faults,
            self._events.emit,
            self._observer.read_pools,
            may_change=self._is_fit or self._loop.world_size == 1,  # the ranks have to agree on a rung
        )

    def _set_up_decisions(self) -> None:
        """Build the controller, and everything that carries out its actions."""
        loop = self._loop
        options = self._options
        settings = Settings(
            rungs=traits_of(options.rungs),
            ignore=options.ignore,
            may_stop=options.stops and self._is_fit,
            lag=self._ranks.lag,
            saves_anyway=loop.checkpoints.saves_anyway,
            saves_in_validation=loop.rank == 0,
            tries_smallest_cure=options.tries_smallest_cure,
        )
        self._controller = Controller(settings, RULES)
        self._diagnoser = Diagnoser(
            loop.program,
            self._observer.readers,
            self._fallback.ladder,
            self.faults,
            finds_parts=options.tries_smallest_cure,
        )
        self._saves = SaveCoordinator(
            loop.checkpoints,
            self._state,
            self._ranks,
            self._observer,
            self._events,
            keeps_files=self._is_fit and loop.rank == 0,
        )
        self._stopper = Stopper(loop, self._ranks, self._saves, self._events, self._controller.main_account)
        self._decisions = Decisions(
            loop,
            spill_folder=options.spill if isinstance(options.spill, str) else None,
            controller=self._controller,
            observer=self._observer,
            fallback=self._fallback,
            diagnoser=self._diagnoser,
            saves=self._saves,
            stopper=self._stopper,
            events=self._events,
        )

    def _set_up_publishing(self, results: Results, resumed: GuardState | None) -> None:
        """Build what keeps the results and the log, and record the run's start."""
        self._series = SeriesLog(self._loop, self._observer, self._controller, self._events)
        self._publisher = Publisher(
            self._loop,
            results,
            observer=self._observer,
            fallback=self._fallback,
            controller=self._controller,
            ranks=self._ranks,
            events=self._events,
            series=self._series,
        )
        self._publisher.record_start(self._state, resumed=resumed, diagnosing=self._options.intervenes)
        for text in self._loop.notices:
            self._events.emit(notice(text, on_all_ranks=True))
