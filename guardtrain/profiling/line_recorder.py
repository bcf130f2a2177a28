"""What each line of one call did to memory."""

import linecache
import os
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from guardtrain.common.sizes import MIB, format_size
from guardtrain.profiling.ledger import Ledger
from guardtrain.profiling.storages import StorageWatcher
from guardtrain.profiling.tables import Table
from guardtrain.sensing.process import open_process


@dataclass
class _Tensors:
    """One line's tensor bytes on the host, or on devices. `kept` is the most that was `alive` when the line ended."""

    made: int = 0
    alive: int = 0
    kept: int = 0

    def release(self, nbytes: int) -> None:
        self.alive -= nbytes


@dataclass
class _Line:
    hits: int = 0
    rss: int = 0
    increment: int = 0
    host: _Tensors = field(default_factory=_Tensors)
    device: _Tensors = field(default_factory=_Tensors)


class LineRecorder(StorageWatcher):
    """Charges the process's growth and each new storage to the running line. Give `on_event` to `LineEvents`."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: defaultdict[int, _Line] = defaultdict(_Line)
        self._running: list[_Line | None] = []  # one for each level of a recursion
        self._ledger = Ledger()
        self._process = open_process(os.getpid())
        self._rss = self._process.resident()[0]

    def close(self) -> None:
        self.stop()
        self._process.close()

    def on_event(self, event: str, number: int) -> None:
        before, self._rss = self._rss, self._process.resident()[0]
        if self._running and (ended := self._running[-1]) is not None:
            ended.rss = max(ended.rss, self._rss)
            ended.increment += self._rss - before
            for tensors in (ended.host, ended.device):
                tensors.kept = max(tensors.kept, tensors.alive)
        if event == "call":
            self._running.append(None)
        elif event == "return":
            self._running.pop()
        else:
            line = self._running[-1] = self._lines[number]
            line.hits += 1

    def on_result(self, op: Any, tensor: torch.Tensor, storage: torch.UntypedStorage, *, is_new: bool) -> None:
        life = self._ledger.note_result(storage, is_new=is_new)
        if life is not None and self._running and (line := self._running[-1]) is not None:
            tensors = line.host if life.device.type == "cpu" else line.device
            tensors.made += life.nbytes
            tensors.alive += life.nbytes
            life.on_end = tensors.release

    def table(self, code: CodeType) -> Table:
        places = ["host", "device"] if any(line.device.made for line in self._lines.values()) else ["host"]
        header = ["line", "hits", "RSS MiB", "increment"]
        header += [f"{place} {column}" for place in places for column in ("made", "kept")]
        linecache.checkcache(code.co_filename)
        last = max([code.co_firstlineno, *(number for _, _, number in code.co_lines() if number)])
        sources = {n: linecache.getline(code.co_filename, n).expandtabs() for n in range(code.co_firstlineno, last + 1)}
        first = sources[code.co_firstlineno]
        indent = first[: len(first) - len(first.lstrip())]
        rows = []
        for number, source in sources.items():
            line = self._lines.get(number)
            figures = _figures(line, places) if line else [""] * (len(header) - 1)
            rows.append([str(number), *figures, source.removeprefix(indent).rstrip()])
        return Table([*header, "source"], rows, text_columns=(len(header),))


def _figures(line: _Line, places: list[str]) -> list[str]:
    sizes = [size for place in places for size in (getattr(line, place).made, getattr(line, place).kept)]
    return [f"{line.hits:,}", f"{line.rss / MIB:,.1f}", f"{line.increment / MIB:+,.1f}", *map(format_size, sizes)]
