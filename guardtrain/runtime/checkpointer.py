"""A run's saves: safety checkpoints, after which it goes on, and the last one, at a stop or a failed allocation."""

import logging
from typing import NamedTuple

from guardtrain import messages
from guardtrain.faults import Part
from guardtrain.messages import Message
from guardtrain.outputs.cards import Card, Rows
from guardtrain.policy.actions import Checkpoint
from guardtrain.remedies.save import Saved, Saver
from guardtrain.runtime.event_log import EventLog
from guardtrain.runtime.observer import Observer
from guardtrain.runtime.ranks import Ranks
from guardtrain.runtime.run import Run, Writer
from guardtrain.runtime.saved_state import SavedState

_NO_ROOM = "a checkpoint no longer fits in memory"
_APART = "the ranks can no longer save together"


class LastSave(NamedTuple):
    """The checkpoint to resume from, if there is one, and the rows that a card has on it."""

    path: str | None
    rows: Rows


class _Wish(NamedTuple):
    """One rank's part in a safety checkpoint. It is plain data, since the other ranks get it."""

    why: str | None
    is_needed: bool
    is_possible: bool


class Checkpointer:
    """Every rank has one."""

    def __init__(self, run: Run, state: SavedState, ranks: Ranks, observer: Observer, events: EventLog) -> None:
        self._run, self._ranks, self._observer, self._events, self._faults = run, ranks, observer, events, events.faults
        keeps_files = run.stage == "fit" and run.rank == 0
        of_the_job = (run.folder, state.job, list(state.saved), run.user_folders)
        self.saver = Saver(*of_the_job, events.faults, keeps_files=keeps_files, gather=ranks.gather)
        self._wanted: Checkpoint | None = None
        self._has_voted = False
        self._for_safety: list[str] = []
        self._saved_at = -1
        self._has_warned = self._has_failed = False

    @property
    def are_ranks_together(self) -> bool:
        return self._run.world_size == 1 or not self._faults.is_off(Part.RANKS)

    def ask_for(self, checkpoint: Checkpoint) -> None:
        self._wanted, self._has_voted = checkpoint, False

    def take_vote(self) -> bool:
        """True once for each `ask_for`."""
        is_new, self._has_voted = self._wanted is not None and not self._has_voted, True
        return is_new

    def save_for_safety(self) -> None:
        """Every rank calls it at the same step."""
        wanted, self._wanted, writer = self._wanted, None, self._run.writer
        if writer is None or not self.are_ranks_together:
            return
        # The user's own callback may have saved this step since the wish was made.
        is_possible = writer.steps_since_users() > 0 and self._observer.has_room_to_save()
        own = _Wish(messages.describe_risk(wanted) if wanted else None, bool(wanted and wanted.is_needed), is_possible)
        wishes = self._faults.attempt(Part.RANKS, self._ranks.gather, own) if self._ranks.lag else [own]
        if not wishes or not all(each.is_possible for each in wishes) or not any(each.why for each in wishes):
            return
        rank, wish = next((rank, each) for rank, each in enumerate(wishes) if each.why)
        self._tell(self._save(writer, alone=False), rank, wish, on_all_ranks=True)

    def save_in_validation(self) -> None:
        """The same on this rank alone."""
        wanted, self._wanted, writer = self._wanted, None, self._run.writer
        if wanted is not None and writer is not None and self._obstacle(writer, None) is None:
            wish = _Wish(messages.describe_risk(wanted), wanted.is_needed, is_possible=True)
            self._tell(self._save(writer, alone=True), self._run.rank, wish, on_all_ranks=False)

    def save_at_stop(self, *, fits: bool) -> LastSave:
        """Every rank calls it at the same step."""
        writer = self._run.writer
        if writer is None:
            return self._nothing("no `save` was given")
        if not self.are_ranks_together:
            return self._nothing(_APART)
        return self._last(self._save(writer, alone=False)) if fits else self._nothing(_NO_ROOM)

    def save_at_once(self, error: BaseException | None = None, *, fits: bool = True) -> LastSave:
        """In a validation run or after a failed allocation, where no other rank can be waited for."""
        writer = self._run.writer
        if writer is None:
            return self._nothing("no `save` was given")
        if self._saved_at == self._observer.steps_run:
            return self._last(Saved(self._for_safety[-1]))
        if obstacle := self._obstacle(writer, error) or (None if fits else _NO_ROOM):
            return self._nothing(obstacle)
        return self._last(self._save(writer, alone=True))

    def remove_safety_checkpoints(self) -> None:
        self.saver.remove(self._for_safety)

    def _obstacle(self, writer: Writer, error: BaseException | None) -> str | None:
        if not self._observer.steps_run:
            return "no step has finished yet"
        if self._run.world_size > 1 and writer.write_alone is None:
            return "this rank alone is not known to have all of the weights and the optimizer's state"
        obstacle = self._faults.attempt(Part.WEIGHTS, writer.obstacle, error)
        return "it is not known whose weights these are" if self._faults.is_off(Part.WEIGHTS) else obstacle

    def _tell(self, saved: Saved, rank: int, wish: _Wish, *, on_all_ranks: bool) -> None:
        if saved.path is not None:
            self._for_safety = [*self._for_safety[-1:], saved.path]
            where = f"on rank {rank} " if self._run.world_size > 1 else ""
            card = Card.of(f"saved a checkpoint, and the job goes on: {where}{wish.why}", [("Saved", saved.path)])
            level = logging.WARNING if wish.is_needed and not self._has_warned else logging.INFO
            self._has_warned |= wish.is_needed
            message = Message("checkpoint", card, level=level, checkpoint=saved.path, on_all_ranks=on_all_ranks)
            self._events.emit(message)
        elif not self._has_failed:
            self._has_failed = True
            text = f"a safety checkpoint failed ({saved.failure}). Earlier ones are intact, and later ones are tried."
            self._events.emit(messages.notice(text, on_all_ranks=on_all_ranks))

    def _save(self, writer: Writer, *, alone: bool) -> Saved:
        saver, step = self.saver, self._events.step
        with self._observer.saving() as note_success:
            if self._run.world_size == 1:
                saved = saver.save(writer.write, step)
            elif alone and writer.write_alone is not None:
                saved = saver.save_alone(writer.write_alone, step)
            else:
                saved = self._faults.attempt(Part.RANKS, saver.save, writer.write, step) or Saved(failure=_APART)
            if saved.path is not None:
                self._saved_at = self._observer.steps_run
                note_success()
        return saved

    def _last(self, saved: Saved) -> LastSave:
        if saved.path is None:
            return self._nothing(f"the save failed ({saved.failure})")
        return LastSave(saved.path, [("Saved", saved.path), self._resume_row(), ("Data", self._run.resume_caveat())])

    def _nothing(self, reason: str) -> LastSave:
        if not self._for_safety:
            return LastSave(None, [("Saved", f"nothing, since {reason}; resume from your last checkpoint")])
        ago, path = self._observer.steps_run - self._saved_at, self._for_safety[-1]
        saved = f"{path}\nis {ago:,} step{'s' * (ago != 1)} old. There is no newer one, since {reason}"
        return LastSave(path, [("Saved", saved), self._resume_row()])

    def _resume_row(self) -> tuple[str, str]:
        return "Resume", self._run.resume_hint.format(folder=self._run.folder)
