"""Memory that climbs from one fit to the next, as in a sweep or a notebook. The state is the process's."""

import gc
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from guardtrain.common.cards import Card
from guardtrain.common.message import EventSink, Message
from guardtrain.diagnosis import advice as causes
from guardtrain.diagnosis.advice.cards import finding_rows
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.census.source import only_site, uses_of
from guardtrain.diagnosis.census.user_source import source_line
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.holder_findings import from_holder
from guardtrain.diagnosis.program import Program
from guardtrain.events import Diagnosis
from guardtrain.policy.findings import Finding, HolderPath, is_ignored
from guardtrain.policy.history import growth_threshold
from guardtrain.policy.leaks.between_fits import is_climbing, is_worth_collecting
from guardtrain.sensing import heap
from guardtrain.sensing.readers import ResourceReader

FITS_KEPT = 16  # bounds the state
FIT_HOLDER_SHARE = 1 / 3  # of a fit's gain, for a holder to be blamed: a whole model is hard to weigh


@dataclass
class _History:
    levels: deque[float] = field(default_factory=lambda: deque(maxlen=FITS_KEPT))
    census: Census | None = None
    steps: int = 0  # of the last fit
    told: set[HolderPath] = field(default_factory=set)


_histories: dict[str, _History] = {}


def note_length(steps: int) -> None:
    for history in _histories.values():
        history.steps = steps


def compare(
    program: Program, ignore: tuple[str, ...], readers: Iterable[ResourceReader], events: EventSink
) -> list[Diagnosis]:
    """Call as a fit starts. A steady climb is first collected; if it stays, the next fit names its holder."""
    diagnoses = []
    for reader in (each for each in readers if each.spec.is_memory):
        history = _histories.setdefault(reader.device, _History())
        if (finding := _find_holder(program, ignore, reader, history)) is None:
            continue
        gain, advice = history.levels[-1] - history.levels[-2], causes.describe(finding).advice
        rate = gain / max(1, history.steps)
        location, path = (finding.line.location, finding.line.path) if finding.line else (None, None)
        diagnoses.append(Diagnosis(finding.cause, reader.device, finding.holder, location, rate, None, advice, path))
        title, size = reader.spec.describe(reader.reading()), reader.spec.format(gain)
        card = Card.of(f"{title} is leaking {size} from one fit to the next.", finding_rows(finding))
        events.emit(Message("leak", card, diagnoses[-1], verdict="leak"))
    return diagnoses


def _find_holder(
    program: Program, ignore: tuple[str, ...], reader: ResourceReader, history: _History
) -> Finding | None:
    spec, levels, before, history.census = reader.spec, history.levels, history.census, None
    threshold = growth_threshold(spec.rules, reader.reading())
    levels.append(reader.allocated())
    if len(levels) < 2:
        return None
    if is_worth_collecting(levels, threshold):
        gc.collect()  # a finished Trainer and its model refer to each other
        levels[-1] = reader.allocated()
    heap.trim()  # the holes that the last fit left would hide this one's growth
    if not is_climbing(levels, threshold):
        return None
    history.census = program.census(previous=before)
    if before is None:
        return None
    # The model and its data are new in each fit, so only what gains entries from one to the next is to blame.
    holders = (each for each in find_holders(before, history.census, spec) if each.added)
    enough = FIT_HOLDER_SHARE * (levels[-1] - levels[-2])
    holder = next((each for each in holders if each.gained.of(spec) >= enough), None)
    if holder is None or holder.path in history.told or is_ignored(str(holder.path), ignore):
        return None
    history.told.add(holder.path)
    line = source_line(only_site(holder, uses_of(holder)))
    return replace(from_holder(holder, spec, steps=1), line=line, details={"between_fits": True})
