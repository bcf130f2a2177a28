"""The memory that DataLoader workers, and other `multiprocessing` children, add to their parent's."""

import math
import multiprocessing.process
from dataclasses import dataclass
from typing import Any

from guardtrain.common.sizes import MIB
from guardtrain.sensing import pace
from guardtrain.sensing.copying import LARGE, UnseenCopies
from guardtrain.sensing.pace import Pace
from guardtrain.sensing.process import GONE, ProcessMemory, open_process

_READINGS_TO_SHOW_CALM = 24


def child_processes() -> set[Any]:
    # Not active_children(), which would reap a dead worker before its DataLoader can report it. Other ranks and
    # compiler processes are started without multiprocessing, so they are rightly not here.
    return multiprocessing.process._children  # type: ignore[attr-defined,no-any-return]


@dataclass
class _Worker:
    memory: ProcessMemory
    inherited: float  # the part of its anonymous memory that it shares with the parent, so is counted there
    anonymous: int = 0

    @property
    def added(self) -> float:
        return max(0, self.anonymous - self.inherited)


class Workers:
    """Follows each worker's RSS, and corrects it for shared and copied pages. Both have a time budget."""

    def __init__(self, parent: ProcessMemory) -> None:
        self._parent = parent
        self._workers: dict[int, _Worker] = {}
        self.known: set[int] = set()  # while it is empty and there is no child, there is nothing to `read`
        self._total = self._copied = 0
        self._readings = self._moved_at = self._waits_until = 0  # there is one reading a batch
        self._rss_pace = Pace(share=0.0005, busy_share=0.1)
        self._correction_pace = Pace(share=0.0015, busy_share=0.15)
        self.unseen = UnseenCopies(pace.now())
        self.is_calm = True  # unless pages have been copied of late

    def by_process(self) -> dict[int, tuple[float, float]]:
        """For each by its id: what it adds, and its anonymous RSS, which copy-on-write does not move."""
        return {pid: (worker.added, worker.anonymous) for pid, worker in self._workers.items()}

    def read(self, now: float, parent_anonymous: int, parent_used: int, exact: bool) -> int:
        children = child_processes()
        has_changed = set(map(hash, children)) != self.known
        if has_changed:
            exact |= self._follow(list(children), parent_anonymous)
            self.unseen.start(self._parent.faulted(), parent_used)  # a new process counts its faults from 0
            self.is_calm = True
        self._readings += 1
        is_due = now >= self._correction_pace.due_at and self._readings >= self._waits_until
        if exact or has_changed or now >= self._rss_pace.due_at or (is_due and not self.is_calm):
            self._rss_pace.begin()
            before = self._total
            self._read_rss()
            must_correct = exact or (is_due and self._may_have_copied(parent_used, now))
            self._rss_pace.end(moved=abs(self._total - before) > MIB / 4)
            if must_correct and self._workers:
                self._correct(parent_used, now)
            elif is_due and not self.is_calm:
                self._note_stillness()
        return self._total

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].memory.close()

    def _add_up(self) -> None:
        self._total = int(sum(worker.added for worker in self._workers.values()))

    def _read_rss(self) -> None:
        for pid, worker in list(self._workers.items()):
            try:
                worker.anonymous = worker.memory.resident()[1]
            except GONE:
                self._workers.pop(pid).memory.close()
        self._add_up()

    def _faulted(self) -> float:
        try:
            return self._parent.faulted() + sum(worker.memory.faulted() for worker in self._workers.values())
        except GONE:
            return math.inf

    def _may_have_copied(self, parent_used: int, now: float) -> bool:
        if parent_used < LARGE:
            return True
        unseen = self.unseen.at_most(self._faulted(), parent_used)
        if self.is_calm:
            return self.unseen.need_a_count(unseen, parent_used, 1 + len(self._workers), now)
        return self._copied + unseen > self._least_move(parent_used)

    def _least_move(self, parent_used: int) -> float:
        return max(2 * MIB, 0.004 * (parent_used + self._total))

    def _follow(self, children: list[Any], parent_anonymous: int) -> bool:
        """Returns whether a new one is a fork of a server, with which it shares an unknown part."""
        self.known = set(map(hash, children))
        launchers = {child._popen.pid: child._popen for child in children if child._popen is not None}
        for pid in self._workers.keys() - launchers.keys():
            self._workers.pop(pid).memory.close()
        for pid in (new := launchers.keys() - self._workers.keys()):
            try:
                memory = open_process(pid)
            except GONE:
                continue
            self._workers[pid] = _Worker(memory, parent_anonymous if launchers[pid].method == "fork" else 0)
        return any(launchers[pid].method == "forkserver" for pid in new)

    def _correct(self, parent_used: int, now: float) -> None:
        self._correction_pace.begin()
        before = self._total
        try:
            # What the parent shares with its workers is already in its own figure.
            shared = self._parent.lent(parent_used) / len(self._workers)
            for worker in self._workers.values():
                worker.inherited = worker.anonymous - (worker.memory.proportional() - shared)
        except GONE:
            pass  # a worker ended in mid-reading; the next one drops it
        self._add_up()
        self._copied = max(0, self._copied + self._total - before)
        if parent_used >= LARGE:
            self.unseen.note_count(self._faulted(), parent_used, now)
        if self._copied > self._least_move(parent_used):
            self.is_calm, self._copied, self._moved_at = False, 0, self._readings
            self._correction_pace.end(moved=True)
        elif self._correction_pace.is_early or self._note_stillness():
            self._correction_pace.end()

    def _note_stillness(self) -> bool:
        """Returns whether that shows calm. On a busy machine time passes with few batches, which is no sign of it."""
        self._waits_until = self._moved_at + _READINGS_TO_SHOW_CALM
        if self._readings < self._waits_until:
            return False
        self.is_calm, self._copied = True, 0
        return True
