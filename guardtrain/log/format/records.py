"""The JSON records that the guard keeps among its curves. docs/reference/formats.md describes the format.

Each kind of record is a class here, whose fields are the record's own. `apply` checks a record against its class, and
adds it to a `StageLog`. Kinds and fields that a later release added are passed over.
"""

import json
import math
from typing import Any, NamedTuple

import msgspec

from guardtrain.common.liveness import ProcessIdentity
from guardtrain.events import Diagnosis, Event
from guardtrain.log.format.curves import is_our_tag, main_tag, size_tag
from guardtrain.log.format.logged_event import from_record
from guardtrain.log.format.series import (
    ANY_DEVICE,
    Count,
    Finite,
    ForecastTerms,
    Holding,
    InterimReading,
    Series,
    Weighing,
)
from guardtrain.log.format.stage_log import ENDINGS, StageLog

LOG_FORMAT = 1
RECORD_TAG = "guard/record"
SERIES_TAG = "guard/series"  # the tag of the many records that are read only with the curves
PLUGIN = "guardtrain"


class LaterFormat(ValueError):
    """The record is from a release that this one cannot read."""


def encode(kind: str, fields: dict[str, Any]) -> str:
    """Return the JSON text of a record."""
    return json.dumps({"format": LOG_FORMAT, "record": kind, **fields})


def decode(data: bytes) -> dict[str, Any]:
    """Parse the JSON text of a record. Its own fields are not checked until it is applied.

    Raises:
        ValueError: If the text is no record.
        LaterFormat: If the record is of a later format.
    """
    try:
        record = json.loads(data)
    except RecursionError:
        raise ValueError("the record is nested too deeply") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int) or "record" not in record:
        raise ValueError("it is not a record")
    if record["format"] > LOG_FORMAT:
        raise LaterFormat(f"log format {record['format']}, and this release reads up to {LOG_FORMAT}")
    return record


def apply(stage: StageLog, record: dict[str, Any], step: int, wall_time: float) -> None:
    """Add a record to its stage.

    Raises:
        ValueError: If a field is missing, or of the wrong type.
    """
    kind = str(record["record"])
    if kind in _KINDS:
        try:
            msgspec.convert(record, _KINDS[kind]).add_to(stage, step, wall_time)
        except (msgspec.ValidationError, OverflowError) as error:
            raise ValueError(f"a {kind!r} record is malformed: {error}") from None
    stage.note_write(step, wall_time)


class StoredEvent(msgspec.Struct):
    """The fields of an `Event` in a record. A later release may have other kinds, so `kind` is any text."""

    kind: str
    step: Count
    rank: Count
    message: str
    diagnosis: Diagnosis | None
    checkpoint: str | None


class _Record(msgspec.Struct):
    """The checked fields of one kind of record."""

    def add_to(self, stage: StageLog, step: int, wall_time: float) -> None:
        raise NotImplementedError


class _SeriesRecord(_Record):
    """A record that belongs to one rank's series."""

    def add_to(self, stage: StageLog, step: int, wall_time: float) -> None:
        self.add_to_series(stage.series, step, wall_time)

    def add_to_series(self, series: Series, step: int, wall_time: float) -> None:
        raise NotImplementedError


class _Start(_Record):
    """The start of a stage."""

    job: str
    stage: str
    attempt: str = ""
    follows: str | None = None
    fit: str | None = None
    process: str = ""
    name: str | None = None
    author: ProcessIdentity | None = None
    resumed: bool = False
    diagnosing: bool = True
    world_size: int = 1
    rank: Count = 0
    run: str | None = None

    def add_to(self, stage: StageLog, step: int, wall_time: float) -> None:
        stage.job = self.job
        stage.kind = self.stage
        stage.attempt = self.attempt
        stage.follows = self.follows or ""
        stage.fit = self.fit or ""
        stage.process = self.process
        stage.name = self.name or ""
        stage.author = self.author or stage.author
        stage.resumed = self.resumed
        stage.diagnosing = self.diagnosing
        stage.world_size = self.world_size
        stage.rank = self.rank
        stage.run = self.run or ""
        stage.first_step = step
        stage.first_time = wall_time


class _Event(_Record):
    """An event, with the fields that `from_record` checks."""

    event: StoredEvent
    card: Any
    verdict: Any
    device: Any
    batch: Any = None

    def add_to(self, stage: StageLog, step: int, wall_time: float) -> None:
        event = Event(**msgspec.structs.asdict(self.event))
        if event.diagnosis is not None:
            _check_numbers(event.diagnosis)
        stage.events.append(from_record(event, msgspec.structs.asdict(self)))
        if event.kind == "stop":
            stage.ended = "stopped"  # a requeue may kill the job before its end is written


