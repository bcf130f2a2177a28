"""One diagnosis, spread over a bounded number of steps."""

import contextlib
import time

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import findings, native
from guardtrain.diagnosis.census import Census
from guardtrain.diagnosis.holders import Holder, find_holders, held_at, largest
from guardtrain.diagnosis.hunt import hunt
from guardtrain.diagnosis.inquiry import WORTH_HUNTING, Growth, Inquiry, Steps
from guardtrain.diagnosis.recompiles import explain_recompiles
from guardtrain.diagnosis.releases import trim_heap
from guardtrain.diagnosis.subject import Subject
from guardtrain.diagnosis.tags import LineTagger

_TAGGED_STEPS = 4
_WORTH_NAMING = 0.05  # of the growth
_TAGGING_SECONDS = 10


class Probe(Inquiry):
    """Call `advance` after each step until it returns True. The cheapest evidence comes first.

    Attributes:
        wants_eager: Whether it asks for compiled code to run in eager; it goes on once `in_eager` is set.
    """

    def __init__(self, subject: Subject, growth: Growth, *, is_compiled: bool, may_run_eager: bool) -> None:
        super().__init__(subject, growth, is_compiled=is_compiled)
        self.wants_eager = self.in_eager = self._is_tagging = False
        self.allocated_rate = self.seconds = self._tagging_ends_at = 0.0
        self._may_tag = may_run_eager or not is_compiled
        self._cleanup = contextlib.ExitStack()
        self._script = self._run()

    def advance(self) -> bool:
        began = time.thread_time()
        self.step += 1
        try:
            is_done = next(self._script, True) is True
        finally:
            self.seconds += time.thread_time() - began
        return is_done

    def finish(self) -> None:
        """Conclude now, from what there is."""
        self.is_hurried = True
        self.step -= 1
        self.advance()

    def close(self) -> None:
        self._script.close()

    def enter_phase(self, phase: str) -> None:
        if not self._is_tagging or self.tagger is None:
            return
        if phase == "evaluation" and time.monotonic() > self._tagging_ends_at:
            self.tagger.suspend(True)  # a long validation run is not slowed from start to end
        elif self.phases is not None:
            self.tagger.suspend(False)
            self.phases.enter(phase)
        else:
            # Under a dispatch mode a few backward formulas round differently, and no line of the user's runs there.
            self.tagger.suspend(phase == "backward")

    def still_growing(self, steps_since: int) -> set[str]:
        """The paths that have gone on growing since the diagnosis."""
        if self.last is None:
            return set()
        before, wide = self.last
        holders = find_holders(before, self.subject.census(previous=before, wide=wide), self.resource)
        rates = {finding.path: finding.rate for finding in self.findings if finding.cause != "native"}
        return {
            holder.path
            for holder in holders
            if holder.gained.of(self.resource) >= 0.5 * rates.get(holder.path, 0.0) * steps_since
        }

    def _run(self) -> Steps:
        with self._cleanup:
            first_node = internals.next_node_number()
            yield from self.wait(1)
            first, state = self.subject.census(first_node=first_node), self._training_state()
            before, graphs, began = self.growth.level(), internals.graphs_compiled(), self.step
            for _ in range(3):
                yield from self.wait(self.growth.interval)
                after, steps = self.growth.level(), self.step - began
                workers = after.workers - before.workers
                used, allocated = after.used - before.used - workers, after.allocated - before.allocated
                if max(used, allocated) + workers >= 0.4 * self.growth.rate * max(1, steps):
                    break
            else:
                return
            if not steps:
                return
            bounded = max(0.0, self._training_state() - state)
            second = self.subject.census(previous=first)
            self.last = (second, False)
            self.allocated_rate = allocated / steps
            if workers >= 0.25 * max(self.growth.rate * steps, max(used, allocated) + workers):
                self._blame_workers(
                    second, workers / steps, after.workers_resident - before.workers_resident < workers / 2
                )
            own = max(used, allocated) - bounded
            if own < 0.25 * (own + bounded + max(0.0, workers)):
                return
            holders = find_holders(first, second, self.resource)
            is_new_space = before.address_space is None or (after.address_space or 0) - before.address_space > own / 4
            is_storm = internals.graphs_compiled() > graphs and internals.graphs_compiled() - self.growth.graphs >= 3
            is_hollow = allocated - bounded < 0.25 * own
            gain = own if is_hollow or is_storm else allocated - bounded
            yield from self._name_holders(second, holders, gain, steps, look_closer=not (is_hollow or is_storm))
            for suspect in (each for each in self.findings if is_storm and each.may_be_compile):
                suspect.recompiles = explain_recompiles()  # such as a backend's own list of its graphs
            named = sum(each.rate for each in self.findings if each.cause != "dataloader_workers")
            if is_hollow:  # something else that was freed meanwhile may have hidden what the holders took
                self.allocated_rate = max(self.allocated_rate, named)
            rest = gain / steps - named
            if rest < WORTH_HUNTING * gain / steps or self._credit_graph(second, rest):
                return
            if is_storm:
                self.findings.append(findings.in_recompiles(rest, explain_recompiles()))
            elif self.resource == "shm" or (not is_new_space and (is_hollow or not before.sees_heap)):
                return  # the first touch of older memory, or somebody else's files
            elif is_hollow:
                self._blame_allocator(rest, steps, holders)
            else:
                yield from hunt(self, rest, holders)

    def _training_state(self) -> float:
        state = self.subject.training_state()
        return state.gradients.of(self.resource) + state.optimizer.of(self.resource)

    def _blame_workers(self, census: Census, rate: float, by_copying: bool) -> None:
        data = (
            path for path, size in largest(census, "host") if path.startswith("data") and size >= self.growth.total / 4
        )
        self.findings.append(findings.in_workers(rate, by_copying=by_copying, holder=next(data, None)))

    def _name_holders(
        self, second: Census, holders: list[Holder], gain: float, steps: int, *, look_closer: bool
    ) -> Steps:
        resource = self.resource
        # A graph that could not be weighed in full may be any size.
        unweighed = [each for each in holders[:3] if second.graphs_are_short and each.gained.graph(resource) > 0]
        holders = [each for each in holders if each.gained.of(resource) >= _WORTH_NAMING * gain or each in unweighed]
        if not holders and not look_closer:
            return
        is_short = look_closer and sum(each.gained.of(resource) for each in holders) <= (1 - WORTH_HUNTING) * gain
        needs_tags = (
            is_short or self.is_compiled or any(each.gained.python < each.gained.of("host") / 2 for each in holders)
        )
        began = self.step
        if needs_tags and self._may_tag:
            yield from self._tag(with_phases=is_short and resource == "host")
        elif not all(each.added for each in holders):
            yield from self.wait(_TAGGED_STEPS)
        third = self.subject.census(previous=second, line_of=self.tagger.line_of if self.tagger else None)
        self.last = (third, False)
        later = {each.path: each for each in find_holders(second, third, resource)}
        for holder in holders:
            finding = findings.from_holder(holder, resource, steps)
            went_on = later[holder.path].gained.of(resource) if holder.path in later else 0.0
            goes_on = went_on >= 0.3 * finding.rate * max(1, self.tagged_steps or self.step - began)
            # An attribute that is replaced by tensors of varying size is no holder.
            is_large = finding.cause == "autograd_graph" or holder.node.total.of(resource) >= 2 * finding.rate * steps
            if holder.added or (is_large and (goes_on or finding.rate * steps >= gain / 2)):
                # What grew on every compiled step, and not in eager, is filled by the compiled code.
                is_cleared = (goes_on and self.tagged_steps > 0) or 0 < holder.added < steps
                is_own = not self.tagged_steps and holder.path.startswith(("model", "trainer", "data"))
                finding.may_be_compile = self.is_compiled and not is_cleared and not is_own
                if held_at(third.root, holder.path, resource) < holder.node.total.of(resource) / 2:
                    finding.age = 0  # it was emptied meanwhile
                self.add(finding, holder, later.get(holder.path), gain / steps)

    def _tag(self, *, with_phases: bool) -> Steps:
        self.wants_eager = True
        try:
            for _ in range(3):  # other ranks have to agree
                yield from self.wait(0 if self.in_eager else 1)
            if not self.in_eager or self.is_hurried:
                return
            self.tagger = tagger = LineTagger(frozenset(map(id, self.subject.waiting_frames())))
            self._cleanup.callback(setattr, self, "tagger", None)
            if with_phases:
                self.phases = native.PhaseMeter(lambda: self.growth.allocated() - tagger.host_bytes_alive())
                self._cleanup.callback(setattr, self, "phases", None)
            self._tagging_ends_at = time.monotonic() + _TAGGING_SECONDS
            try:
                tagger.start()
                self._is_tagging = True
                while self.tagged_steps < _TAGGED_STEPS and not self.is_hurried:
                    yield
                    self.tagged_steps += not self.is_hurried
                    if self.phases is not None:
                        self.phases.end_step()
                    if self.tagged_steps >= 2 and time.monotonic() > self._tagging_ends_at:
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

    def _blame_allocator(self, rate: float, steps: int, holders: list[Holder]) -> None:
        if self.resource == "device":
            self.findings.append(findings.in_native(rate, None, on_device=True, can_name_line=True))
            return
        before = self.growth.level().used
        trim_heap()
        enough = 0.4 * self.growth.total
        if not self.findings:  # the total may include a holder that has since filled up
            enough = min(enough, 0.8 * rate * steps)
        if before - self.growth.level().used >= enough:
            small = (each.path for each in holders if each.added and each.gained.host_tensors > each.gained.python)
            self.findings.append(findings.in_heap(rate, next(small, None)))
        elif not self.findings:  # beside a holder, it is the heap spreading around that
            self.findings.append(
                findings.unexplained(rate, "tensors, Python objects, malloc and what a trim gives back")
            )
