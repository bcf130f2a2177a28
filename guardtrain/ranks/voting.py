"""The ranks as the session sees them: it gives a vote after a step, and gets the outcome that all ranks get."""

import contextlib
import functools
import math
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from guardtrain.common.faults import Feature
from guardtrain.common.message import EventSink, notice
from guardtrain.policy.arrangement import TOP, Arrangement
from guardtrain.ranks.inbox import Inbox
from guardtrain.ranks.polls import LEFT, Polls, first_of, wait_for
from guardtrain.ranks.schedule import LONGEST_GAP, RankStatus
from guardtrain.ranks.store import AgreementEnded, JobStore, append_line, read_lines
from guardtrain.sensing.node import Peer

_INBOX_STEPS = 32  # once the agreement has ended, a rank still looks after its inbox this often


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
    """What a rank asks for after a step. The outcome is a vote too, which has all that any rank asks for."""

    stop: bool = False
    checkpoint: bool = False
    rung: Arrangement = TOP
    settled_rung: Arrangement = TOP

    def join(self, other: "Vote") -> "Vote":
        """Return the vote that asks for all that either does."""
        return Vote(
            stop=self.stop or other.stop,
            checkpoint=self.checkpoint or other.checkpoint,
            rung=self.rung.join(other.rung),
            settled_rung=self.settled_rung.join(other.settled_rung),
        )

    def as_plain_data(self) -> list[Any]:
        return [self.stop, self.checkpoint, self.rung.as_plain_data(), self.settled_rung.as_plain_data()]

    @staticmethod
    def from_plain_data(data: list[Any]) -> "Vote":
        stop, checkpoint, rung, settled_rung = data
        return Vote(stop, checkpoint, Arrangement.from_plain_data(rung), Arrangement.from_plain_data(settled_rung))


class Ranks:
    """The ranks of a job. This class is for a process that acts alone, and so agrees with itself at once.

    Attributes:
        lag: The steps between a vote and its outcome, near a limit.
        due_at: The count of steps at which the session has to `vote`, even in a calm run.
        are_together: Whether the ranks can still agree.
        steps_to_own_call: The steps until the outcome, if the pending request is this rank's, and otherwise 0.
        worst_levels: The most memory that any rank had lately, in MiB: on the host, and on its device.
        inbox: The way to rank 0, if there are other ranks.
    """

    lag = 0
    due_at = math.inf
    can_agree = True
    steps_to_own_request = 0
    worst_levels: tuple[int, ...] | None = None
    inbox: Inbox | None = None

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size

    def vote(self, vote: Vote, gap: float) -> Vote | None:
        """Give this rank's vote. Return the outcome after the one step at which all ranks get it, and otherwise None.

        Args:
            gap: The most steps that this rank can afford between polls.
        """
        return vote

    def first_not_none(self, topic: str, own: Any, *, is_last: bool = False) -> Any:
        """Return the lowest rank's value that is not None, as JSON gives it back. Every rank has to call it.

        Args:
            is_last: Whether the run is over, so that a rank that does not come needs no notice.

        Raises:
            AgreementEnded: On all ranks, or on none.
        """
        return own

    def any(self, topic: str, own: bool) -> bool:
        """Tell whether any rank gives True. It is one all-reduce, which raises as `first_not_none` does."""
        # Only the ranks that give True write a value, which spares the store in a large job.
        return self.first_not_none(topic, True if own else None) is not None

    def all(self, topic: str, own: bool) -> bool:
        """Tell whether every rank gives True. It is one all-reduce, which raises as `first_not_none` does."""
        return not self.any(topic, not own)

    def set_awaited(self, is_awaited: bool) -> None:
        """Start or stop the heartbeats, which are due on the way to an all-reduce with no step between."""

    def end_agreement(self) -> None:
        """End the agreement, so that no rank waits for this one. After a fault, call it in place of each `vote`."""

    def prepare_restart(self, *, alone: bool) -> None:
        """Clear the job's store for the ranks of a restart. Rank 0 does it, or a rank that stops `alone`."""

    def close(self, *, cleanly: bool) -> None:
        """End the run. If it ends `cleanly`, every rank has to call this, and waits for the others."""


