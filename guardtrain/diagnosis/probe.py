"""One diagnosis, spread over a bounded number of steps."""

import contextlib
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import findings, native, source
from guardtrain.diagnosis.amounts import Resource
from guardtrain.diagnosis.census import Census
from guardtrain.diagnosis.findings import Finding
from guardtrain.diagnosis.holders import Holder, find_holders, largest
from guardtrain.diagnosis.recompiles import explain_recompiles
from guardtrain.diagnosis.releases import GarbageTrial, Release, trim_heap
from guardtrain.diagnosis.subject import Subject
from guardtrain.diagnosis.tags import LineTagger
from guardtrain.sensors.workers import child_processes

Steps = Generator[None, None, None]

_TAGGED_STEPS = 4
_WORTH_NAMING = 0.05  # of the growth
_WORTH_HUNTING = 0.4


@dataclass(frozen=True)
class Level:
    """One exact reading of a resource.

    Attributes:
        allocated: What this process has asked for and not freed.
        workers_resident: The workers' RSS, which copy-on-write does not move.
        sees_heap: Whether `allocated` comes from malloc, and is not merely `used` again.
    """

    used: float
    allocated: float
    workers: float = 0.0
    workers_resident: float = 0.0
    address_space: float | None = None
    sees_heap: bool = False


@dataclass(frozen=True)
class Growth:
    """What is to be explained: `rate` a step, `total` so far, and seen surely in `interval` steps."""

    resource: Resource
    rate: float
    total: float
    interval: int
    level: Callable[[], Level]
    allocated: Callable[[], float]
    graphs: int  # how many had been compiled when it began


