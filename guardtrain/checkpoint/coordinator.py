"""Who saves, and what the user is told: safety checkpoints, after which the job continues, and the last save of a run.

Ranks save together wherever they can, since a checkpoint may need all of them. One rank saves alone where the others
cannot be waited for: in a validation run, after a failed allocation, when a sudden leak leaves no time for the next
poll, and once the agreement has ended. That works only if the rank has the whole checkpoint.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from guardtrain.checkpoint.backend import CheckpointBackend, CheckpointWriter
from guardtrain.checkpoint.state import GuardState
from guardtrain.checkpoint.store import CheckpointStore, SaveResult
from guardtrain.common.cards import Card, Rows, format_count
from guardtrain.common.faults import Feature
from guardtrain.common.message import EventSink, Message, notice
from guardtrain.events import Kind
from guardtrain.policy.actions import Checkpoint
from guardtrain.ranks.store import AgreementEnded
from guardtrain.ranks.voting import Ranks
from guardtrain.sensing import resources

_NO_ROOM = "a checkpoint no longer fits in memory"


class SaveMeter(Protocol):
    """What measures the memory and the time around a save."""

    steps_run: int

    def has_room_to_save(self) -> bool:
        """Tell whether a save fits in memory just now."""

    def saving(self) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Measure the save within the context, which gives a function to call if the save has worked."""


class ResumePoint(NamedTuple):
    """The checkpoint to resume from, if there is one, and the rows that a card has on it.

    Attributes:
        is_new: Whether the checkpoint has every step that has run.
    """

    path: str | None
    rows: Rows
    is_new: bool = False


class _SaveRequest(NamedTuple):
    """Why a rank wants a safety checkpoint."""

    rank: int
    why: str
    is_needed: bool


