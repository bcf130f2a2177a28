"""Telling of a limit, and stopping every rank at it."""

from typing import NamedTuple

from guardtrain import messages
from guardtrain.diagnosis.census.holders import largest
from guardtrain.events import Diagnosis, MemoryLimitReached
from guardtrain.faults import Part
from guardtrain.messages import Message
from guardtrain.outputs.cards import Card, Rows
from guardtrain.outputs.text import terminal_text
from guardtrain.policy.actions import StopReason
from guardtrain.policy.reports import Account
from guardtrain.remedies.save import Saver
from guardtrain.resources import BY_NAME
from guardtrain.runtime.event_log import EventLog
from guardtrain.runtime.ranks import Ranks
from guardtrain.runtime.run import Run

_LARGEST_LISTED = 3


class _Request(NamedTuple):
    """Why a rank has to stop. It is plain data, since the other ranks get it."""

    rank: int
    card: Card
    can_save: bool = False
    diagnosis: Diagnosis | None = None
    device: str | None = None


class Stopper:
    def __init__(self, run: Run, ranks: Ranks, saver: Saver, events: EventLog) -> None:
        self._run, self._ranks, self._saver, self._events, self._faults = run, ranks, saver, events, events.faults

    @property
    def are_ranks_together(self) -> bool:
        return self._run.world_size == 1 or not self._faults.is_off(Part.RANKS)

    def warn(self, reason: StopReason, account: Account | None) -> None:
        request = self._request(reason, account)
        self._events.emit(Message("notice", request.card, request.diagnosis, device=request.device))

    def stop(self, reason: StopReason | None, account: Account | None) -> MemoryLimitReached:
        """Save, record the `stop`, and return the exception to raise. There is no `reason` if it is another rank's."""
        run, own = self._run, reason and self._request(reason, account)
        requests = [each for each in self._faults.attempt(Part.RANKS, self._ranks.gather, own) or [own] if each]
        first = requests[0] if requests else _Request(run.rank, Card("another rank is about to reach its limit."))
        caveat = run.resume_caveat()
        path, outcome = self._save(all(each.can_save for each in requests))
        self._faults.attempt(Part.RESTART, self._ranks.prepare_restart)
        rows: Rows = [*first.card.rows, ("Saved", outcome)]
        if path is not None:
            rows += [("Resume", run.resume_hint.format(folder=run.folder)), ("Data", caveat)]
        where = f"on rank {first.rank} " if run.world_size > 1 else ""
        message = Message(
            "stop",
            Card.of(where + first.card.headline, rows),
            first.diagnosis,
            device=first.device,
            checkpoint=path,
            lead=f"stopped after step {self._events.step:,}: ",
            on_all_ranks=self.are_ranks_together,
        )
        self._events.emit(message)
        return MemoryLimitReached(terminal_text(message.text), path)

    def _save(self, fits: bool) -> tuple[str | None, str]:
        write, step = self._run.save, self._events.step
        if write is None:
            return None, "nothing, since no `save` was given"
        if not fits and self.are_ranks_together:
            return None, "nothing, since a checkpoint no longer fits in memory; resume from your last one"
        is_alone = self._run.world_size == 1
        saved = (
            self._saver.save(write, step)
            if is_alone
            else self._faults.attempt(Part.RANKS, self._saver.save, write, step)
        )
        if saved is None:
            return None, "nothing, since the ranks can no longer save together; resume from your last checkpoint"
        return (
            saved.path,
            saved.path or f"nothing, since the save failed ({saved.failure}); earlier checkpoints are intact",
        )

    def _request(self, reason: StopReason, account: Account | None) -> _Request:
        if account is not None:
            rows, diagnosis = messages.finding_rows(account.finding), messages.diagnosis_of(account)
        else:
            rows, diagnosis = [("Largest", self._faults.attempt(Part.LARGEST_HOLDERS, self._largest, reason))], None
        card = Card.of(messages.describe_stop(reason), rows)
        return _Request(self._run.rank, card, reason.can_save, diagnosis, reason.reading.device)

    def _largest(self, reason: StopReason) -> str:
        spec = BY_NAME[reason.resource]
        holders = largest(self._run.program.census(), spec, _LARGEST_LISTED)
        return ", ".join(f"{path} {spec.format(size)}" for path, size in holders)
