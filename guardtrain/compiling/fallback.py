"""Putting the job on the rung that the ranks have agreed on."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import Message, notice
from guardtrain.compiling.ladder import Ladder, fingerprint
from guardtrain.compiling.rungs import EAGER, Rung
from guardtrain.compiling.step_times import StepTimes
from guardtrain.compiling.words import describe_rungs
from guardtrain.policy import thresholds
from guardtrain.policy.actions import SetRung
from guardtrain.policy.arrangement import TOP, Arrangement, named_rungs, on_rung
from guardtrain.policy.observations import LadderReading
from guardtrain.policy.settings import RungTraits

MOST_SHARE = 1 / 2  # for one holder, kind of bytes or line to stand for the whole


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
    return tuple(
        RungTraits(
            each.label,
            is_eager=each == EAGER,
            is_unfused=each.is_unfused,
            is_users=each.is_users,
            is_dynamic=each.is_dynamic,
            can_drop_cuda_graphs=each.is_users or each.without_cuda_graphs() not in rungs,
        )
        for each in rungs
    )


class Fallback:
    """Owns the ladder for one run.

    Args:
        read_pools: Gives what is free in the device's private pools, and the room beside them.

    Attributes:
        wanted: The arrangement that this rank asks for.
        settled: The one that concluded verdicts put the job on.
        times: Of the steps in the present one, once something is compiled that may have to step down.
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
        self.ladder = Ladder(model, options.rungs)
        self.wanted = self.settled = TOP
        self.times: StepTimes | None = None
        self._options, self._faults, self._emit, self._read_pools = options, faults, emit, read_pools
        self._may_change = may_change and len(options.rungs) > 1
        self._entered_at, self._has_told_of_gradients, self._is_stuck = 0, False, False

    @property
    def is_settled(self) -> bool:
        """Whether no change of rung is under way, and dynamo has not been at work since the last reading."""
        return self._is_stuck or (self.wanted is self.ladder.arrangement and self.ladder.is_unchanged)

    def prepare(self) -> None:
        if self._options.compiles:
            self._faults.isolate(Feature.COMPILING, self.ladder.prepare)

    def start(self, compile_state: dict[str, Any] | None, step: int) -> None:
        """Compile, on the rungs that an earlier run of this job concluded on."""
        self._entered_at = step
        if self._options.compiles:
            self._faults.isolate(Feature.COMPILING, self._start, compile_state)

    def compile_state(self) -> dict[str, Any] | None:
        if self.settled == TOP:
            return None
        compile_state = {**fingerprint(self.ladder.rungs), "rung": self.settled.lowest.index}
        is_plain = self.settled == on_rung(compile_state["rung"])
        return compile_state if is_plain else {**compile_state, "arrangement": self.settled.as_plain_data()}

    def begin_batch(self) -> None:
        # Never switched off by a fault: without its marks, CUDA graphs would overwrite live outputs.
        if not self.ladder.begin_batch() and not self._has_told_of_gradients:
            self._has_told_of_gradients = True
            text = (
                "there is no room on the device to copy gradients out of the CUDA graphs. If backward fails on an "
                "overwritten output, use a rung without them, such as 'default' or 'max-autotune-no-cudagraphs'."
            )
            self._emit(notice(text))

    def read(self, step: int) -> LadderReading:
        """The position, and what dynamo has done since the last reading."""
        return self._faults.isolate(Feature.COMPILING, self._read, step) or self.position()

    def position(self) -> LadderReading:
        ladder, can_change = self.ladder, self._may_change and not self._faults.is_off(Feature.COMPILING)
        return LadderReading(
            ladder.arrangement,
            self.settled,
            ladder.is_compiled,
            can_change and not self._is_stuck,
            graphs=ladder.graphs,
            parts=ladder.parts.names,
            has_cuda_graphs=ladder.has_cuda_graphs,
            step_time=self.times.typical() if self.times else None,
        )

    def ask_for(self, action: SetRung) -> None:
        self.wanted, self.settled = action.wanted, action.settled

    def follow(self, arrangement: Arrangement, settled: Arrangement, step: int) -> None:
        """Do as the ranks have agreed, after `step`."""
        self.settled = self.settled.join(settled)
        self.wanted = self.wanted.join(self.settled)
        if arrangement != self.ladder.arrangement and not self._is_stuck:
            self._faults.isolate(Feature.COMPILING, self._go_to, arrangement, step)
        if self.wanted == self.ladder.arrangement:
            self.wanted = self.ladder.arrangement  # so that a calm step can compare them by identity

    def _start(self, compile_state: dict[str, Any] | None) -> None:
        if compile_state and (stored := self._stored_arrangement(compile_state)) != TOP:
            now = fingerprint(self.ladder.rungs)
            if changed := [name for name in now if compile_state.get(name) != now[name]]:
                text = f"the checkpoint's verdict on compilation is dropped, since {' and '.join(changed)} changed."
            else:
                self.wanted = self.settled = stored
                rungs = named_rungs([each.label for each in self.ladder.rungs], stored, TOP)
                text = f"starting on {describe_rungs(rungs)}, where this job fell back to before."
            self._emit(notice(text, level=logging.INFO, on_all_ranks=True))
        self.ladder.install(self.wanted)

    def _stored_arrangement(self, compile_state: dict[str, Any]) -> Arrangement:
        if self._options.tries_smallest_cure and "arrangement" in compile_state:
            return Arrangement.from_plain_data(compile_state["arrangement"])
        return on_rung(compile_state["rung"])

    def _read(self, step: int) -> LadderReading:
        ladder = self.ladder
        ladder.note_graphs(step)
        if self.times is None and ladder.is_in_use and self._may_change and self._options.intervenes:
            self.times = StepTimes()
        may_fail = ladder.arrangement.includes(self.wanted) and not self._is_stuck
        failure, parts = ladder.failure() if may_fail else (None, ())
        idle_steps = step + 1 - self._entered_at if ladder.is_idle else 0
        return replace(self.position(), failure=failure, failed_parts=parts, idle_steps=idle_steps)

    def _go_to(self, arrangement: Arrangement, step: int) -> None:
        ladder, before = self.ladder, self.ladder.arrangement
        pooled = self._read_pools()[0] if ladder.has_cuda_graphs and ladder.frees_pools_for(arrangement) else 0.0
        ladder.install(arrangement)
        self._entered_at, self.times = step + 1, self.times and StepTimes()
        # The next step needs anew what the pools held, and would fail if they have stayed.
        left, room = self._read_pools() if pooled else (0.0, 0.0)
        if left > MOST_SHARE * pooled and room < (1 + thresholds.EAGER_SWING_SHARE) * pooled:
            ladder.install(before)
            self._is_stuck = True
            text = "the pools of the CUDA graphs could not be freed, and no other rung fits beside them. The job"
            self._emit(notice(f"{text} stays on {ladder.rung.label!r}."))
