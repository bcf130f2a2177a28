"""The rungs that a running job is on, and moving it to others."""

import contextlib
import importlib.metadata
import time
from collections import deque
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.compiling.cuda_graphs import BatchMarker, release_pools
from guardtrain.compiling.parts import CompiledModel, Override, Parts
from guardtrain.compiling.rungs import EAGER, USER, Rung
from guardtrain.compiling.user_compiled import (
    UserCompiled,
    find_user_compiled,
    has_compiled_neighbour,
    users_rung_with_cuda_graphs,
)
from guardtrain.policy.arrangement import TOP, Arrangement, Placement


def refuse_compiling_twice(model: nn.Module, rungs: list[Rung]) -> None:
    if rungs[0] != USER and (part := find_user_compiled(model)):
        raise ValueError(
            f"compile={rungs[0].label!r} was given, but {part} is compiled already. "
            "Remove your torch.compile call, or leave compile= out: your own compilation is guarded too."
        )


def fingerprint(rungs: list[Rung]) -> dict[str, Any]:
    """What a verdict on the ladder depends on."""
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = None
    return {"ladder": [rung.signature for rung in rungs], "torch": str(torch.__version__), "triton": triton}


class Ladder:
    """Runs each part of a model on one of `rungs`, between `install` and `remove`.

    Attributes:
        parts: Those that the guard compiles, or that the user has.
    """

    def __init__(self, model: nn.Module, rungs: list[Rung]) -> None:
        self.rungs, self.arrangement, self._model = rungs, TOP, model
        self._is_users = rungs[0] == USER
        self.parts: Parts = UserCompiled(model) if self._is_users else CompiledModel(model, has_fallback=len(rungs) > 1)
        self._for_the_run = contextlib.ExitStack()
        self._for_the_rung = contextlib.ExitStack()
        self._graphs_before = internals.graphs_compiled()
        self._frames_seen = -1
        self._counts = deque([(0, self._graphs_before)], maxlen=16)
        self._failures_seen = internals.frames_failed()
        self._entered_at = time.time()
        self._user_compiled = self._is_shielded = self._is_installed = False
        self._has_intervened = not self._is_users  # whether the guard has caused any compilation
        self._users_graph_rung: Rung | None = None
        self._marker: BatchMarker | None = None

    @property
    def rung(self) -> Rung:
        """The lowest in force."""
        placements = [self.arrangement.whole, *map(self.arrangement.placement, self.parts.names)]
        return self.rung_at(max(placements)) if self.is_in_use else EAGER

    @property
    def labels(self) -> tuple[tuple[str, str], ...]:
        """Of each part's rung. Where no part is known, the model is the one."""
        names = self.parts.names or (("",) if self.is_in_use and self.rungs[0] != EAGER else ())
        return tuple((name, self.rung_at(self.arrangement.placement(name)).label) for name in names)

    @property
    def is_in_use(self) -> bool:
        """Whether anything is compiled on the top rung. The user's own compilation may show only once it runs."""
        return not self._is_users or self._user_compiled or self.graphs > 0

    @property
    def is_compiled(self) -> bool:
        return self.is_in_use and self.rungs[self.arrangement.whole.index] != EAGER

    @property
    def has_cuda_graphs(self) -> bool:
        return self._uses_cuda_graphs(self.arrangement.whole)

    @property
    def graphs(self) -> int:
        return max(0, internals.graphs_compiled() - self._graphs_before)

    @property
    def is_unchanged(self) -> bool:
        """Whether dynamo has left it as `note_graphs` last found it."""
        return internals.frames_seen() == self._frames_seen and not self.parts.failures

    @property
    def is_idle(self) -> bool:
        """Whether the guard should have compiled something by now, and has not."""
        should_compile = self._is_installed and not self._is_users and self.is_compiled and not self.arrangement.parts
        return should_compile and not (self.parts.names and self.graphs)

    def rung_at(self, placement: Placement) -> Rung:
        rung = self.rungs[placement.index]
        if placement.lacks_cuda_graphs:
            rung = ((self._users_graph_rung if rung.is_users else None) or rung).without_cuda_graphs()
        return rung.with_dynamic_shapes() if placement.is_dynamic else rung

    def graphs_at(self, step: int) -> int:
        """Dynamo's count of graphs as it stood at a recent step."""
        return next((count for at, count in reversed(self._counts) if at <= step), self._counts[0][1])

    def note_graphs(self, step: int) -> None:
        self._frames_seen = internals.frames_seen()
        if (count := internals.graphs_compiled()) != self._counts[-1][1]:
            self._counts.append((step, count))
            self._find_users_code()

    def prepare(self) -> None:
        """Make the model safe to run compiled. It may be called again once the model has more parts."""
        if self._is_users and not self._user_compiled:
            self._user_compiled = find_user_compiled(self._model) is not None or has_compiled_neighbour(self._model)
        if self._is_shielded or not self.is_in_use or self.rungs[0] == EAGER:
            return
        self._is_shielded = True
        for name in ("log", "log_dict"):  # dynamo crashes when it traces Lightning's logging
            method = getattr(self._model, name, None)
            if callable(method) and not isinstance(method, nn.Module):
                self._for_the_run.callback(Override(self._model, name, torch.compiler.disable(method)).remove)
        if len(self.rungs) > 1:
            survivable = internals.compile_errors_survivable(
                backward_too=not self._is_users, has_intervened=lambda: self._has_intervened
            )
            self._for_the_run.enter_context(survivable)

    def frees_pools_for(self, arrangement: Arrangement) -> bool:
        """Whether going there leaves CUDA graphs. The user's own may have been turned on in ways that do not show."""
        now, names = self.arrangement, (None, *self.parts.names)
        moved = [now.placement(name) for name in names if now.placement(name) != arrangement.placement(name)]
        leaves_users = self._is_users and now.whole.index == 0 < arrangement.whole.index
        return self._is_installed and (leaves_users or any(map(self._uses_cuda_graphs, moved)))

    def install(self, arrangement: Arrangement = TOP) -> None:
        """Call it between batches only. A part that stays where it is keeps its graphs, unless pools are freed."""
        self.prepare()
        self._user_compiled |= self._is_users and arrangement != TOP
        self._has_intervened |= arrangement != TOP
        self._find_users_code()
        frees_pools = self.frees_pools_for(arrangement)
        self._leave_rung()
        self.arrangement, self._entered_at, self._is_installed = arrangement, time.time(), True
        whole, lower = self.rung_at(arrangement.whole), {name: self.rung_at(each) for name, each in arrangement.parts}
        if frees_pools and torch.cuda.is_initialized():
            self.parts.remove()
            release_pools(self._model)
        self.parts.arrange(whole, lower, last=self.rungs[-1])
        if whole.uses_cuda_graphs:
            self._marker = BatchMarker(self._model)
            self._for_the_rung.callback(self._marker.remove)
        if self._is_users and any(each.is_dynamic for each in arrangement.placements):
            self._for_the_rung.enter_context(internals.changing_shapes_made_dynamic())

    def begin_batch(self) -> bool:
        """Returns whether there was room to copy gradients out of CUDA graphs."""
        return self._marker is None or self._marker.begin_batch()

    def failure(self) -> tuple[str | None, tuple[str, ...]]:
        """Why a rung failed to compile, if it did and there is one below; and the parts, if they are known."""
        if failures := self.parts.failures:
            parts = () if None in failures else tuple(name for name in failures if name is not None)
            return next(iter(failures.values())), parts
        if not self._is_shielded or (count := internals.frames_failed()) == self._failures_seen:
            return None, ()
        self._failures_seen = count
        is_last = self.arrangement.whole.index + 1 == len(self.rungs)
        return None if is_last else internals.compiler_fault_since(self._entered_at), ()

    def remove(self) -> None:
        self._leave_rung()
        self.parts.remove()
        self._for_the_run.close()

    def _uses_cuda_graphs(self, placement: Placement) -> bool:
        rung = self.rung_at(placement)
        return self._users_graph_rung is not None if rung.is_users else rung.uses_cuda_graphs

    def _find_users_code(self) -> None:
        if isinstance(self.parts, UserCompiled) and self.is_in_use:
            self.parts.find_parts()
            self._users_graph_rung = self._users_graph_rung or users_rung_with_cuda_graphs()

    def _leave_rung(self) -> None:
        self._for_the_rung.close()
        self._marker = None
