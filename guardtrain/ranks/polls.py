"""The rules by which ranks agree to act after the same step, without waiting for each other on healthy steps.

**Polls.** The ranks share one small value in the job's store, the schedule, and change it only with `compare_set`. It
names the step of the next poll, and no rank passes that step without reading it. The first rank to get there moves it
on, by the smallest gap that any rank has reported: about a second's steps, or a single step near a limit. Nobody waits.

**Requests.** A rank that wants to save, to stop or to change rung writes a request into the schedule. A poll with a
request is not moved on. So every rank, however far ahead or behind, learns of the request by that step.

**All-reduce.** At that step each rank adds its vote to a key, and waits. The last to come combines the votes, and marks
the all-reduce as concluded. A rank that tires of waiting marks it as missed. Both marks change the schedule, so only
one can succeed: all ranks act, or none does. After one miss, the ranks try again a step later.

**Heartbeats.** A save or a stop takes more all-reduces and barriers, with no step between them. A rank may be slow to
reach the next, so a thread of its own sends heartbeats meanwhile. The others wait for as long as those come.

**The end of agreement.** A second miss in a row, a rank with no heartbeat or a failed store ends the agreement for
good. Each rank then gets `AgreementEnded`, and is watched alone from there on.

A store outlives a fit, so each run has keys of its own, which rank 0 deletes at the end. One key for each rank stays,
and a few more if the agreement has ended early.

Whatever waits is a generator of pauses, which `wait_for` sleeps through. So a test can run many ranks on one thread.
"""

import json
import time
import uuid
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from guardtrain.ranks.schedule import LONGEST_GAP, RankStatus, SharedSchedule
from guardtrain.ranks.store import HEARTBEAT_SECONDS, AgreementEnded, Store, append_line, read, read_lines

T = TypeVar("T")
Pauses = Generator[float, None, T]  # yields the seconds to sleep before each next try, and returns the result
Combine = Callable[[list[Any]], Any]

LEFT = "a rank has ended its run"  # the one end of agreement that needs no notice
_MISSED_REQUEST = "a rank did not reach the step at which all ranks were to act, as happens with uneven inputs"
_NO_HEARTBEAT = "a rank stopped responding while the others waited for it"

PATIENCE_SECONDS = 5.0  # how long the ranks wait for one that sends no heartbeat
_POLL_SECONDS = 1.0  # the time between polls, far from any limit
_PATIENCE_STEPS = 2  # slow steps lengthen the wait at a request, since on a GPU the host may be a step ahead
_MOST_PATIENCE_SECONDS = 120.0  # the longest wait at a request, however slow the steps are
_LONGEST_WAIT_SECONDS = 1800.0  # even heartbeats hold a rank no longer than torch's timeout for a collective
_SHORTEST_PAUSE_A_RANK = 50e-6  # so that all ranks together do not ask faster than a store answers
_PAUSE_SHARE = 0.1  # a pause grows by this share of the time waited
_LONGEST_PAUSE = HEARTBEAT_SECONDS / 4  # a longer one would let a waiting rank's own thread send a heartbeat


def first_of(values: list[Any]) -> Any:
    """Combine the values of an all-reduce into that of the lowest rank, or None if no rank gave one."""
    return values[0] if values else None


def wait_for(pauses: Pauses[T]) -> T:
    """Sleep through a generator's pauses, and return its result."""
    while True:
        try:
            time.sleep(next(pauses))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


class _AllReduce(NamedTuple):
    """The terms of one all-reduce.

    Attributes:
        name: A name that is the same on all ranks, and that no other all-reduce of the run has.
        patience: The seconds for which a rank waits without a heartbeat.
        why_missed: The reason that ends the agreement if a rank does not come.
        requested_step: The step for which a request has scheduled it, if one has.
    """

    name: str
    patience: float
    why_missed: str
    requested_step: int | None = None