class _Diagnoses(_Record):
    """The current diagnoses, which replace those before."""

    diagnoses: list[Diagnosis]

    def add_to(self, stage: StageLog, step: int, wall_time: float) -> None:
        for diagnosis in self.diagnoses:
            _check_numbers(diagnosis)
        stage.diagnoses = self.diagnoses


class _End(_Record):
    """The end of a stage."""

    ended: Any
    error: str | None = None

    def add_to(self, stage: StageLog, step: int, wall_time: float) -> None:
        stage.ended = self.ended if self.ended in ENDINGS else "crashed"
        stage.error = self.error or None


class _Progress(_SeriesRecord):
    """The phase of a fit, and the epochs and validation runs since the last such record."""

    phase: str | None
    epochs: tuple[Count, ...] = ()
    validations: tuple[tuple[Count, Count], ...] = ()
    used: Finite | None = None
    resting: tuple[Count, dict[str, Finite]] | None = None

    def add_to_series(self, series: Series, step: int, wall_time: float) -> None:
        series.phase = self.phase or None
        series.epochs += self.epochs
        series.validations += self.validations
        series.resting = self.resting or series.resting
        if self.used is not None and math.isfinite(wall_time):
            series.interim.append(InterimReading(wall_time, self.used))


class _Rung(_SeriesRecord):
    """A change of rung."""

    label: str

    def add_to_series(self, series: Series, step: int, wall_time: float) -> None:
        series.rungs.append((step, self.label))


class _Forecast(_SeriesRecord):
    """What the curve of the steps left is about from now on. With neither a device nor a limit, there is none."""

    device: str | None
    limit: str | None = None
    seconds_a_step: Finite | None = None
    last_step: Count | None = None

    def add_to_series(self, series: Series, step: int, wall_time: float) -> None:
        is_on = self.device or self.limit
        series.forecast = ForecastTerms(**msgspec.structs.asdict(self)) if is_on else None


class _Scope(_SeriesRecord):
    """The shared limit from which the host's limit is derived."""

    words: str | None

    def add_to_series(self, series: Series, step: int, wall_time: float) -> None:
        series.host_scope = self.words


class _Contents(_SeriesRecord):
    """A weighing of what the host's or a device's memory consists of."""

    device: str
    holders: dict[str, Holding]
    sizes: dict[str, Finite] = msgspec.field(name="parts")
    batches: Count | None = None

    def add_to_series(self, series: Series, step: int, wall_time: float) -> None:
        series.weighings.setdefault(self.device, []).append(Weighing(step, self.sizes, self.holders, self.batches))


class _RelayedHead(msgspec.Struct):
    """The kind and the step of a record within a `rank` record."""

    record: str
    step: Count


class _Rank(_Record):
    """A parcel of another rank's points and records."""

    rank: Count
    curves: dict[str, list[tuple[Count, float]]]
    records: list[dict[str, Any]]

    def add_to(self, stage: StageLog, step: int, wall_time: float) -> None:
        relayed = stage.series.relayed_by(self.rank)
        for tag in filter(is_our_tag, self.curves):
            relayed.add_points(tag, self.curves[tag])
        for fields in self.records:
            head = msgspec.convert(fields, _RelayedHead)
            if head.record in _SERIES_KINDS:
                msgspec.convert(fields, _SERIES_KINDS[head.record]).add_to_series(relayed.series, head.step, wall_time)


class _RankLevel(NamedTuple):
    """A rank's highest memory since its last such row, and its limits. What the rank does not have is 0."""

    rank: Count
    step: Count
    host: Finite
    host_limit: Finite
    device: Finite
    device_limit: Finite


class _Ranks(_Record):
    """The levels of other ranks, as release 0.2.0 logged them."""

    levels: list[list[Any]]

    def add_to(self, stage: StageLog, step: int, wall_time: float) -> None:
        for row in self.levels:
            level = msgspec.convert(row[: len(_RankLevel._fields)], _RankLevel)
            sizes = {
                main_tag("host"): level.host,
                size_tag("host", "limit"): level.host_limit,
                main_tag(ANY_DEVICE): level.device,
                size_tag(ANY_DEVICE, "limit"): level.device_limit,
            }
            for tag, size in sizes.items():
                if size:
                    stage.series.relayed_by(level.rank).add_points(tag, [(level.step, size)])


_SERIES_KINDS: dict[str, type[_SeriesRecord]] = {
    "progress": _Progress,
    "rung": _Rung,
    "forecast": _Forecast,
    "scope": _Scope,
    "contents": _Contents,
}
_KINDS: dict[str, type[_Record]] = {
    "start": _Start,
    "event": _Event,
    "diagnoses": _Diagnoses,
    "end": _End,
    "rank": _Rank,
    "ranks": _Ranks,
    **_SERIES_KINDS,
}


def _check_numbers(diagnosis: Diagnosis) -> None:
    if not (math.isfinite(diagnosis.bytes_per_step) and math.isfinite(diagnosis.steps_left or 0)):
        raise msgspec.ValidationError("a number is not finite")
