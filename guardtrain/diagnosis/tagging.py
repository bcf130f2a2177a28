"""The few steps of a diagnosis that run in eager, under a dispatch mode that tags each tensor with its line."""

from collections.abc import Callable, Generator

from guardtrain import thresholds
from guardtrain.diagnosis.native_tracking import PhaseMeter
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.tags import LineTagger


class Tagging:
    """Its tags stay readable after its steps.

    Attributes:
        wants_eager: Whether it asks for compiled code to run in eager; it goes on once `in_eager` is set.
    """

    def __init__(self) -> None:
        self.wants_eager = self.in_eager = self._is_running = False
        self.tagger: LineTagger | None = None
        self.phases: PhaseMeter | None = None
        self.steps = self._evaluation_batches = 0

    def enter_phase(self, phase: str) -> None:
        if not self._is_running or self.tagger is None:
            return
        self._evaluation_batches += phase == "evaluation"
        if phase == "evaluation" and self._evaluation_batches > thresholds.TAGGED_EVALUATION_BATCHES:
            self.tagger.suspend(True)
        elif self.phases is not None:
            self.tagger.suspend(False)
            self.phases.enter(phase)
        else:
            # Under a dispatch mode a few backward formulas round differently, and no line of the user's runs there.
            self.tagger.suspend(phase == "backward")

    def run(
        self, program: Program, must_finish: Callable[[], bool], phases_by: tuple[Callable[[], float], int] | None
    ) -> Generator[None, None, None]:
        """`phases_by` is a reading of the heap and its cost, if the growth is also to be placed in a phase."""
        self.wants_eager = True
        try:
            for _ in range(thresholds.STEPS_TO_AGREE):
                if not self.in_eager and not must_finish():
                    yield
            if not self.in_eager or must_finish():
                return
            self.tagger = tagger = LineTagger(frozenset(map(id, program.waiting_frames())))
            if phases_by is not None:
                allocated, heap_chunks = phases_by
                self.phases = PhaseMeter(lambda: allocated() - tagger.host_bytes_alive(), heap_chunks)
            try:
                tagger.start()
                self._is_running = True
                while self.steps < thresholds.TAGGED_STEPS and not must_finish():
                    yield
                    self.steps += not must_finish()
                    if self.phases is not None:
                        self.phases.end_step()
            finally:
                self._is_running = False
                tagger.stop()
            if tagger.fault is not None:
                raise RuntimeError(f"tagging tensors with their lines failed. {tagger.fault}")
        finally:
            self.wants_eager = False
