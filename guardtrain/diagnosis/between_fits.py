"""Memory that climbs from one fit to the next, as in a sweep or a notebook.

The level is read as each fit starts. A steady climb is first collected. If it stays, a census is taken, and the next
fit's census names the holder. The state belongs to the process, since each fit may have a new guard.
"""

import gc
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from guardtrain.common.cards import Card
from guardtrain.common.message import EventSink, Message
from guardtrain.diagnosis.advice.cards import finding_rows, make_diagnosis
from guardtrain.diagnosis.census.holders import Holder, find_holders
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.probes.holder_findings import from_holder
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.source.files import source_line
from guardtrain.diagnosis.source.uses import only_site, uses_of
from guardtrain.events import Diagnosis
from guardtrain.policy.findings import HolderPath, is_ignored
from guardtrain.policy.history import growth_threshold
from guardtrain.policy.leaks.between_fits import is_climbing, is_worth_collecting
from guardtrain.sensing import heap
from guardtrain.sensing.readers import ResourceReader

_FITS_KEPT = 16  # bounds the state
_HOLDER_SHARE = 1 / 3  # of a fit's gain, for a holder to be blamed: a whole model is hard to weigh


@dataclass
class _History:
    """What the fits so far have left on one device.

    Attributes:
        levels: What was allocated as each fit started.
        census: The census from the start of the last fit, if the level was climbing then.
        steps: The length of the last fit.
        reported: The holders that have had their warning.
    """

    levels: deque[float] = field(default_factory=lambda: deque(maxlen=_FITS_KEPT))
    census: Census | None = None
    steps: int = 0
    reported: set[HolderPath] = field(default_factory=set)

    @property
    def last_gain(self) -> float:
        return self.levels[-1] - self.levels[-2]


_histories: dict[str, _History] = {}


def note_length(steps: int) -> None:
    """Remember how many steps the fit that has just ended has run."""
    for history in _histories.values():
        history.steps = steps


def compare(
    program: Program, ignore: tuple[str, ...], readers: Iterable[ResourceReader], events: EventSink
) -> list[Diagnosis]:
    """Compare the start of this fit with those before. Warn of each new holder of a climb, and return its diagnosis."""
    diagnoses = []
    for reader in readers:
        if not reader.spec.is_memory:
            continue
        history = _histories.setdefault(reader.device, _History())
        holder = _find_holder(program, reader, history)
        if holder is None or holder.path in history.reported or is_ignored(str(holder.path), ignore):
            continue
        history.reported.add(holder.path)
        diagnoses.append(_report(holder, reader, history, events))
    return diagnoses


def _find_holder(program: Program, reader: ResourceReader, history: _History) -> Holder | None:
    before = history.census
    history.census = None
    if not _read_and_find_climb(reader, history.levels):
        return None
    history.census = program.census(previous=before)
    if before is None:
        return None
    for holder in find_holders(before, history.census, reader.spec):
        # The model and its data are new in each fit, so only what gains entries from one to the next is to blame.
        if holder.added and holder.gained.of(reader.spec) >= _HOLDER_SHARE * history.last_gain:
            return holder
    return None


def _read_and_find_climb(reader: ResourceReader, levels: deque[float]) -> bool:
    """Add this fit's level, and tell whether the levels climb even without garbage."""
    threshold = growth_threshold(reader.spec.rules, reader.reading())
    levels.append(reader.allocated())
    if len(levels) < 2:
        return False
    if is_worth_collecting(levels, threshold):
        gc.collect()  # a finished Trainer and its model refer to each other
        levels[-1] = reader.allocated()
    heap.trim()  # the holes that the last fit left would hide this one's growth
    return is_climbing(levels, threshold)


def _report(holder: Holder, reader: ResourceReader, history: _History, events: EventSink) -> Diagnosis:
    line = source_line(only_site(holder, uses_of(holder)))
    finding = replace(from_holder(holder, reader.spec, steps=1), line=line, details={"between_fits": True})
    rate = history.last_gain / max(1, history.steps)
    diagnosis = make_diagnosis(finding, reader.device, bytes_per_step=rate, steps_left=None)
    title = reader.spec.describe(reader.reading())
    size = reader.spec.format(history.last_gain)
    card = Card.of(f"{title} is leaking {size} from one fit to the next.", finding_rows(finding))
    events.emit(Message("leak", card, diagnosis, verdict="leak"))
    return diagnosis