class Probe:
    """Call `advance` after each step until it returns True. The cheapest evidence comes first.

    Attributes:
        findings: Empty if the growth has faded, or is only the first touch of older memory.
        wants_eager: Whether it asks for compiled code to run in eager; it goes on once `in_eager` is set.
    """

    def __init__(self, subject: Subject, growth: Growth, *, is_compiled: bool, may_run_eager: bool) -> None:
        self.findings: list[Finding] = []
        self.wants_eager = self.in_eager = False
        self.allocated_rate = self.seconds = 0.0
        self.shapes: set[int] = set()
        self._subject, self._growth, self._resource = subject, growth, growth.resource
        self._is_compiled, self._may_tag = is_compiled, may_run_eager or not is_compiled
        self._tagger: LineTagger | None = None
        self._phases: native.PhaseMeter | None = None
        self._cleanup = contextlib.ExitStack()
        self._last: tuple[Census, int, bool] | None = None
        self._step = self._tagged_steps = 0
        self._is_hurried = self._is_tagging = False
        self._script = self._run()

    def advance(self) -> bool:
        began = time.thread_time()
        self._step += 1
        try:
            is_done = next(self._script, True) is True
        finally:
            self.seconds += time.thread_time() - began
        return is_done

    def finish(self) -> None:
        """Conclude now, from what there is."""
        self._is_hurried = True
        self._step -= 1
        self.advance()

    def close(self) -> None:
        self._script.close()

    def enter_phase(self, phase: str) -> None:
        if not self._is_tagging or self._tagger is None:
            return
        if self._phases is not None:
            self._phases.enter(phase)
        else:
            # Under a dispatch mode a few backward formulas round differently, and no line of the user's runs there.
            self._tagger.suspend(phase == "backward")

    def still_growing(self, steps_since: int) -> set[str]:
        """The paths that have gone on growing since the diagnosis."""
        if self._last is None:
            return set()
        before, _, wide = self._last
        holders = find_holders(before, self._subject.census(previous=before, wide=wide), self._resource)
        rates = {finding.path: finding.rate for finding in self.findings if finding.cause != "native"}
        return {
            holder.path
            for holder in holders
            if holder.gained.of(self._resource) >= 0.5 * rates.get(holder.path, 0.0) * steps_since
        }

    def _run(self) -> Steps:
        with self._cleanup:
            first_node = internals.next_node_number()
            yield from self._wait(1)
            first, state = self._subject.census(first_node=first_node), self._training_state()
            before, graphs, began = self._growth.level(), internals.graphs_compiled(), self._step
            for _ in range(3):
                yield from self._wait(self._growth.interval)
                after, steps = self._growth.level(), self._step - began
                workers = after.workers - before.workers
                used, allocated = after.used - before.used - workers, after.allocated - before.allocated
                if max(used, allocated) + workers >= 0.4 * self._growth.rate * max(1, steps):
                    break
            else:
                return
            if not steps:
                return
            bounded = max(0.0, self._training_state() - state)
            second = self._subject.census(previous=first)
            self._last = (second, self._step, False)
            self.allocated_rate = allocated / steps
            if workers >= 0.25 * max(self._growth.rate * steps, max(used, allocated) + workers):
                self._blame_workers(
                    second, workers / steps, after.workers_resident - before.workers_resident < workers / 2
                )
            own = max(used, allocated) - bounded
            if own < 0.25 * (own + bounded + max(0.0, workers)):
                return
            holders = find_holders(first, second, self._resource)
            is_new_space = before.address_space is None or (after.address_space or 0) - before.address_space > own / 4
            is_storm = internals.graphs_compiled() > graphs and internals.graphs_compiled() - self._growth.graphs >= 3
            is_hollow = allocated - bounded < 0.25 * own
            gain = own if is_hollow or is_storm else allocated - bounded
            yield from self._name_holders(second, holders, gain, steps, look_closer=not (is_hollow or is_storm))
            rest = gain / steps - sum(each.rate for each in self.findings if each.cause != "dataloader_workers")
            if rest < _WORTH_HUNTING * gain / steps or self._credit_graph(second, rest):
                return
            if is_storm:
                self.findings.append(findings.in_recompiles(rest, explain_recompiles()))
            elif self._resource == "shm" or (not is_new_space and (is_hollow or not before.sees_heap)):
                return  # the first touch of older memory, or somebody else's files
            elif is_hollow:
                self._blame_allocator(rest, holders)
            else:
                yield from self._hunt(rest, holders)

    def _wait(self, steps: int) -> Steps:
        for _ in range(steps):
            if self._is_hurried:
                return
            yield

    def _training_state(self) -> float:
        state = self._subject.training_state()
        return state.gradients.of(self._resource) + state.optimizer.of(self._resource)

    def _blame_workers(self, census: Census, rate: float, by_copying: bool) -> None:
        data = (
            path for path, size in largest(census, "host") if path.startswith("data") and size >= self._growth.total / 4
        )
        self.findings.append(findings.in_workers(rate, by_copying=by_copying, holder=next(data, None)))

    def _name_holders(
        self, second: Census, holders: list[Holder], gain: float, steps: int, *, look_closer: bool
    ) -> Steps:
        resource = self._resource
        holders = [each for each in holders if each.gained.of(resource) >= _WORTH_NAMING * gain]
        if not holders and not look_closer:
            return
        is_short = look_closer and sum(each.gained.of(resource) for each in holders) <= (1 - _WORTH_HUNTING) * gain
        needs_tags = (
            is_short or self._is_compiled or any(each.gained.python < each.gained.of("host") / 2 for each in holders)
        )
        began = self._step
        if needs_tags and self._may_tag:
            yield from self._tag(with_phases=is_short and resource == "host")
        elif not all(each.added for each in holders):
            yield from self._wait(_TAGGED_STEPS)
        third = self._subject.census(previous=second, line_of=self._tagger.line_of if self._tagger else None)
        self._last = (third, self._step, False)
        later = {each.path: each for each in find_holders(second, third, resource)}
        for holder in holders:
            finding = findings.from_holder(holder, resource, steps)
            went_on = later[holder.path].gained.of(resource) if holder.path in later else 0.0
            goes_on = went_on >= 0.3 * finding.rate * max(1, self._tagged_steps or self._step - began)
            # An attribute that is replaced by tensors of varying size is no holder.
            is_large = finding.cause == "autograd_graph" or holder.node.total.of(resource) >= 2 * finding.rate * steps
            if holder.added or (is_large and (goes_on or finding.rate * steps >= gain / 2)):
                # What grew on every compiled step, and not in eager, is filled by the compiled code.
                is_cleared = (goes_on and self._tagged_steps > 0) or 0 < holder.added < steps
                is_own = not self._tagged_steps and holder.path.startswith(("model", "trainer", "data"))
                finding.may_be_compile = self._is_compiled and not is_cleared and not is_own
                self._add(finding, holder, later.get(holder.path), gain / steps)

    def _add(self, finding: Finding, holder: Holder, tagged: Holder | None, most: float) -> None:
        if finding.rate > 1.5 * most:  # pages that are allocated but never touched, or an unlucky sample
            finding.rate, finding.bytes_per_step = most, None
        findings.locate(finding, holder, tagged)
        if holder.added and math.isinf(finding.most) and holder.node.length is not None:
            bound = source.find_bound(holder.path, holder.owner.kind, holder.owner.numbers or {})
            if bound >= holder.node.length:
                finding.most = holder.gained.of(self._resource) / holder.added * (bound - holder.node.length)
        self.findings.append(finding)

    def _tag(self, *, with_phases: bool) -> Steps:
        self.wants_eager = True
        try:
            for _ in range(3):  # other ranks have to agree
                yield from self._wait(0 if self.in_eager else 1)
            if not self.in_eager or self._is_hurried:
                return
            self._tagger = tagger = LineTagger(frozenset(map(id, self._subject.waiting_frames())))
            self._cleanup.callback(setattr, self, "_tagger", None)
            if with_phases:
                self._phases = native.PhaseMeter(lambda: self._growth.allocated() - tagger.host_bytes_alive())
                self._cleanup.callback(setattr, self, "_phases", None)
            deadline = time.monotonic() + 10
            try:
                tagger.start()
                self._is_tagging = True
                while self._tagged_steps < _TAGGED_STEPS and not self._is_hurried:
                    yield
                    self._tagged_steps += not self._is_hurried
                    if self._phases is not None:
                        self._phases.end_step()
                    if self._tagged_steps >= 2 and time.monotonic() > deadline:
                        break
            finally:
                self._is_tagging = False
                tagger.stop()
            if tagger.fault is not None:
                raise RuntimeError(f"tagging tensors with their lines failed. {tagger.fault}")
        finally:
            self.wants_eager = False

    def _credit_graph(self, census: Census, rest: float) -> bool:
        """Put the rest down to a graph, since the size of its nodes is an estimate."""
        graph = next((each for each in self.findings if each.cause == "autograd_graph"), None)
        if graph is None or (rest > 2 * graph.rate and not census.graphs_are_short):
            return False
        graph.rate += rest
        graph.bytes_per_step = None
        return True

    def _blame_allocator(self, rate: float, holders: list[Holder]) -> None:
        if self._resource == "device":
            self.findings.append(findings.in_native(rate, None, on_device=True, can_name_line=True))
            return
        before = self._growth.level().used
        trim_heap()
        if before - self._growth.level().used >= 0.4 * self._growth.total:
            small = (each.path for each in holders if each.added and each.gained.host_tensors > each.gained.python)
            self.findings.append(findings.in_heap(rate, next(small, None)))
        else:
            self.findings.append(
                findings.unexplained(rate, "tensors, Python objects, malloc and what a trim gives back")
            )

    def _hunt(self, rest: float, narrow_holders: list[Holder]) -> Steps:
        """Look for garbage, then in libraries' globals, then for tensors that nothing names, then at native code."""
        resource, enough = self._resource, _WORTH_HUNTING * rest
        first = self._subject.census(wide=True, first_node=internals.next_node_number())
        began = self._step
        trial = GarbageTrial(has_workers=bool(child_processes()))
        yield from self._wait(self._growth.interval)
        steps = self._step - began
        garbage = trial.collect(self._growth.allocated, enough * steps) if steps else None
        if garbage is not None:
            generation, freed, kind = garbage
            self.findings.append(findings.in_cycles(freed / steps, kind, Release(generation, resource == "device")))
            return
        known = {each.path for each in self.findings}
        second = self._subject.census(previous=first, wide=True)
        wide = [each for each in find_holders(first, second, resource) if each.path not in known and each.added]
        for holder in (each for each in wide if steps and each.gained.of(resource) >= enough * steps):
            self._last = (second, self._step, True)
            finding = findings.from_holder(holder, resource, steps)
            finding.may_be_compile = self._is_compiled
            self._add(finding, holder, None, rest)
            return
        if self._blame_orphans(rest):
            return
        if resource == "host" and steps:
            yield from self._blame_native(rest, [*narrow_holders, *wide])
        else:
            ruled_out = "the program's containers" + (", libraries' globals and reference cycles" if steps else "")
            self.findings.append(findings.unexplained(rest, ruled_out))
            self.findings[-1].may_be_compile = self._is_compiled

    def _blame_orphans(self, rest: float) -> bool:
        if self._tagger is None or not self._tagged_steps or self._resource == "descriptors":
            return False
        alive, from_backward = self._tagger.survivors(on_device=self._resource == "device")
        named = sum(each.rate for each in self.findings if each.cause != "python_objects")
        if alive.total() / self._tagged_steps - named < _WORTH_HUNTING * rest:
            return False
        lines = [line for line, _ in (*from_backward.most_common(), *alive.most_common()) if line]
        self.findings.append(findings.in_orphans(rest, next(iter(lines), None), from_backward=bool(from_backward)))
        return True

    def _blame_native(self, rate: float, holders: list[Holder]) -> Steps:
        gains = self._phases.gains() if self._phases else {}
        if self._is_compiled and sum(gains.values()) < rate / 2:
            advice = "compiled code is the suspect: lower max_growth to have the next rung tried sooner"
            finding = findings.unexplained(rate, "tensors, Python objects and reference cycles", advice)
        else:
            phases = [name for name, gain in gains.items() if rate / 2 <= gain <= 2 * rate]
            phase = phases[0] if len(phases) == 1 and len(gains) > 1 else None
            finding = findings.in_native(rate, phase, on_device=False, can_name_line=native.has_memray())
            owners = [each for each in holders if each.added and each.gained.opaque >= 1]
            if len({each.path for each in owners}) == 1:
                finding.path, finding.kind = owners[0].path, next(iter(owners[0].kinds), None)
                finding.explanation = "objects that own native memory are kept and never let go"
                finding.advice = "close them or let them go; " + finding.advice
                findings.locate(finding, owners[0], None)
        finding.may_be_compile = self._is_compiled
        finding.is_patient = finding.path is None and len(self.shapes) > 4
        self.findings.append(finding)
        if finding.cause == "native" and not finding.is_patient and native.has_memray() and not self._is_hurried:
            waiting = {(frame.f_code.co_filename, frame.f_lineno) for frame in self._subject.waiting_frames()}
            with contextlib.closing(native.AllocationTracker(waiting)) as tracker:
                began = self._step
                yield from self._wait(min(self._growth.interval, 16))
                if self._step > began and (line := tracker.finish(rate * (self._step - began) / 2)):
                    finding.location, finding.is_kept_at = line, False