class SaveCoordinator:
    """Carries out one rank's side of each save of a run, and records the events for them.

    Args:
        keeps_files: Whether this rank marks and prunes the checkpoints that all ranks save together.
    """

    def __init__(
        self,
        backend: CheckpointBackend,
        state: GuardState,
        ranks: Ranks,
        meter: SaveMeter,
        events: EventSink,
        *,
        keeps_files: bool,
    ) -> None:
        self._backend = backend
        self._ranks = ranks
        self._meter = meter
        self._events = events
        self._faults = events.faults
        self.store = CheckpointStore(
            backend.folder,
            state.job,
            list(state.saved),
            backend.pointer,
            events.faults,
            rank=ranks.rank if ranks.world_size > 1 else None,
            keeps_files=keeps_files,
            first_not_none=ranks.first_not_none,
            note_saved=backend.note_saved,
        )
        self._wanted: Checkpoint | None = None
        self._request_of_another: _SaveRequest | None = None
        self._has_voted = False
        self._cannot_wait = False
        self._safety_checkpoints: list[str] = []  # the last two
        self._saved_at = -1  # how many steps had run at the last save that worked
        self._has_warned = False
        self._has_told_of_failure = False

    # Safety checkpoints

    def ask_for(self, checkpoint: Checkpoint) -> None:
        """Note that this rank's policy wants a safety checkpoint."""
        self._wanted = checkpoint
        self._has_voted = False

    def take_vote(self) -> bool:
        """Tell whether this rank votes for a checkpoint, which it does once for each `ask_for`."""
        is_new = self._wanted is not None and not self._has_voted
        self._has_voted = True
        return is_new

    def has_request_of_another(self) -> bool:
        """Tell whether this is rank 0, and has to `save_for_safety` for a rank with which it can no longer agree."""
        inbox = self._ranks.inbox
        if self._ranks.rank != 0 or self._ranks.can_agree or inbox is None:
            return False
        with contextlib.suppress(AgreementEnded):
            if request := inbox.take_save_request():
                self._request_of_another = _SaveRequest(*request)
                return True
        return False

    def stop_waiting(self) -> bool:
        """Give up on a poll that comes too late. Return whether this rank has to `save_for_safety` now, alone."""
        self._cannot_wait = self._wanted is not None
        return self._cannot_wait

    def save_for_safety(self) -> None:
        """Save a safety checkpoint. Every rank calls it at the same step, except after `stop_waiting`.

        If the ranks can no longer agree, rank 0 saves alone, for any of them.
        """
        cannot_wait = self._cannot_wait
        self._cannot_wait = False
        writer = self._backend.writer
        if writer is None:
            return
        # The user's own callback may have saved this step since the request was made.
        can_save = writer.steps_since_users() > 0 and self._meter.has_room_to_save()
        if not cannot_wait:
            self._save_together(writer, can_save=can_save)
        elif can_save and writer.write_alone is not None:
            self._save_alone_for(self._take_request())

    def save_in_validation(self) -> None:
        """Save a safety checkpoint on this rank alone, since ranks run different numbers of validation batches."""
        self._save_alone_for(self._take_request())

    def remove_safety_checkpoints(self) -> None:
        """Delete this run's safety checkpoints, once the fit has finished."""
        self.store.remove(self._safety_checkpoints)

    def _take_request(self) -> _SaveRequest | None:
        wanted = self._wanted
        self._wanted = None
        if wanted is None:
            return None
        return _SaveRequest(self._ranks.rank, _describe_risk(wanted), wanted.is_needed)

    def _save_together(self, writer: CheckpointWriter, *, can_save: bool) -> None:
        own_request = self._take_request()
        request_of_another = self._request_of_another
        self._request_of_another = None
        try:
            all_can_save = self._ranks.all("can_save", can_save)
            request = self._ranks.first_not_none("request", own_request)
        except AgreementEnded:
            if self._ranks.rank != 0:
                self._leave_for_rank_zero(own_request)
            elif can_save:
                self._save_alone_for(own_request or request_of_another)
            return
        if request and all_can_save:
            result = self._save(writer, alone=False)
            self._tell(result, _SaveRequest(*request), on_all_ranks=True)

    def _leave_for_rank_zero(self, request: _SaveRequest | None) -> None:
        inbox = self._ranks.inbox
        if request is not None and inbox is not None:
            with contextlib.suppress(AgreementEnded):
                inbox.leave_save_request(request)

    def _save_alone_for(self, request: _SaveRequest | None) -> None:
        writer = self._backend.writer
        if request is not None and writer is not None and self._obstacle_to_saving_alone(writer, error=None) is None:
            result = self._save(writer, alone=True)
            self._tell(result, request, on_all_ranks=False)

    def _tell(self, result: SaveResult, request: _SaveRequest, *, on_all_ranks: bool) -> None:
        if result.path is not None:
            self._note_safety_checkpoint(result.path, request, on_all_ranks=on_all_ranks)
        elif not self._has_told_of_failure:
            self._has_told_of_failure = True
            failure = result.failure
            text = f"a safety checkpoint failed ({failure}). Any earlier one is intact. The guard will try again."
            self._events.emit(notice(text, on_all_ranks=on_all_ranks))

    def _note_safety_checkpoint(self, path: str, request: _SaveRequest, *, on_all_ranks: bool) -> None:
        if request.is_needed and not self._has_warned:
            self._has_warned = True
            level = logging.WARNING
        elif self._safety_checkpoints:
            level = logging.DEBUG  # they come ever closer, and are all alike
        else:
            level = logging.INFO
        self._safety_checkpoints = [*self._safety_checkpoints[-1:], path]
        where = f"on rank {request.rank} " if self._ranks.world_size > 1 else ""
        card = Card.of(f"saved a checkpoint, and the job goes on: {where}{request.why}", [("Saved", path)])
        self._events.emit(Message("checkpoint", card, level=level, checkpoint=path, on_all_ranks=on_all_ranks))

    # The last save of a run

    def save_at_stop(self, *, fits: bool) -> ResumePoint:
        """Save before a stop, if a checkpoint still `fits` in memory. Every rank calls it at the same step."""
        writer = self._backend.writer
        if writer is None:
            return self.without_saving(self._backend.why_no_writer)
        if not fits:
            return self.without_saving(_NO_ROOM)
        return self._resume_point(self._save(writer, alone=False))

    def save_at_once(self, error: BaseException | None = None, *, fits: bool = True) -> ResumePoint:
        """Save on this rank alone, where no other can be waited for. `error` is what ends the fit, if anything does."""
        writer = self._backend.writer
        if writer is None:
            return self.without_saving(self._backend.why_no_writer)
        if self._saved_at == self._meter.steps_run:
            return self._resume_point(SaveResult(self.store.saved[-1]))
        if obstacle := self._obstacle_to_saving_alone(writer, error):
            return self.without_saving(obstacle)
        if not fits:
            return self.without_saving(_NO_ROOM)
        return self._resume_point(self._save(writer, alone=True))

    def save_for_signal(self, name: str) -> None:
        """Save at a signal. Every rank calls it at the same step. If they can no longer agree, rank 0 saves alone."""
        point = None
        if self._ranks.can_agree:
            point = self.save_at_stop(fits=True)
        has_saved = point is not None and point.is_new
        if not has_saved and not self._ranks.can_agree and self._ranks.rank == 0:  # it may have ended in that save
            point = self.save_at_once()
        if point is not None:
            self.tell_of_signal(name, point)

    def tell_of_signal(self, name: str, saved: ResumePoint) -> None:
        """Record that a signal has come, and what the job can resume from."""
        card = Card.of(f"received {name} after step {self._events.step:,}.", saved.rows)
        kind: Kind = "checkpoint" if saved.is_new else "notice"
        self._events.emit(Message(kind, card, checkpoint=saved.path, on_all_ranks=self._ranks.can_agree))

    def without_saving(self, reason: str) -> ResumePoint:
        """Return the last safety checkpoint, if there is one, with the reason why nothing newer was saved."""
        if not self._safety_checkpoints:
            text = f"nothing, since {reason}. Resume from your last checkpoint, if you have one"
            return ResumePoint(None, [("Saved", text)])
        path = self._safety_checkpoints[-1]
        age = format_count(self._meter.steps_run - self._saved_at, "step")
        text = f"{path}\nis {age} old. There is no newer one, since {reason}"
        return ResumePoint(path, [("Saved", text), self._resume_row()])

    def _resume_point(self, result: SaveResult) -> ResumePoint:
        if result.path is None:
            return self.without_saving(f"the save failed ({result.failure})")
        if reason := self._backend.why_no_resume():
            return ResumePoint(result.path, [("Saved", result.path), ("Resume", reason)], is_new=True)
        rows = [("Saved", result.path), self._resume_row(), ("But", self._backend.resume_caveat())]
        return ResumePoint(result.path, rows, is_new=True)

    def _resume_row(self) -> tuple[str, str]:
        return "Resume", self._backend.resume_hint.format(folder=self._backend.folder)

    # Any save

    def _obstacle_to_saving_alone(self, writer: CheckpointWriter, error: BaseException | None) -> str | None:
        if not self._meter.steps_run:
            return "no step has finished yet"
        if self._ranks.world_size > 1 and writer.write_alone is None:
            return "this rank may not have all of the weights and the optimizer's state"
        obstacle = self._faults.isolate(Feature.WEIGHTS, writer.obstacle, error)
        if self._faults.is_off(Feature.WEIGHTS):
            return "the guard cannot tell whether the weights are those of a finished step"
        return obstacle

    def _save(self, writer: CheckpointWriter, *, alone: bool) -> SaveResult:
        step = self._events.step
        with self._meter.saving() as note_success:
            if alone and self._ranks.world_size > 1 and writer.write_alone is not None:
                result = self.store.save_alone(writer.write_alone, step)
            else:
                has_other_ranks = self._ranks.lag > 0
                may_have_collectives = writer.may_have_collectives and has_other_ranks
                result = self.store.save(writer.write, step, may_have_collectives=may_have_collectives)
            if result.path is not None:
                self._saved_at = self._meter.steps_run
                note_success()
        return result


def _describe_risk(checkpoint: Checkpoint) -> str:
    spec = resources.BY_NAME[checkpoint.resource]
    reading = checkpoint.reading
    left = f"{spec.format(max(0, reading.room))} is left under {spec.describe_limit(reading)}"
    return f"{spec.describe(reading)} is at {spec.format(reading.resident)}, and {left}."
