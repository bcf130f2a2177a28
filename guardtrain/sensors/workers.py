"""The memory that DataLoader workers add to their parent's."""

import multiprocessing.process
from dataclasses import dataclass
from typing import Any

from guardtrain.sensors.pace import Pace
from guardtrain.sensors.process import GONE, ProcessMemory, open_process
from guardtrain.sizes import MIB


def child_processes() -> set[Any]:
    # Not active_children(), which would reap a dead worker before its DataLoader can report it. Other ranks and
    # compiler processes are started without multiprocessing, so they are rightly not here.
    return multiprocessing.process._children  # type: ignore[attr-defined,no-any-return]


@dataclass
class _Worker:
    memory: ProcessMemory
    inherited: float  # the part of its anonymous memory that it shares with the parent, so is counted there
    anonymous: int = 0


class Workers:
    """Follows each worker's RSS on every batch, and corrects it, on a time budget, for shared and copied pages."""

    def __init__(self, parent: ProcessMemory) -> None:
        self._parent = parent
        self._workers: dict[int, _Worker] = {}
        self._known: set[int] = set()
        self._pace = Pace(share=0.003, busy_share=0.15)
        self.resident = 0  # their summed anonymous RSS, which copy-on-write does not move

    def __len__(self) -> int:
        return len(self._workers)

    def read(self, now: float, parent_anonymous: int, parent_used: int, exact: bool) -> int:
        children = child_processes()
        if not children and not self._known:
            return 0
        if set(map(hash, children)) != self._known:
            self._follow(list(children), parent_anonymous)
        for pid, worker in list(self._workers.items()):
            try:
                worker.anonymous = worker.memory.resident()[1]
            except GONE:
                self._workers.pop(pid).memory.close()
        if self._workers and (exact or now >= self._pace.due_at):
            self._correct(parent_used)
        self.resident = sum(worker.anonymous for worker in self._workers.values())
        return self._total()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].memory.close()

    def _total(self) -> int:
        return int(sum(max(0, worker.anonymous - worker.inherited) for worker in self._workers.values()))

    def _follow(self, children: list[Any], parent_anonymous: int) -> None:
        self._known = set(map(hash, children))
        launchers = {child._popen.pid: child._popen for child in children if child._popen is not None}
        for pid in self._workers.keys() - launchers.keys():
            self._workers.pop(pid).memory.close()
        for pid in launchers.keys() - self._workers.keys():
            try:
                memory = open_process(pid)
            except GONE:
                continue
            self._workers[pid] = _Worker(memory, parent_anonymous if launchers[pid].method == "fork" else 0)

    def _correct(self, parent_used: int) -> None:
        self._pace.begin()
        before = self._total()
        try:
            # What the parent shares with its workers is already in its own figure.
            shared = self._parent.lent(parent_used) / len(self._workers)
            for worker in self._workers.values():
                worker.inherited = worker.anonymous - (worker.memory.proportional() - shared)
        except GONE:
            pass  # a worker ended in mid-reading; the next batch drops it
        self._pace.end(moved=self._total() - before > max(2 * MIB, 0.004 * (parent_used + before)))
