"""Carrying out the actions that look into the program."""

from collections.abc import Mapping

from guardtrain.common.faults import Faults, Feature
from guardtrain.compiling.ladder import Ladder
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.context import DiagnosisContext, Gauge
from guardtrain.diagnosis.garbage import GarbageCount
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.recount import recount
from guardtrain.diagnosis.runner import DiagnosisRunner
from guardtrain.policy.actions import ClearGarbage, CountGarbage, Diagnose, Look, Measure, Recount
from guardtrain.policy.observations import Diagnosed, GarbageCounted, Measured, Recounted, Result
from guardtrain.remedies import collect
from guardtrain.sensing.readers import ResourceReader

SHAPES_KEPT = 64  # bounds the state; only whether there are several matters


class Diagnoser:
    """A fault in any of them ends the running diagnosis, and switches them all off.

    Attributes:
        running: The diagnosis that is under way.
    """

    def __init__(
        self,
        program: Program,
        readers: Mapping[str, ResourceReader],
        ladder: Ladder,
        faults: Faults,
        *,
        finds_parts: bool,
    ):
        self._finds_parts = finds_parts
        self._program, self._readers, self._ladder, self._faults = program, readers, ladder, faults
        self.running: DiagnosisRunner | None = None
        self._last_censuses: dict[str, tuple[Census, bool] | None] = {}
        self._garbage: GarbageCount | None = None

    def perform(self, action: Look) -> Result | None:
        result = self._faults.isolate(Feature.DIAGNOSIS, self._perform, action)
        self._close_if_off()
        return result

    def advance(self, *, must_finish: bool) -> Diagnosed | None:
        """Take the running diagnosis a step on. Gives its outcome, if that ends it."""
        if (runner := self.running) is None:
            return None
        diagnosed = self._faults.isolate(Feature.DIAGNOSIS, runner.advance, must_finish=must_finish)
        if diagnosed is not None:
            self.running, self._last_censuses[runner.context.resource.name] = None, runner.context.last
        self._close_if_off()
        return diagnosed

    def note_shape(self, batch_shape: int) -> None:
        if (runner := self.running) is not None and len(runner.context.shapes) < SHAPES_KEPT:
            runner.context.shapes.add(batch_shape)

    def close(self) -> None:
        """End the running diagnosis, and let go of the censuses."""
        runner, self.running = self.running, None
        self._last_censuses.clear()
        if runner is not None:
            runner.close()

    def _close_if_off(self) -> None:
        if self._faults.is_off(Feature.DIAGNOSIS):
            self.close()

    def _perform(self, action: Look) -> Result | None:
        readers = self._readers
        match action:
            case Diagnose(resource):
                reader, graphs = readers[resource], self._ladder.graphs_at(action.since_step)
                gauge = Gauge(reader.each_step, reader.exact, reader.allocated, reader.requested)
                context = DiagnosisContext(self._program, action, reader.spec, gauge, graphs)
                if self._finds_parts and action.is_compiled and len(self._ladder.parts.names) > 1:
                    context.parts, context.has_cuda_graphs = self._ladder.parts, self._ladder.has_cuda_graphs
                self.running = DiagnosisRunner(context)
            case Measure(resource):
                return Measured(resource, readers[resource].allocated())
            case Recount(resource, reason, paths):
                if last := self._last_censuses.get(resource):
                    return recount(self._program, action, last[0], wide=last[1])
                return Recounted(resource, reason, tuple((path, None) for path in paths))
            case ClearGarbage():
                self._garbage = GarbageCount(self._program)
            case CountGarbage(resource, enough):
                assert self._garbage is not None
                # What is rebuilt every few steps often lives through a young collection.
                release = collect.ALL if self._garbage.is_full else collect.YOUNG
                garbage = self._garbage.collect(readers[resource].allocated, enough)
                return GarbageCounted(garbage.freed, release) if garbage else GarbageCounted()
        return None
