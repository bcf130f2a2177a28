"""Meetings, at which no rank waits, and rounds, in which each waits for all the others or all give up."""

import json
import time
import uuid
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from guardtrain.ranks.agenda import LONGEST_GAP, Post, SharedAgenda
from guardtrain.ranks.store import HEARTBEAT_SECONDS, RanksApart, Store, append_line, read, read_lines

T = TypeVar("T")
Pauses = Generator[float, None, T]  # gives the seconds to sleep before each next try, and then its result
Combine = Callable[[list[Any]], Any]

LEFT = "a rank has ended its run"  # which needs no notice
POLL_SECONDS = 1.0
PATIENCE_SECONDS = 5.0
_PATIENCE_STEPS = 2  # on a GPU, the host may be a step ahead
_MOST_PATIENCE_SECONDS = 120.0
_SHORTEST_PAUSE_A_RANK = 50e-6  # so that all ranks together do not ask faster than a store answers
_PAUSE_SHARE = 0.1  # of the time waited
_LONGEST_PAUSE = HEARTBEAT_SECONDS / 4  # a rank that waits must give no sign that it is still to come
_LONGEST_WAIT_SECONDS = 1800.0  # torch's own for a collective


def first_of(values: list[Any]) -> Any:
    return values[0] if values else None


def wait_for(pauses: Pauses[T]) -> T:
    while True:
        try:
            time.sleep(next(pauses))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


