"""This rank's part in what all ranks do together."""

import contextlib
import functools
import math
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from guardtrain.common.faults import Feature
from guardtrain.common.message import EventSink, notice
from guardtrain.policy import thresholds
from guardtrain.policy.arrangement import TOP, Arrangement
from guardtrain.ranks.agenda import LONGEST_GAP, Post
from guardtrain.ranks.inbox import Inbox
from guardtrain.ranks.polls import LEFT, Polls, first_of, wait_for
from guardtrain.ranks.store import JobStore, RanksApart, append_line, read_lines
from guardtrain.sensing.node import Peer


class RankObserver(Protocol):
    """What reads this rank's memory."""

    steps_run: int

    def levels_mib(self) -> tuple[int, int]:
        """Return what the host and the device use now."""

    def as_peer(self) -> Peer:
        """Describe this rank to the others on its node."""

    def share_node_with(self, peers: list[Peer]) -> None:
        """Note the other ranks on this node."""


class Vote(NamedTuple):
    """What a rank asks for. The outcome has all that any rank asks for."""

    stop: bool = False
    checkpoint: bool = False
    rung: Arrangement = TOP
    settled_rung: Arrangement = TOP

    def join(self, other: "Vote") -> "Vote":
        rungs = self.rung.join(other.rung), self.settled_rung.join(other.settled_rung)
        return Vote(self.stop or other.stop, self.checkpoint or other.checkpoint, *rungs)

    def as_plain_data(self) -> list[Any]:
        return [self.stop, self.checkpoint, self.rung.as_plain_data(), self.settled_rung.as_plain_data()]

    @staticmethod
    def from_plain_data(data: list[Any]) -> "Vote":
        return Vote(data[0], data[1], *map(Arrangement.from_plain_data, data[2:]))


class Ranks:
    """A job of one process, which agrees with itself at once.

    Attributes:
        lag: The steps between a vote and its outcome, near a limit.
        due_at: The count of steps at which it needs a `vote`, even in a calm run.
        steps_to_own_call: Until the outcome, if this rank was the first to ask for something; else 0.
        worst_levels: The most memory that any rank had lately, in MiB: on the host, and on its device.
    """

    lag = 0
    due_at = math.inf
    are_together = True
    steps_to_own_call = 0
    worst_levels: tuple[int, ...] | None = None
    inbox: Inbox | None = None

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size

    def vote(self, vote: Vote, gap: float) -> Vote | None:
        """Gives the outcome, on all ranks after the same step; None on the others.

        Args:
            gap: The most steps that this rank can afford between meetings.
        """
        return vote

    def first_not_none(self, topic: str, own: Any, *, is_last: bool = False) -> Any:
        """The lowest rank's value that is not None, as JSON gives it back. Every rank has to call it.

        Args:
            is_last: Whether the run is over, so that it does not matter much if a rank does not come.

        Raises:
            RanksApart: On all ranks, or on none.
        """
        return own

    def set_awaited(self, is_awaited: bool) -> None:
        """True while this rank is on its way to `first_not_none` with no step between. The others then wait for it."""

    def go_on_alone(self) -> None:
        """Call in place of `vote` after a fault, so that no rank waits for this one."""

    def prepare_restart(self, *, alone: bool) -> None:
        pass

    def close(self, *, cleanly: bool) -> None:
        pass


