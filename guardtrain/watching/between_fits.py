"""Memory that climbs from one fit to the next, as in a sweep or a notebook. The state is the process's."""

import gc
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

from guardtrain.diagnosis import findings
from guardtrain.diagnosis.census import Census
from guardtrain.diagnosis.holders import find_holders
from guardtrain.diagnosis.releases import trim_heap
from guardtrain.events import Diagnosis
from guardtrain.options import Options
from guardtrain.outputs.cards import card
from guardtrain.sizes import format_size
from guardtrain.watching.case import finding_rows
from guardtrain.watching.gauge import Gauge
from guardtrain.watching.gauges import Gauges
from guardtrain.watching.journal import Journal
from guardtrain.watching.run import Run


@dataclass
class _History:
    levels: deque[float] = field(default_factory=lambda: deque(maxlen=16))
    census: Census | None = None
    steps: int = 0  # of the last fit
    told: set[str | None] = field(default_factory=set)


_histories: dict[str, _History] = {}


def note_length(steps: int) -> None:
    for history in _histories.values():
        history.steps = steps


def compare(run: Run, options: Options, gauges: Gauges, journal: Journal) -> list[Diagnosis]:
    """Call as a fit starts. A steady climb is first collected; if it stays, the next fit names its holder."""
    memories = filter(None, (gauges.host, gauges.device))
    return [each for gauge in memories if (each := _compare(run, options, gauge, gauges.allocated(gauge), journal))]


def _compare(
    run: Run, options: Options, gauge: Gauge, allocated: Callable[[], float], journal: Journal
) -> Diagnosis | None:
    history = _histories.setdefault(gauge.device, _History())
    levels, before, history.census = history.levels, history.census, None
    levels.append(allocated())
    if len(levels) < 2:
        return None
    if levels[-1] - levels[-2] >= gauge.threshold / 2 or _is_climbing(levels, gauge.threshold):
        gc.collect()  # a finished Trainer and its model refer to each other
        levels[-1] = allocated()
    trim_heap()  # the holes that the last fit left would hide this one's growth
    if not _is_climbing(levels, gauge.threshold):
        return None
    history.census = run.subject.census(previous=before)
    if before is None:
        return None
    gain = levels[-1] - levels[-2]
    # The model and its data are new in each fit, so only what gains entries from one to the next is to blame.
    holders = [each for each in find_holders(before, history.census, gauge.resource) if each.added]
    holder = next((each for each in holders if each.gained.of(gauge.resource) >= gain / 3), None)
    if holder is None or holder.path in history.told or options.ignores(holder.path):
        return None
    history.told.add(holder.path)
    finding = findings.from_holder(holder, gauge.resource, steps=1)
    findings.locate(finding, holder, None)
    finding.explanation = "what earlier fits made is still held"
    finding.advice = "keep only each fit's results (numbers, paths), and not its model, Trainer or tensors"
    headline = f"{gauge.name} is leaking {format_size(gain)} from one fit to the next."
    diagnosis = Diagnosis(
        finding.cause,
        gauge.device,
        finding.holder,
        finding.location,
        gain / max(1, history.steps),
        None,
        finding.advice,
    )
    journal.emit("leak", card(headline, finding_rows(finding)), diagnosis)
    return diagnosis


def _is_climbing(levels: deque[float], threshold: float) -> bool:
    """Whether the last two or more fits each left about as much behind, and `threshold` together."""
    gains = [after - before for before, after in pairwise(levels)][::-1]
    steady = next((at for at, gain in enumerate(gains) if gain <= 0 or gain < gains[0] / 3), len(gains))
    return steady >= 2 and sum(gains[:steady]) >= threshold and gains[0] >= gains[1] / 3