class Polls:
    """One rank's part, for one run. Any method raises `RanksApart` once agreement is impossible.

    Args:
        has_lost_a_rank: Gives whether a process of the job is known to have ended, so that waiting is in vain.

    Attributes:
        name: What this run's keys begin with. It is the same on all ranks.
        due_at: The step after which this rank has to `attend` at the latest.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        has_lost_a_rank: Callable[[], bool] = lambda: False,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size
        self._has_lost_a_rank, self._now = has_lost_a_rank, now
        self.name = _name_this_run(store, rank, world_size)
        self.agenda = SharedAgenda(store, f"{self.name}/agenda")
        self.heartbeat = f"{self.name}/on_the_way"
        self.due_at = self._usual_gap = self._posted_gap = 1
        self._rounds = self._paced_step = 0
        self._began = self._paced_at = now()
        self._seconds_a_step = (0.0, 0.0)  # the last two: one may have a validation in it

    def attend(self, step: int, post: Post) -> bool:
        """It asks the store only if a meeting is due, or `post` cannot wait. Returns whether to `answer_call` now."""
        if step >= self.due_at:
            self._note_pace(step)
        elif post.gap >= self._posted_gap and (self.agenda.latest.is_called or post.caller is None):
            return False
        self._posted_gap = _rounded(post.gap) if post.caller is None else 1
        post = post._replace(gap=self._posted_gap)
        agenda = self.agenda.change(lambda agenda: agenda if agenda.end else agenda.met(step, post, self._usual_gap))
        if agenda.end:
            raise RanksApart(agenda.end)
        # A rank that is far behind the others looks in between, to hear of an end.
        self.due_at = max(step + 1, min(agenda.step, step + 2 * self._usual_gap))
        return agenda.is_called and agenda.step == step

    def answer_call(self, step: int, own: object, combine: Combine) -> Pauses[Any]:
        """As `all_reduce`, but it gives None if a rank does not come, and then all are called a step later."""
        patience = min(_MOST_PATIENCE_SECONDS, max(PATIENCE_SECONDS, _PATIENCE_STEPS * min(self._seconds_a_step)))
        why = "a rank did not come to the step at which all were to meet, as happens with uneven inputs"
        return self._round(f"call_{step}", own, combine, patience, why, call=step)

    def all_reduce(self, topic: str, own: object, combine: Combine, why: str | None = None) -> Pauses[Any]:
        """Gives `combine` of the values that are not None, in the order of the ranks. They travel as JSON.

        It waits as long as a missing rank gives signs of life. Otherwise agreement ends, for the reason `why`.
        """
        why = why or "a rank gave no sign of life while the others waited for it"
        return self._round(topic, own, combine, PATIENCE_SECONDS, why, call=None)

    def is_outdated(self) -> bool:
        """Whether this rank has joined a run that an earlier attempt had only begun, and the others have not."""
        return read(self._store, _latest_run(self._world_size)).decode() != self.name

    def are_all_overdue(self) -> bool:
        """Whether any rank with a guard should have started by now. The job's own steps keep them within one."""
        return self._paced_step > 1 and self._now() - self._began > PATIENCE_SECONDS

    def end(self, why: str) -> None:
        """No rank waits for this one any more."""
        self.agenda.change(lambda agenda: agenda.ended(why))

    def leave(self) -> Pauses[None]:
        """After the last round. Rank 0, which may host the store, stays until all have left, and deletes the keys."""
        left, began = f"{self.name}/left", self._now()
        count = self._store.ask("add", left, 1)
        while self._rank == 0 and count < self._world_size and self._now() - began < PATIENCE_SECONDS:
            yield self._pause(began)
            count = self._store.ask("add", left, 0)
        if self._rank == 0 and count == self._world_size:
            for key in (left, self.heartbeat, f"{self.name}/agenda", f"{self.name}/result"):
                self._store.ask("delete_key", key)

    def _note_pace(self, step: int) -> None:
        now = self._now()
        seconds = (now - self._paced_at) / (step - self._paced_step)
        self._seconds_a_step = (self._seconds_a_step[1], seconds)
        in_a_second = int(POLL_SECONDS / seconds) if seconds else LONGEST_GAP
        # Slowly at first, since the first steps say little of a job.
        self._usual_gap = max(1, min(in_a_second, step // 2, LONGEST_GAP))
        self._paced_step, self._paced_at = step, now

    def _round(
        self, topic: str, own: object, combine: Combine, patience: float, why: str, call: int | None
    ) -> Pauses[Any]:
        store, name = self._store, f"{self._rounds}_{topic}"
        values, count, result = f"{self.name}/{name}/values", f"{self.name}/{name}/count", f"{self.name}/result"
        if own is not None:
            append_line(store, values, [self._rank, own])
        if is_last := store.ask("add", count, 1) == self._world_size:
            posted = sorted(read_lines(store, values), key=lambda each: each[0])
            # One key serves all rounds, since each rank has read the last result before it comes to the next.
            store.ask("set", result, json.dumps(combine([value for _, value in posted])))
            self.agenda.change(lambda agenda: agenda.after_round(name, call))
        else:
            yield from self._wait(name, call, patience, why)
        agenda = self.agenda.latest
        if is_last or agenda.concluded != name:
            store.ask("delete_key", values)
            store.ask("delete_key", count)
        if agenda.concluded == name:
            self._rounds += 1
            return json.loads(read(store, result))
        if agenda.end:
            raise RanksApart(agenda.end)
        return None

    def _wait(self, name: str, call: int | None, patience: float, why: str) -> Pauses[None]:
        began = heard_at = self._now()
        signs = None if call is not None else self._store.ask("add", self.heartbeat, 0)
        while (agenda := self.agenda.read()).awaits(call) and agenda.concluded != name:
            if self._has_lost_a_rank():
                self.end(LEFT)
                return
            if (now := self._now()) - heard_at < patience:
                yield self._pause(began)
                continue
            before, signs = signs, None if call is not None else self._store.ask("add", self.heartbeat, 0)
            if signs == before or now - began > _LONGEST_WAIT_SECONDS:
                self.agenda.change(lambda agenda: agenda.after_miss(name, call, why))
                return
            heard_at = now

    def _pause(self, began: float) -> float:
        return min(_LONGEST_PAUSE, _SHORTEST_PAUSE_A_RANK * self._world_size + _PAUSE_SHARE * (self._now() - began))


def _rounded(gap: int) -> int:
    """Down to a power of two, so that ranks with much the same need do not each write it."""
    return 1 << gap.bit_length() - 1


def _latest_run(world_size: int) -> str:
    return f"run/of_{world_size}"


def _name_this_run(store: Store, rank: int, world_size: int) -> str:
    """The first rank to come names it. A store outlives a fit, and torchrun's outlives a restart."""
    current, new = _latest_run(world_size), uuid.uuid4().hex[:12]
    last = f"{current}/last_of_{rank}"
    name = store.ask("compare_set", current, "", new)
    if name == read(store, last):
        name = store.ask("compare_set", current, name, new)
    store.ask("set", last, name)
    return bytes(name).decode()
