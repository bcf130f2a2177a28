"""Putting the job on the rung that the ranks have agreed on, and keeping that rung across restarts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import Message, notice
from guardtrain.compiling.ladder import Ladder, UnusedLadder
from guardtrain.compiling.rungs import EAGER, Rung, fingerprint
from guardtrain.compiling.step_times import StepTimes
from guardtrain.compiling.words import describe_label, describe_rungs
from guardtrain.policy import thresholds
from guardtrain.policy.actions import SetRung
from guardtrain.policy.arrangement import TOP, Arrangement, named_rungs, on_rung
from guardtrain.policy.observations import LadderReading
from guardtrain.policy.settings import RungTraits

_STUCK_POOL_SHARE = 1 / 2  # if more of the pools of CUDA graphs is left after a move, they were not freed


@dataclass(frozen=True)
class CompileOptions:
    """What the guard was asked to do about compilation.

    Attributes:
        compiles: Whether compiled code is looked after at all.
        intervenes: Whether growth is diagnosed, so that it may lead to a lower rung.
        tries_smallest_cure: Whether single submodules may step down.
    """

    rungs: list[Rung]
    compiles: bool
    intervenes: bool
    tries_smallest_cure: bool


def traits_of(rungs: list[Rung]) -> tuple[RungTraits, ...]:
    """Describe the rungs as plain data, for the policy."""
    return tuple(
        RungTraits(
            rung.label,
            is_eager=rung == EAGER,
            is_unfused=rung.is_unfused,
            is_users=rung.is_users,
            is_dynamic=rung.is_dynamic,
            can_drop_cuda_graphs=rung.is_users or rung.without_cuda_graphs() not in rungs,
        )
        for rung in rungs
    )


class Fallback:
    """Owns the ladder for one run. A fault in it switches compiling off, and the job stays on the rung that it has.

    Args:
        read_pools: Gives what is free in the device's private pools, and the room beside them.
        may_change: Whether the run may move to another rung.

    Attributes:
        wanted: The arrangement that this rank asks for.
        settled: The arrangement that finished trials have put the job on. A checkpoint keeps it.
        times: The times of the steps in the present arrangement, once something is compiled that may have to step down.
    """

    def __init__(
        self,
        model: nn.Module,
        options: CompileOptions,
        faults: Faults,
        emit: Callable[[Message], None],
        read_pools: Callable[[], tuple[float, float]],
        *,
        may_change: bool,
    ) -> None:
        self.ladder = faults.isolate(Feature.COMPILING, Ladder, model, options.rungs) or UnusedLadder(model)
        self.wanted = TOP
        self.settled = TOP
        self.times: StepTimes | None = None
        self._options = options
        self._faults = faults
        self._emit = emit
        self._read_pools = read_pools
        self._may_change = may_change and len(options.rungs) > 1
        self._first_step_on_rung = 0
        self._put_off: Callable[[], object] | None = None
        self._has_told_of_gradients = False
        self._is_stuck = False  # whether pools that could not be freed keep the job on its rung

    @property
    def is_settled(self) -> bool:
        """Tell whether no change of rung is under way, and dynamo has not been at work since the last reading."""
        return self._is_stuck or (self.wanted is self.ladder.arrangement and self.ladder.is_unchanged)

    def prepare(self) -> None:
        """Make the model safe to run compiled, before anything calls it."""
        if self._options.compiles:
            self._faults.isolate(Feature.COMPILING, self.ladder.prepare)

    def start(self, compile_state: dict[str, Any] | None, step: int) -> None:
        """Compile the model, on the rungs that an earlier run of this job settled on if there is a `compile_state`."""
        self._first_step_on_rung = step
        if self._options.compiles:
            self._faults.isolate(Feature.COMPILING, self._start, compile_state)

    def compile_state(self) -> dict[str, Any] | None:
        """Return the settled rungs as a checkpoint keeps them, or None if the job has never stepped down."""
        if self.settled == TOP:
            return None
        lowest = self.settled.lowest.index
        state = {**fingerprint(self._options.rungs), "rung": lowest}
        if self.settled != on_rung(lowest):
            state["arrangement"] = self.settled.as_plain_data()
        return state

    def begin_batch(self) -> None:
        """Tell any CUDA graphs that a batch begins. No fault switches this off: they would overwrite live outputs."""
        if self._put_off is not None:
            move = self._put_off
            self._put_off = None
            move()
        if not self.ladder.begin_batch() and not self._has_told_of_gradients:
            self._has_told_of_gradients = True
            text = (
                "the device has too little free memory to copy gradients out of the CUDA graphs. If backward fails on "
                "an overwritten output, use a mode without them, such as 'default' or 'max-autotune-no-cudagraphs'."
            )
            self._emit(notice(text))

    def read(self, step: int) -> LadderReading:
        """Return the `position`, with what dynamo has done since the last reading."""
        return self._faults.isolate(Feature.COMPILING, self._read, step) or self.position()

    def position(self) -> LadderReading:
        """Return where on the ladder the job is, and whether it can move."""
        ladder = self.ladder
        can_change = self._may_change and not self._is_stuck and not self._faults.is_off(Feature.COMPILING)
        return LadderReading(
            ladder.arrangement,
            self.settled,
            ladder.is_compiled,
            can_change,
            graphs=ladder.graphs,
            parts=ladder.parts.names,
            has_cuda_graphs=ladder.has_cuda_graphs,
            step_time=self.times.typical() if self.times else None,
        )

    def ask_for(self, action: SetRung) -> None:
        """Note the rungs that this rank's policy wants. Nothing moves until `follow`."""
        self.wanted = action.wanted
        self.settled = action.settled

    def follow(self, arrangement: Arrangement, settled: Arrangement, step: int) -> None:
        """Move to the arrangement that the ranks have agreed on, after `step`.

        A move that frees the pools of CUDA graphs is made as the next batch begins.
        """
        self.settled = self.settled.join(settled)
        self.wanted = self.wanted.join(self.settled)
        self._put_off = None
        if arrangement != self.ladder.arrangement and not self._is_stuck:
            move = partial(self._faults.isolate, Feature.COMPILING, self._move_to, arrangement, step)
            if torch.cuda.is_initialized() and self.ladder.frees_pools_for(arrangement):
                self._put_off = move  # later hooks of this batch still get its outputs, which lie in those pools
            else:
                move()
        if self.wanted == self.ladder.arrangement:
            self.wanted = self.ladder.arrangement  # so that a calm step can compare them by identity

    def _start(self, compile_state: dict[str, Any] | None) -> None:
        if compile_state:
            self._restore(compile_state)
        self.ladder.install(self.wanted)

    def _restore(self, compile_state: dict[str, Any]) -> None:
        """Take over a checkpoint's rungs, unless the ladder or the compiler has changed since."""
        if self._options.tries_smallest_cure and "arrangement" in compile_state:
            stored = Arrangement.from_plain_data(compile_state["arrangement"])
        else:
            stored = on_rung(compile_state["rung"])
        if stored == TOP:
            return
        rungs = self._options.rungs
        changed = [name for name, value in fingerprint(rungs).items() if compile_state.get(name) != value]
        if changed:
            what = " and ".join("the fallback list" if name == "ladder" else name for name in changed)
            text = f"the fallback that the checkpoint records is not applied, since {what} changed."
        else:
            self.wanted = stored
            self.settled = stored
            named = named_rungs([rung.label for rung in rungs], stored, TOP)
            text = f"starting on {describe_rungs(named)}, where this job fell back to before."
        self._emit(notice(text, level=logging.INFO, on_all_ranks=True))

    def _read(self, step: int) -> LadderReading:
        ladder = self.ladder
        ladder.note_graphs(step)
        if self.times is None and ladder.is_in_use and self._may_change and self._options.intervenes:
            self.times = StepTimes()
        is_moving_down = not ladder.arrangement.includes(self.wanted)
        failure, parts = (None, ()) if is_moving_down or self._is_stuck else ladder.failure()
        idle_steps = step + 1 - self._first_step_on_rung if ladder.is_idle else 0
        return replace(self.position(), failure=failure, failed_parts=parts, idle_steps=idle_steps)

    def _move_to(self, arrangement: Arrangement, step: int) -> None:
        ladder = self.ladder
        before = ladder.arrangement
        pooled = 0.0
        if ladder.has_cuda_graphs and ladder.frees_pools_for(arrangement):
            pooled, _ = self._read_pools()
        ladder.install(arrangement)
        self._first_step_on_rung = step + 1
        if self.times is not None:
            self.times = StepTimes()
        if pooled and self._are_pools_in_the_way(pooled):
            ladder.install(before)
            self._is_stuck = True
            text = (
                "the memory pools of the CUDA graphs could not be freed, and no other backend fits beside them. "
                f"The job stays on {describe_label(ladder.rung.label)}."
            )
            self._emit(notice(text))

    def _are_pools_in_the_way(self, pooled: float) -> bool:
        """Tell whether the pools have stayed, and leave no room for the next step, which needs anew what they held."""
        left, room = self._read_pools()
        return left > _STUCK_POOL_SHARE * pooled and room < (1 + thresholds.EAGER_SWING_SHARE) * pooled
