"""The memory that DataLoader workers, and other `multiprocessing` children, add to their parent's.

A forked worker's RSS includes every page that it still shares with its parent, and does not move when it copies one.
So each worker has an `inherited` part, which is taken off its RSS. Reading RSS is cheap. Finding the inherited part
takes a *count* of the shared pages, which is slow, and `pacing.py` says when one is made.
"""

import math
import multiprocessing.process
from dataclasses import dataclass
from typing import Any

from guardtrain.common.sizes import MIB
from guardtrain.sensing import pacing
from guardtrain.sensing.process import GONE, ProcessMemory, open_process

LARGE = 768 * MIB  # in a smaller process, shared pages are counted whenever the budget allows
_LEAST_RSS_MOVE = MIB / 4
_LEAST_COPIED_BYTES = 2 * MIB  # less than this is the noise of a count
_LEAST_COPIED_SHARE = 0.004  # a count's noise grows with the memory of the parent and its workers


def child_processes() -> set[Any]:
    """Return the processes that `multiprocessing` has started here and not yet joined."""
    # Not active_children(), which would reap a dead worker before its DataLoader can report it. Other ranks and
    # compiler processes are started without multiprocessing, so they are rightly not here.
    return multiprocessing.process._children  # type: ignore[attr-defined,no-any-return]


@dataclass
class _Worker:
    """One child process.

    Attributes:
        inherited: The part of its anonymous memory that it shares with the parent, and that is counted there.
        left_by_spills: The part of what it adds that it had shared until a spill, and so has not gained.
    """

    memory: ProcessMemory
    inherited: float
    anonymous: int = 0
    left_by_spills: float = 0.0

    @property
    def added(self) -> float:
        return max(0, self.anonymous - self.inherited)


