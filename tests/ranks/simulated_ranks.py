"""Ranks that run the real `Polls` against torch's `HashStore`. Their time, steps and faults are made up."""

import contextlib
import heapq
import itertools
import random
from dataclasses import dataclass, field

from torch.distributed import HashStore

from guardtrain.ranks.polls import Polls, first_of
from guardtrain.ranks.schedule import LONGEST_GAP, RankStatus
from guardtrain.ranks.store import AgreementEnded

MOST_NESTED = 8
AT_COLLECTIVE = object()


class Died(BaseException):
    pass


@dataclass
class SimulatedRanks:
    """Any request may be overtaken by other ranks' requests, and a rank may die just before or after one.

    Attributes:
        sync_every: The steps between the job's own collectives.
        requesters: After which step each rank first wants all to act, as (rank, step).
        stalls: How many times some rank stands still for `stall_seconds`, besides those in `stalled`.
        acted: For each rank, each step at which it acted, with what it was told there.
    """

    size: int
    steps: int
    seed: int = 0
    seconds_a_step: float = 0.1
    sync_every: int = 1
    gap: int = LONGEST_GAP
    requesters: frozenset = frozenset()
    stalls: int = 0
    stalled: frozenset = frozenset()
    stall_seconds: float = 7.0
    deaths: int = 0
    overtaking: float = 0.05
    acted: dict = field(default_factory=dict)
    ends: dict = field(default_factory=dict)
    requests: int = 0
    most_keys: int = 0
    now: float = 0.0

    def run(self):
        self._dice = dice = random.Random(self.seed)
        self.store, self._order, self._depth, self._waiting = HashStore(), itertools.count(), 0, []
        self.stalled |= {(dice.randrange(self.size), dice.randint(1, self.steps)) for _ in range(self.stalls)}
        self._dies_at = {
            dice.randrange(self.size): dice.randint(self.steps // 3, self.steps) for _ in range(self.deaths)
        }
        self._due = [(dice.random(), next(self._order), self._rank(rank)) for rank in range(self.size)]
        heapq.heapify(self._due)
        self._run_until(float("inf"))
        return self

    def _run_until(self, end):
        while self._due and self._due[0][0] <= end:
            at, _, rank = heapq.heappop(self._due)
            self.now = max(self.now, at)
            pause = next(rank, None)
            if pause is AT_COLLECTIVE:
                self._waiting.append(rank)
                if len(self._waiting) == self.size:  # so after a death the others wait here for good
                    self.most_keys = max(self.most_keys, self.store.num_keys())
                    while self._waiting:
                        self._schedule(self._waiting.pop(), 0.01 * self._dice.random())
            elif pause is not None:
                self._schedule(rank, pause)

    def _schedule(self, rank, pause):
        heapq.heappush(self._due, (self.now + pause, next(self._order), rank))

    def ask(self, is_dying, method, key, *arguments):
        self.requests += 1
        if self._depth < MOST_NESTED and self._dice.random() < self.overtaking:
            self._depth += 1
            self._run_until(self.now + self._dice.expovariate(500))
            self._depth -= 1
        answer = getattr(self.store, method)(key, *arguments)
        if is_dying and self._dice.random() < 0.3:
            raise Died
        return answer

    def _rank(self, rank):
        store, dice, wants = _Connection(self), self._dice, False
        polls, self.acted[rank] = Polls(store, rank, self.size, now=lambda: self.now), []
        with contextlib.suppress(Died):
            for step in range(1, self.steps + 1):
                store.is_dying = step >= self._dies_at.get(rank, float("inf"))
                yield self.seconds_a_step * dice.uniform(0.5, 1.5)
                if step % self.sync_every == 0:
                    yield AT_COLLECTIVE
                if (rank, step) in self.stalled:
                    yield self.stall_seconds
                wants |= (rank, step) in self.requesters
                if rank not in self.ends:
                    wants = yield from self._after_step(polls, rank, step, wants)
            with contextlib.suppress(AgreementEnded):
                if rank not in self.ends:
                    yield from polls.last_barrier()
                    yield from polls.leave()

    def _after_step(self, polls, rank, step, wants):
        try:
            status = RankStatus(rank if wants else None, self.gap, (1000 + self._dice.randrange(200), 0))
            if polls.poll(step, status) and (yield from polls.answer_request(step, wants, any)):
                self.acted[rank].append((step, None))
                yield self._dice.random()  # the step's hooks
                who = yield from polls.all_reduce("who", [rank] if wants else None, first_of)
                self.acted[rank].append((step, who))
                return False
        except AgreementEnded as why:
            self.ends[rank] = str(why)
        return wants


class _Connection:
    def __init__(self, ranks):
        self._ranks, self.is_dying = ranks, False

    def ask(self, *request):
        return self._ranks.ask(self.is_dying, *request)
