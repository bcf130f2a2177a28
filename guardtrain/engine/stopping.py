"""Telling of a limit, and stopping at it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from guardtrain.checkpoint.coordinator import ResumePoint, SaveCoordinator
from guardtrain.common import console
from guardtrain.common.cards import Card
from guardtrain.common.faults import Feature
from guardtrain.common.message import STOP_ENDS_THE_PROGRAM, Message
from guardtrain.common.text import terminal_text
from guardtrain.diagnosis.advice.cards import diagnosis_of, finding_rows
from guardtrain.diagnosis.census.holders import largest
from guardtrain.engine import words
from guardtrain.engine.event_log import EventLog
from guardtrain.engine.training_loop import TrainingLoop
from guardtrain.events import Diagnosis, MemoryLimitReached, diagnosis_from
from guardtrain.policy.actions import StopReason
from guardtrain.policy.reports import Account
from guardtrain.policy.settings import HOST
from guardtrain.ranks.store import RanksApart
from guardtrain.ranks.voting import Ranks
from guardtrain.sensing.resources import BY_NAME

_LARGEST_LISTED = 3
_APART = "the ranks can no longer save together"


class _Explanation(NamedTuple):
    """Why a rank has to stop."""

    rank: int
    card: Card
    diagnosis: Diagnosis | None = None
    device: str | None = None

    def as_plain_data(self) -> list[Any]:
        return [self.rank, self.card.headline, self.card.rows, self.diagnosis and asdict(self.diagnosis), self.device]


def _explanation_from(data: list[Any]) -> _Explanation:
    rank, headline, rows, diagnosis, device = data
    return _Explanation(rank, Card(headline, tuple(map(tuple, rows))), diagnosis and diagnosis_from(diagnosis), device)


class Stopper:
    """Every rank has one.

    Attributes:
        reason: Why this rank has to stop, if it does.
    """

    def __init__(
        self,
        loop: TrainingLoop,
        ranks: Ranks,
        checkpointer: SaveCoordinator,
        events: EventLog,
        account_of: Callable[[str], Account | None],
    ) -> None:
        self._loop, self._ranks, self._checkpointer, self._account_of = loop, ranks, checkpointer, account_of
        self._events, self._faults = events, events.faults
        self.reason: StopReason | None = None

    def warn(self, reason: StopReason) -> None:
        told = self._explain(reason)
        self._events.emit(Message("notice", told.card, told.diagnosis, device=told.device))

    def is_still_wanted(self) -> bool:
        """By any rank. All call this and `stop` at the same step."""
        return bool(self.first_not_none("stop", self.reason is not None or None))

    def stop(self) -> MemoryLimitReached:
        """Save, record the `stop`, and return the exception to raise."""
        reason, checkpointer, ranks = self.reason, self._checkpointer, self._ranks
        fits = not self.first_not_none("no_room", (reason is not None and not reason.can_save) or None)
        saved = checkpointer.save_at_stop(fits=fits) if ranks.are_together else None
        if saved is None or not (ranks.are_together or saved.is_new):
            is_its_task = reason is not None or self._loop.rank == 0
            saved = checkpointer.save_at_once(fits=fits) if is_its_task else checkpointer.without_saving(_APART)
        # Only now, since listing the largest holders takes memory too.
        told = self.first_not_none("why", reason and self._explain(reason).as_plain_data())
        self._faults.isolate(Feature.RESTART, ranks.prepare_restart, alone=not ranks.are_together)
        unknown = _Explanation(self._loop.rank, Card("another rank is about to reach its limit."))
        return self._record(_explanation_from(told) if told else unknown, saved, on_all_ranks=ranks.are_together)

    def stop_in_validation(self) -> MemoryLimitReached:
        """The same on this rank alone, since ranks run different numbers of batches there."""
        assert self.reason is not None
        saved = self._checkpointer.save_at_once(fits=self.reason.can_save)
        self._faults.isolate(Feature.RESTART, self._ranks.prepare_restart, alone=True)
        return self._record(self._explain(self.reason), saved, on_all_ranks=False)

    def first_not_none(self, topic: str, own: Any) -> Any:
        """As `Ranks.first_not_none`, but a rank that cannot hear the others gets its own."""
        try:
            return self._ranks.first_not_none(topic, own)
        except RanksApart:
            return own

    def _record(self, told: _Explanation, saved: ResumePoint, *, on_all_ranks: bool) -> MemoryLimitReached:
        where = f"on rank {told.rank} " if self._loop.world_size > 1 else ""
        message = Message(
            "stop",
            Card.of(where + told.card.headline, [*told.card.rows, *saved.rows]),
            told.diagnosis,
            device=told.device,
            checkpoint=saved.path,
            lead=f"stopped after step {self._events.step:,}: ",
            on_all_ranks=on_all_ranks,
        )
        self._events.emit(message)
        error = MemoryLimitReached(terminal_text(message.text), saved.path)
        console.end_without_traceback(error, STOP_ENDS_THE_PROGRAM)
        return error

    def _explain(self, reason: StopReason) -> _Explanation:
        if (account := self._account_of(reason.resource)) is not None:
            rows, diagnosis = finding_rows(account.finding), diagnosis_of(account)
        else:
            rows, diagnosis = [], None
        if account is None or reason.is_in_validation:  # what grows by steps need not be what fills a validation run
            rows.append(("Largest", self._faults.isolate(Feature.LARGEST_HOLDERS, self._largest, reason)))
        card = Card.of(words.describe_stop(reason), rows)
        return _Explanation(self._loop.rank, card, diagnosis, reason.reading.device)

    def _largest(self, reason: StopReason) -> str:
        spec = BY_NAME[reason.resource]
        if spec.is_heap and 0 <= reason.reading.room < spec.rules.least_growth:
            return ""  # a census might pass the limit
        spec = spec if spec.rules.is_diagnosed else BY_NAME[HOST]
        holders = largest(self._loop.program.census(), spec, _LARGEST_LISTED)
        return ", ".join(f"{path} {spec.format(size)}" for path, size in holders)