class Workers:
    """Follows each worker's RSS, and corrects it for shared and copied pages.

    Attributes:
        known: The hashes of the children at the last reading.
        is_calm: False while the workers are copying pages.
    """

    def __init__(self, parent: ProcessMemory) -> None:
        self.known: set[int] = set()
        self.is_calm = True
        self._parent = parent
        self._workers: dict[int, _Worker] = {}
        self._total = 0
        self._gate = pacing.LargeProcessGate(pacing.now())
        self._rss_pacer = pacing.Pacer(pacing.WORKERS)
        self._count_pacer = pacing.Pacer(pacing.SHARED_PAGES)
        self._copied = 0  # since the counts last showed a move
        # These four count calls of `read`, of which there is one a batch.
        self._batches = 0
        self._counted_at = 0
        self._moved_at = 0
        self._count_waits_until = 0
        # These two are as of the last count, in a large process.
        self._faulted_then = 0.0
        self._parent_used_then = 0

    def by_process(self) -> dict[int, tuple[float, float]]:
        """Return, by process id, what each worker adds itself, and its anonymous RSS, which copying does not move."""
        return {pid: (worker.added - worker.left_by_spills, worker.anonymous) for pid, worker in self._workers.items()}

    @property
    def left_by_spills(self) -> int:
        """The pages that the parent has spilled, and that stay in memory until the present workers end."""
        return int(sum(worker.left_by_spills for worker in self._workers.values()))

    def note_spill(self, before: dict[int, tuple[float, float]]) -> None:
        """Put down to a spill what the workers have come to add since `by_process` gave that."""
        for pid, (added, _) in self.by_process().items():
            if pid in before:
                self._workers[pid].left_by_spills += max(0.0, added - before[pid][0])

    def note_room(self, room: float) -> None:
        """Note what is left under the host's limit, the user's own included."""
        self._gate.room = room

    def read(self, now: float, parent_anonymous: int, parent_used: int, *, exact: bool) -> int:
        """Return the bytes that the workers add, after taking the readings that are due."""
        self._batches += 1
        children = child_processes()
        has_changed = set(map(hash, children)) != self.known
        if has_changed:
            has_forks_of_server = self._follow(list(children), parent_anonymous, parent_used)
            exact = exact or has_forks_of_server
        is_count_due = self._is_count_due(now, parent_used)
        follows_copying = is_count_due and not self.is_calm
        if exact or has_changed or follows_copying or now >= self._rss_pacer.due_at:
            self._read_rss()
            must_count = exact or (is_count_due and self._may_have_copied(parent_used, now))
            if must_count and self._workers:
                self._count_shared_pages(parent_used, now)
            elif follows_copying:
                self._note_stillness()
        return self._total

    def close(self) -> None:
        """Close the files of every worker."""
        while self._workers:
            _, worker = self._workers.popitem()
            worker.memory.close()

    def _is_count_due(self, now: float, parent_used: int) -> bool:
        """Tell whether the shared pages may be counted. Fast steps must not leave too few counts to show a rise."""
        if self._batches < self._count_waits_until:
            return False
        is_overdue = self._batches - self._counted_at >= pacing.MOST_BATCHES_BETWEEN_COUNTS
        return now >= self._count_pacer.due_at or (is_overdue and not self.is_calm and parent_used < LARGE)

    def _follow(self, children: list[Any], parent_anonymous: int, parent_used: int) -> bool:
        """Take up the new children, and drop those that have ended.

        Return whether a new one is a fork of a server, with which it shares an unknown part.
        """
        self.known = set(map(hash, children))
        self.is_calm = True
        self._faulted_then = self._parent.faulted()  # a new process counts its faults from 0
        self._parent_used_then = parent_used
        self._gate.note_new_workers()
        methods = {child._popen.pid: child._popen.method for child in children if child._popen is not None}
        for pid in self._workers.keys() - methods.keys():
            self._workers.pop(pid).memory.close()
        new = methods.keys() - self._workers.keys()
        for pid in new:
            try:
                memory = open_process(pid)
            except GONE:
                continue
            inherited = parent_anonymous if methods[pid] == "fork" else 0
            self._workers[pid] = _Worker(memory, inherited)
        return any(methods[pid] == "forkserver" for pid in new)

    def _read_rss(self) -> None:
        self._rss_pacer.begin()
        for pid, worker in list(self._workers.items()):
            try:
                worker.anonymous = worker.memory.resident()[1]
            except GONE:
                self._workers.pop(pid).memory.close()
        self._rss_pacer.end(moved=abs(self._add_up()) > _LEAST_RSS_MOVE)

    def _add_up(self) -> int:
        """Update the total, and return by how much it has changed."""
        before = self._total
        self._total = int(sum(worker.added for worker in self._workers.values()))
        return self._total - before

    def _may_have_copied(self, parent_used: int, now: float) -> bool:
        if parent_used < LARGE:
            return True
        unseen = self._most_unseen(parent_used)
        if not self.is_calm:
            return self._copied + unseen > self._least_copied(parent_used)
        return self._gate.is_due(now, unseen=unseen, size=parent_used, processes=1 + len(self._workers))

    def _most_unseen(self, parent_used: int) -> float:
        """Return the most bytes that can have been copied since the last count."""
        freed = max(0, self._parent_used_then - parent_used)  # what the parent has freed may live on in its workers
        unseen = self._faulted() - self._faulted_then + freed
        return math.inf if math.isnan(unseen) else unseen  # where faults are not known, both counts are infinite

    def _faulted(self) -> float:
        try:
            return self._parent.faulted() + sum(worker.memory.faulted() for worker in self._workers.values())
        except GONE:
            return math.inf

    def _least_copied(self, parent_used: int) -> float:
        return max(_LEAST_COPIED_BYTES, _LEAST_COPIED_SHARE * (parent_used + self._total))

    def _count_shared_pages(self, parent_used: int, now: float) -> None:
        self._count_pacer.begin()
        self._counted_at = self._batches
        try:
            # What the parent shares with its workers is already in its own figure.
            shared = self._parent.lent(parent_used) / len(self._workers)
            for worker in self._workers.values():
                worker.inherited = worker.anonymous - (worker.memory.proportional() - shared)
        except GONE:
            pass  # a worker ended in mid-reading, and the next reading drops it
        self._copied = max(0, self._copied + self._add_up())
        if parent_used >= LARGE:
            self._faulted_then = self._faulted()
            self._parent_used_then = parent_used
            self._gate.note_count(now)
        if self._copied > self._least_copied(parent_used):
            self.is_calm = False
            self._copied = 0
            self._moved_at = self._batches
            self._count_pacer.end(moved=True)
        elif self._count_pacer.is_early or self._note_stillness():
            self._count_pacer.end()

    def _note_stillness(self) -> bool:
        """Note that nothing has been copied, and return whether that has lasted for enough batches to show calm."""
        self._count_waits_until = self._moved_at + pacing.BATCHES_TO_SHOW_CALM
        if self._batches < self._count_waits_until:
            return False
        self.is_calm = True
        self._copied = 0
        return True
