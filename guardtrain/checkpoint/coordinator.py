"""A run's saves: safety checkpoints, after which it goes on, and the last one, at a stop or a failed allocation."""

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
from guardtrain.ranks.store import RanksApart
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
    """The checkpoint to resume from, if there is one, and the rows that a card has on it."""

    path: str | None
    rows: Rows
    is_new: bool = False


class _SaveRequest(NamedTuple):
    """Why a rank wants a safety checkpoint."""

    rank: int
    why: str
    is_needed: bool


class SaveCoordinator:
    """Every rank has one."""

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
        self.saver = CheckpointStore(
            backend.folder,
            state.job,
            list(state.saved),
            backend.pointer,
            events.faults,
            rank=ranks.rank if ranks.world_size > 1 else None,
            keeps_files=keeps_files,
            first=ranks.first_not_none,
            note_saved=backend.note_saved,
        )
        self._wanted: Checkpoint | None = None
        self._request_of_another: _SaveRequest | None = None
        self._has_voted = self._cannot_wait = False
        self._for_safety: list[str] = []
        self._saved_at = -1
        self._has_warned = self._has_failed = False

    def ask_for(self, checkpoint: Checkpoint) -> None:
        self._wanted, self._has_voted = checkpoint, False

    def take_vote(self) -> bool:
        """True once for each `ask_for`."""
        is_new, self._has_voted = self._wanted is not None and not self._has_voted, True
        return is_new

    def has_request_of_another(self) -> bool:
        """Whether rank 0 has to `save_for_safety` for a rank from which it has parted."""
        if self._ranks.rank == 0 and not self._ranks.are_together and (inbox := self._ranks.inbox):
            with contextlib.suppress(RanksApart):
                if wish := inbox.take_save_request():
                    self._request_of_another = _SaveRequest(*wish)
                    return True
        return False

    def stop_waiting(self) -> bool:
        """The ranks meet too late, after a sudden leak. Returns whether this one has to `save_for_safety` alone."""
        self._cannot_wait = self._wanted is not None
        return self._cannot_wait

    def save_for_safety(self) -> None:
        """Every rank calls it at the same step. If they cannot agree, rank 0 saves alone, for any of them."""
        writer, cannot_wait, self._cannot_wait = self._backend.writer, self._cannot_wait, False
        if writer is None:
            return
        # The user's own callback may have saved this step since the wish was made.
        is_possible = writer.steps_since_users() > 0 and self._meter.has_room_to_save()
        if not cannot_wait:
            self._save_together(writer, is_possible=is_possible)
        elif is_possible and writer.write_alone is not None:
            self._save_alone_for(self._take_request())

    def save_in_validation(self) -> None:
        """The same on this rank alone."""
        self._save_alone_for(self._take_request())

    def save_at_stop(self, *, fits: bool) -> ResumePoint:
        """Every rank calls it at the same step."""
        writer = self._backend.writer
        if writer is None:
            return self.without_saving(self._backend.why_no_writer)
        return self._last(self._save(writer, alone=False)) if fits else self.without_saving(_NO_ROOM)

    def save_at_once(self, error: BaseException | None = None, *, fits: bool = True) -> ResumePoint:
        """Where no other rank can be waited for: in a validation run, after a failed allocation, or when apart."""
        writer = self._backend.writer
        if writer is None:
            return self.without_saving(self._backend.why_no_writer)
        if self._saved_at == self._meter.steps_run:
            return self._last(SaveResult(self.saver.saved[-1]))
        if obstacle := self._obstacle(writer, error) or (None if fits else _NO_ROOM):
            return self.without_saving(obstacle)
        return self._last(self._save(writer, alone=True))

    def save_for_signal(self, name: str) -> None:
        """Every rank calls it at the same step. If they cannot agree, rank 0 saves alone."""
        saved = self.save_at_stop(fits=True) if self._ranks.are_together else None
        if self._ranks.rank == 0 and not self._ranks.are_together and not (saved and saved.is_new):
            saved = self.save_at_once()
        if saved is not None:
            self.tell_of_signal(name, saved)

    def tell_of_signal(self, name: str, saved: ResumePoint) -> None:
        card = Card.of(f"{name} has come, after step {self._events.step:,}.", saved.rows)
        kind: Kind = "checkpoint" if saved.is_new else "notice"
        self._events.emit(Message(kind, card, checkpoint=saved.path, on_all_ranks=self._ranks.are_together))

    def remove_safety_checkpoints(self) -> None:
        self.saver.remove(self._for_safety)

    def _take_request(self) -> _SaveRequest | None:
        wanted, self._wanted = self._wanted, None
        return _SaveRequest(self._ranks.rank, _describe_risk(wanted), wanted.is_needed) if wanted else None

    def _save_together(self, writer: CheckpointWriter, *, is_possible: bool) -> None:
        own, of_another, self._request_of_another = self._take_request(), self._request_of_another, None
        try:
            veto, wish = (
                self._ranks.first_not_none("veto", not is_possible or None),
                self._ranks.first_not_none("wish", own),
            )
        except RanksApart:
            if self._ranks.rank:
                self._leave_for_rank_zero(own)
            elif is_possible:
                self._save_alone_for(own or of_another)
            return
        if wish and not veto:
            self._tell(self._save(writer, alone=False), _SaveRequest(*wish), on_all_ranks=True)

    def _leave_for_rank_zero(self, wish: _SaveRequest | None) -> None:
        if wish and (inbox := self._ranks.inbox):
            with contextlib.suppress(RanksApart):
                inbox.leave_save_request(wish)

    def _save_alone_for(self, wish: _SaveRequest | None) -> None:
        writer = self._backend.writer
        if wish is not None and writer is not None and self._obstacle(writer, None) is None:
            self._tell(self._save(writer, alone=True), wish, on_all_ranks=False)

    def _obstacle(self, writer: CheckpointWriter, error: BaseException | None) -> str | None:
        if not self._meter.steps_run:
            return "no step has finished yet"
        if self._ranks.world_size > 1 and writer.write_alone is None:
            return "this rank may not have all of the weights and the optimizer's state"
        obstacle = self._faults.isolate(Feature.WEIGHTS, writer.obstacle, error)
        return "the guard cannot tell whose weights these are" if self._faults.is_off(Feature.WEIGHTS) else obstacle

    def _tell(self, saved: SaveResult, wish: _SaveRequest, *, on_all_ranks: bool) -> None:
        if saved.path is not None:
            level = logging.DEBUG if self._for_safety else logging.INFO  # they come ever closer, and are all alike
            self._for_safety = [*self._for_safety[-1:], saved.path]
            where = f"on rank {wish.rank} " if self._ranks.world_size > 1 else ""
            card = Card.of(f"saved a checkpoint, and the job goes on: {where}{wish.why}", [("Saved", saved.path)])
            level = logging.WARNING if wish.is_needed and not self._has_warned else level
            self._has_warned |= wish.is_needed
            message = Message("checkpoint", card, level=level, checkpoint=saved.path, on_all_ranks=on_all_ranks)
            self._events.emit(message)
        elif not self._has_failed:
            self._has_failed = True
            text = f"a safety checkpoint failed ({saved.failure}). Any earlier one is intact. The guard will try again."
            self._events.emit(notice(text, on_all_ranks=on_all_ranks))

    def _save(self, writer: CheckpointWriter, *, alone: bool) -> SaveResult:
        saver, step = self.saver, self._events.step
        with self._meter.saving() as note_success:
            if alone and self._ranks.world_size > 1 and writer.write_alone is not None:
                saved = saver.save_alone(writer.write_alone, step)
            else:
                may_wait = writer.may_have_collectives and self._ranks.lag > 0
                saved = saver.save(writer.write, step, may_have_collectives=may_wait)
            if saved.path is not None:
                self._saved_at = self._meter.steps_run
                note_success()
        return saved

    def _last(self, saved: SaveResult) -> ResumePoint:
        if saved.path is None:
            return self.without_saving(f"the save failed ({saved.failure})")
        rows = [("Saved", saved.path), self._resume_row(), ("But", self._backend.resume_caveat())]
        return ResumePoint(saved.path, rows, is_new=True)

    def without_saving(self, reason: str) -> ResumePoint:
        if not self._for_safety:
            return ResumePoint(
                None, [("Saved", f"nothing, since {reason}. Resume from your last checkpoint, if you have one")]
            )
        ago, path = self._meter.steps_run - self._saved_at, self._for_safety[-1]
        saved = f"{path}\nis {format_count(ago, 'step')} old. There is no newer one, since {reason}"
        return ResumePoint(path, [("Saved", saved), self._resume_row()])

    def _resume_row(self) -> tuple[str, str]:
        return "Resume", self._backend.resume_hint.format(folder=self._backend.folder)


def _describe_risk(checkpoint: Checkpoint) -> str:
    spec, reading = resources.BY_NAME[checkpoint.resource], checkpoint.reading
    left = f"{spec.format(max(0, reading.room))} is left under {spec.describe_limit(reading)}"
    return f"{spec.describe(reading)} is at {spec.format(reading.level)}, and {left}."