class DistributedRanks(Ranks):
    """One rank of several. Once the agreement has ended, it says so, and each outcome is this rank's own vote."""

    lag = 1

    def __init__(self, rank: int, world_size: int, observer: RankObserver, events: EventSink) -> None:
        super().__init__(rank, world_size)
        self.due_at = 1
        self._observer = observer
        self._events = events
        self._store = JobStore()
        self._polls: Polls | None = None
        self._why_ended = ""
        self._visible_peers: list[Peer] = []  # the ranks whose processes this one can see
        self._have_all_joined = False
        self._wants_checkpoint = False  # it stays set until an outcome comes
        self._answered_rung = TOP  # what this rank asked for at the last outcome, so needs no new request
        self._settled_rung = TOP
        with contextlib.suppress(AgreementEnded), self._agreeing():
            self._join()

    def vote(self, vote: Vote, gap: float) -> Vote | None:
        self._wants_checkpoint |= vote.checkpoint
        vote = vote._replace(checkpoint=self._wants_checkpoint)
        try:
            with self._agreeing():
                outcome = self._vote(self._observer.steps_run, vote, gap=int(max(1, min(gap, LONGEST_GAP))))
        except AgreementEnded:
            outcome = vote
            self.end_agreement()
        if outcome is not None:
            self._wants_checkpoint = False
            self._answered_rung = vote.rung.join(outcome.settled_rung)
            self._settled_rung = outcome.settled_rung
        return outcome

    def first_not_none(self, topic: str, own: Any, *, is_last: bool = False) -> Any:
        with self._agreeing():
            assert self._polls is not None
            return wait_for(self._polls.all_reduce(topic, own, first_of, is_last=is_last))

    def set_awaited(self, is_awaited: bool) -> None:
        if is_awaited and self.can_agree and self._polls is not None:
            self._store.heartbeat = self._polls.heartbeat
        else:
            self._store.heartbeat = None

    def end_agreement(self) -> None:
        if self.can_agree:
            self._end_agreement(f"the guard failed on rank {self.rank}")
        step = self._observer.steps_run
        if step >= self.due_at:
            self.due_at = step + _INBOX_STEPS

    def prepare_restart(self, *, alone: bool) -> None:
        if alone or self.rank == 0:
            self._store.prepare_restart()

    def close(self, *, cleanly: bool) -> None:
        with contextlib.closing(self._store), contextlib.suppress(AgreementEnded):
            if not cleanly:  # after an exception, another rank may never answer
                self._end_agreement(LEFT)
            if not self.can_agree or self._polls is None or self.inbox is None:
                return
            # A launcher ends every rank once one has raised, so after a stop each waits until all logs are closed.
            wait_for(self._polls.last_barrier())
            self.set_awaited(False)
            for key in (self._node_key, self._joined_key, self.inbox.index_key, self.inbox.parcels_key):
                self._store.ask("delete_key", key)
            wait_for(self._polls.leave())

    def _vote(self, step: int, vote: Vote, gap: int) -> Vote | None:
        if not self._have_all_joined and step >= self.due_at:
            self._check_who_has_joined()
        polls = self._polls
        assert polls is not None
        requester = self.rank if self._needs_request(vote) else None
        is_requested = polls.poll(step, RankStatus(requester, gap, self._observer.levels_mib()))
        schedule = polls.schedule.latest
        self.due_at = polls.due_at
        self.worst_levels = schedule.worst_levels
        self.steps_to_own_request = schedule.step - step if schedule.requester == self.rank else 0
        if not is_requested:
            return None
        outcome = wait_for(polls.answer_request(step, vote.as_plain_data(), _join_votes))
        return None if outcome is None else Vote.from_plain_data(outcome)

    def _needs_request(self, vote: Vote) -> bool:
        wants_other_rung = vote.rung.join(self._settled_rung) != self._answered_rung
        has_settled_lower = not self._settled_rung.includes(vote.settled_rung)
        return vote.stop or vote.checkpoint or wants_other_rung or has_settled_lower

    def _join(self) -> None:
        has_lost_a_rank = functools.partial(_has_one_ended, self._visible_peers)
        self._polls = Polls(self._store, self.rank, self.world_size, has_lost_a_rank)
        name = self._polls.name
        self.inbox = Inbox(self._store, name, self.rank)
        self._node_key = f"{name}/node/{socket.gethostname()}"
        self._joined_key = f"{name}/joined"
        append_line(self._store, self._node_key, self._observer.as_peer())
        self._store.ask("add", self._joined_key, 1)

    def _check_who_has_joined(self) -> None:
        """Count the ranks that have a guard. Nobody waits for them: the job's own first step shows that all are up."""
        assert self._polls is not None
        if self._polls.is_outdated():
            self._join()
        joined = self._store.ask("add", self._joined_key, 0)
        if joined == self.world_size:
            self._have_all_joined = True
            on_this_node = (Peer(*fields) for fields in read_lines(self._store, self._node_key))
            peers = [peer for peer in on_this_node if peer.rank != self.rank]
            self._observer.share_node_with(peers)
            self._visible_peers.extend(peer for peer in peers if peer.anonymous())
        elif self._polls.are_all_overdue():
            raise AgreementEnded(f"only {joined} of {self.world_size} have a guard that is running")

    @contextlib.contextmanager
    def _agreeing(self) -> Iterator[None]:
        """End the agreement at any failure within the context, tell the user, and raise `AgreementEnded`."""
        if not self.can_agree:
            raise AgreementEnded(self._why_ended)
        try:
            yield
        except AgreementEnded as reason:
            self._end_agreement(str(reason))
            if self._why_ended != LEFT:
                text = f"the ranks cannot agree, since {reason}. Each is now guarded alone, and stops alone at a limit."
                self._events.emit(notice(text))
            raise
        except Exception as error:
            self.end_agreement()
            self._events.faults.fail(Feature.RANKS, error)
            raise AgreementEnded(self._why_ended) from error

    def _end_agreement(self, why: str) -> None:
        could_agree = self.can_agree
        self.can_agree = False
        self._why_ended = why
        self._store.heartbeat = None
        self.worst_levels = None
        if could_agree and self._polls is not None:
            with contextlib.suppress(AgreementEnded):
                self._polls.end(why)


def _has_one_ended(peers: list[Peer]) -> bool:
    return any(peer.anonymous() == 0 for peer in peers)


def _join_votes(votes: list[Any]) -> list[Any]:
    return functools.reduce(Vote.join, map(Vote.from_plain_data, votes)).as_plain_data()


class RanksWithoutStore(Ranks):
    """Stands for ranks that cannot reach their store. None of them starts a save for which all would be needed."""

    can_agree = False

    def first_not_none(self, topic: str, own: Any, *, is_last: bool = False) -> Any:
        raise AgreementEnded("the job's store cannot be reached")