class Polls:
    """One rank's side of the agreement, for one run. Any method raises `AgreementEnded` once the agreement has ended.

    Args:
        has_lost_a_rank: Tells whether a process of the job is known to have ended, so that waiting is in vain.

    Attributes:
        name: What this run's keys begin with. It is the same on all ranks.
        heartbeat: The key of the counter to which a rank adds while others may be waiting for it.
        due_at: The step after which this rank has to `poll` at the latest.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        has_lost_a_rank: Callable[[], bool] = lambda: False,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._has_lost_a_rank = has_lost_a_rank
        self._now = now
        self.name = _name_this_run(store, rank, world_size)
        self.schedule = SharedSchedule(store, f"{self.name}/schedule")
        self.heartbeat = f"{self.name}/heartbeat"
        # One key serves all results, since each rank has read the last one before it comes to the next all-reduce.
        self._result_key = f"{self.name}/result"
        self.due_at = 1
        self._usual_gap = 1
        self._reported_gap = 1
        self._concluded_count = 0
        self._began = now()
        self._paced_at = self._began
        self._paced_step = 0
        self._seconds_a_step = (0.0, 0.0)  # between the last polls, twice: one may have a validation run in it

    def poll(self, step: int, status: RankStatus) -> bool:
        """Report this rank's status after a step. Return whether all ranks have to `answer_request` now.

        The store is asked only if a poll is due, or the status cannot wait for it.
        """
        if step >= self.due_at:
            self._note_pace(step)
        elif not self._is_urgent(status):
            return False
        self._reported_gap = _power_of_two_within(status.gap) if status.requester is None else 1
        status = status._replace(gap=self._reported_gap)
        schedule = self.schedule.change(lambda schedule: schedule.after_poll(step, status, self._usual_gap))
        if schedule.end:
            raise AgreementEnded(schedule.end)
        # A rank that is far behind the others polls in between, to hear of an end.
        self.due_at = max(step + 1, min(schedule.step, step + 2 * self._usual_gap))
        return schedule.is_requested and schedule.step == step

    def answer_request(self, step: int, own: object, combine: Combine) -> Pauses[Any]:
        """Do the all-reduce that was requested for this step. Return None if a rank is late, and all try again."""
        patience = max(PATIENCE_SECONDS, _PATIENCE_STEPS * min(self._seconds_a_step))
        terms = _AllReduce(
            name=f"{self._concluded_count}_request_{step}",
            patience=min(patience, _MOST_PATIENCE_SECONDS),
            why_missed=_MISSED_REQUEST,
            requested_step=step,
        )
        return self._all_reduce(terms, own, combine)

    def all_reduce(self, topic: str, own: object, combine: Combine, *, is_last: bool = False) -> Pauses[Any]:
        """Give every rank the same combination of all ranks' values. Every rank has to call it.

        It waits for a missing rank as long as heartbeats come. Without them, the agreement ends.

        Args:
            own: This rank's value, which travels as JSON, or None to give none.
            combine: Gets the values that are not None, in the order of the ranks. It runs on one rank only.
            is_last: Whether the run is over, so that a rank that does not come needs no notice.
        """
        terms = _AllReduce(
            name=f"{self._concluded_count}_{topic}",
            patience=PATIENCE_SECONDS,
            why_missed=LEFT if is_last else _NO_HEARTBEAT,
        )
        return self._all_reduce(terms, own, combine)

    def last_barrier(self) -> Pauses[Any]:
        """Wait until every rank has ended its run."""
        return self.all_reduce("closed", None, first_of, is_last=True)

    def is_outdated(self) -> bool:
        """Tell whether this rank has joined a run that an earlier attempt had only begun, and the others have not."""
        return read(self._store, _latest_run_key(self._world_size)).decode() != self.name

    def are_all_overdue(self) -> bool:
        """Tell whether every rank with a guard should have joined by now. The job keeps its ranks within a step."""
        return self._paced_step > 1 and self._now() - self._began > PATIENCE_SECONDS

    def end(self, why: str) -> None:
        """End the agreement, so that no rank waits for this one any more."""
        self.schedule.change(lambda schedule: schedule.ended(why))

    def leave(self) -> Pauses[None]:
        """Leave after the last all-reduce. Rank 0, which may host the store, stays to the end and deletes the keys."""
        left_key = f"{self.name}/left"
        began = self._now()
        count = self._store.ask("add", left_key, 1)
        if self._rank != 0:
            return
        while count < self._world_size and self._now() - began < PATIENCE_SECONDS:
            yield self._pause(began)
            count = self._store.ask("add", left_key, 0)
        if count == self._world_size:
            for key in (left_key, self.heartbeat, self.schedule.key, self._result_key):
                self._store.ask("delete_key", key)

    def _is_urgent(self, status: RankStatus) -> bool:
        needs_earlier_poll = status.gap < self._reported_gap
        has_new_request = status.requester is not None and not self.schedule.latest.is_requested
        return needs_earlier_poll or has_new_request

    def _note_pace(self, step: int) -> None:
        now = self._now()
        seconds = (now - self._paced_at) / (step - self._paced_step)
        self._seconds_a_step = (self._seconds_a_step[1], seconds)
        gap = int(_POLL_SECONDS / seconds) if seconds else LONGEST_GAP
        # The gap grows slowly at first, since the first steps say little of a job.
        self._usual_gap = max(1, min(gap, step // 2, LONGEST_GAP))
        self._paced_step = step
        self._paced_at = now

    def _all_reduce(self, terms: _AllReduce, own: object, combine: Combine) -> Pauses[Any]:
        values_key = f"{self.name}/{terms.name}/values"
        count_key = f"{self.name}/{terms.name}/count"
        if own is not None:
            append_line(self._store, values_key, [self._rank, own])
        came_last = self._store.ask("add", count_key, 1) == self._world_size
        if came_last:
            self._conclude(terms, values_key, combine)
        else:
            yield from self._wait_for_conclusion(terms)

        schedule = self.schedule.latest
        is_concluded = schedule.concluded == terms.name
        if came_last or not is_concluded:
            self._store.ask("delete_key", values_key)
            self._store.ask("delete_key", count_key)
        if is_concluded:
            self._concluded_count += 1
            return json.loads(read(self._store, self._result_key))
        if schedule.end:
            raise AgreementEnded(schedule.end)
        return None

    def _conclude(self, terms: _AllReduce, values_key: str, combine: Combine) -> None:
        """Store the result, and mark the all-reduce as concluded unless a rank has just given up on it."""
        by_rank = sorted(read_lines(self._store, values_key), key=lambda line: line[0])
        result = combine([value for _, value in by_rank])
        self._store.ask("set", self._result_key, json.dumps(result))
        self.schedule.change(lambda schedule: schedule.after_all_reduce(terms.name, terms.requested_step))

    def _wait_for_conclusion(self, terms: _AllReduce) -> Pauses[None]:
        """Wait until the all-reduce is marked as concluded or as missed. Mark it as missed if patience runs out."""
        began = self._now()
        heard_at = began
        heartbeats = self._count_heartbeats(terms)
        while self._is_open(terms):
            if self._has_lost_a_rank():
                self.end(LEFT)
                return
            now = self._now()
            if now - heard_at < terms.patience:
                yield self._pause(began)
                continue
            latest_heartbeats = self._count_heartbeats(terms)
            if latest_heartbeats == heartbeats or now - began > _LONGEST_WAIT_SECONDS:
                self._give_up(terms)
                return
            heartbeats = latest_heartbeats
            heard_at = now

    def _is_open(self, terms: _AllReduce) -> bool:
        schedule = self.schedule.read()
        return schedule.can_conclude(terms.requested_step) and schedule.concluded != terms.name

    def _give_up(self, terms: _AllReduce) -> None:
        self.schedule.change(lambda schedule: schedule.after_miss(terms.name, terms.requested_step, terms.why_missed))

    def _count_heartbeats(self, terms: _AllReduce) -> int:
        if terms.requested_step is not None:
            return 0  # a rank that is late for a request is still in its step, where it sends none
        return int(self._store.ask("add", self.heartbeat, 0))

    def _pause(self, began: float) -> float:
        return min(_LONGEST_PAUSE, _SHORTEST_PAUSE_A_RANK * self._world_size + _PAUSE_SHARE * (self._now() - began))


def _power_of_two_within(gap: int) -> int:
    """Round a gap down, so that ranks with much the same need do not each write to the schedule."""
    return 1 << (gap.bit_length() - 1)


def _latest_run_key(world_size: int) -> str:
    return f"run/of_{world_size}"


def _name_this_run(store: Store, rank: int, world_size: int) -> str:
    """Return the run's name, which the first rank to come has chosen.

    A store outlives a fit, and torchrun's outlives a restart. A rank knows an old name by having used it before.
    """
    latest_key = _latest_run_key(world_size)
    own_last_key = f"{latest_key}/last_of_{rank}"
    new_name = uuid.uuid4().hex[:12]
    name = store.ask("compare_set", latest_key, "", new_name)
    if name == read(store, own_last_key):
        name = store.ask("compare_set", latest_key, name, new_name)
    store.ask("set", own_last_key, name)
    return bytes(name).decode()