class DistributedRanks(Ranks):
    """Once they cannot agree, it says so, and each outcome is this rank's own vote."""

    lag = 1

    def __init__(self, rank: int, world_size: int, observer: RankObserver, events: EventSink) -> None:
        super().__init__(rank, world_size)
        self._observer = observer
        self._events = events
        self._store, self._why_apart = JobStore(), ""
        self._polls: Polls | None = None
        self._visible: list[Peer] = []  # the ranks whose processes this one can see
        self._have_all_joined = self._wants_checkpoint = False
        self._told_rung = self._settled_rung = TOP
        self.due_at = 1
        with contextlib.suppress(RanksApart), self._agreeing():
            self._join()

    def vote(self, vote: Vote, gap: float) -> Vote | None:
        self._wants_checkpoint |= vote.checkpoint
        vote, step = vote._replace(checkpoint=self._wants_checkpoint), self._observer.steps_run
        try:
            with self._agreeing():
                outcome = self._vote(step, vote, int(max(1, min(gap, LONGEST_GAP))))
        except RanksApart:
            outcome = vote
            self.go_on_alone()
        if outcome is not None:
            self._wants_checkpoint = False
            self._told_rung, self._settled_rung = vote.rung.join(outcome.settled_rung), outcome.settled_rung
        return outcome

    def first_not_none(self, topic: str, own: Any, *, is_last: bool = False) -> Any:
        with self._agreeing():
            assert self._polls is not None
            return wait_for(self._polls.all_reduce(topic, own, first_of, LEFT if is_last else None))

    def set_awaited(self, is_awaited: bool) -> None:
        polls = self._polls if is_awaited and self.are_together else None
        self._store.heartbeat = polls.heartbeat if polls else None

    def go_on_alone(self) -> None:
        if self.are_together:
            self._part(f"the guard failed on rank {self.rank}")
        if (step := self._observer.steps_run) >= self.due_at:  # for the inbox
            self.due_at = step + thresholds.MOST_CALM_STEPS

    def prepare_restart(self, *, alone: bool) -> None:
        if alone or self.rank == 0:
            self._store.prepare_restart()

    def close(self, *, cleanly: bool) -> None:
        """A launcher ends every rank once one has raised, so after a stop each waits until all logs are closed."""
        with contextlib.closing(self._store), contextlib.suppress(RanksApart):
            if not cleanly:  # after an exception, another rank may never answer
                self._part(LEFT)
            if self.are_together and self._polls is not None and self.inbox is not None:
                wait_for(self._polls.all_reduce("closed", None, first_of, LEFT))
                self.set_awaited(False)
                for key in (self._node, self._joined, self.inbox.index, self.inbox.levels):
                    self._store.ask("delete_key", key)
                wait_for(self._polls.leave())

    def _vote(self, step: int, vote: Vote, gap: int) -> Vote | None:
        if not self._have_all_joined and step >= self.due_at:
            self._check_who_has_joined()
        polls = self._polls
        assert polls is not None
        settled = self._settled_rung
        changes_rung = vote.rung.join(settled) != self._told_rung or not settled.includes(vote.settled_rung)
        calls = vote.stop or vote.checkpoint or changes_rung
        is_called = polls.attend(step, Post(self.rank if calls else None, gap, self._observer.levels_mib()))
        agenda = polls.agenda.latest
        self.due_at, self.worst_levels = polls.due_at, agenda.worst_levels
        self.steps_to_own_call = agenda.step - step if agenda.caller == self.rank else 0
        outcome = wait_for(polls.answer_call(step, vote.as_plain_data(), _join_all)) if is_called else None
        return outcome and Vote.from_plain_data(outcome)

    def _join(self) -> None:
        self._polls = Polls(self._store, self.rank, self.world_size, functools.partial(_has_one_ended, self._visible))
        name = self._polls.name
        self.inbox = Inbox(self._store, name, self.rank)
        self._node, self._joined = f"{name}/node/{socket.gethostname()}", f"{name}/joined"
        append_line(self._store, self._node, self._observer.as_peer())
        self._store.ask("add", self._joined, 1)

    def _check_who_has_joined(self) -> None:
        """Nobody waits for it: the job's own first step shows that every rank has started."""
        assert self._polls is not None
        if self._polls.is_outdated():
            self._join()
        if (joined := self._store.ask("add", self._joined, 0)) == self.world_size:
            self._have_all_joined = True
            peers = (Peer(*each) for each in read_lines(self._store, self._node))
            others = [each for each in peers if each.rank != self.rank]
            self._observer.share_node_with(others)
            self._visible += (each for each in others if each.anonymous())
        elif self._polls.are_all_overdue():
            raise RanksApart(f"only {joined} of {self.world_size} have a guard that is running")

    @contextlib.contextmanager
    def _agreeing(self) -> Iterator[None]:
        if not self.are_together:
            raise RanksApart(self._why_apart)
        try:
            yield
        except RanksApart as apart:
            self._part(str(apart))
            if self._why_apart != LEFT:
                text = f"the ranks cannot agree, since {apart}. Each is now watched alone, and stops alone at a limit."
                self._events.emit(notice(text))
            raise
        except Exception as error:
            self.go_on_alone()
            self._events.faults.fail(Feature.RANKS, error)
            raise RanksApart(self._why_apart) from error

    def _part(self, why: str) -> None:
        was_together, self.are_together, self._why_apart = self.are_together, False, why
        self._store.heartbeat = self.worst_levels = None
        if was_together and self._polls is not None:
            with contextlib.suppress(RanksApart):
                self._polls.end(why)


def _has_one_ended(peers: list[Peer]) -> bool:
    return any(each.anonymous() == 0 for each in peers)


def _join_all(votes: list[Any]) -> list[Any]:
    return functools.reduce(Vote.join, map(Vote.from_plain_data, votes)).as_plain_data()
