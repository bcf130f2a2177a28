"""The JSON records that the guard keeps among its curves. docs/reference/formats.md describes the format."""

import json
import math
from typing import Any, TypeVar

from guardtrain.common.endings import PRUNED
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.events import Diagnosis, diagnosis_from, event_from
from guardtrain.log.format.logged_event import from_record
from guardtrain.log.format.stage_log import ENDINGS, Holding, RankLevel, Series, Snapshot, StageLog

LOG_FORMAT = 1
RECORD_TAG = "guard/record"
SERIES_TAG = "guard/series"  # of the many records that are read only with the curves
PLUGIN = "guardtrain"

T = TypeVar("T")


class LaterFormat(ValueError):
    """The record is from a release that this one cannot read."""


def encode(kind: str, fields: dict[str, Any]) -> str:
    return json.dumps({"format": LOG_FORMAT, "record": kind, **fields})


def decode(data: bytes) -> dict[str, Any]:
    """Parse one record.

    Raises:
        ValueError: If it is no record, or `LaterFormat`.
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


def apply(part: StageLog, record: dict[str, Any], step: int, wall_time: float) -> None:
    """Add a record to its part. Kinds and fields that a later release added are passed over.

    Raises:
        ValueError: If a field is missing, or of the wrong type.
    """
    try:
        _apply(part, record, step, wall_time)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"a {record['record']!r} record is malformed: {error!r}") from None
    part.note_write(step, wall_time)


def _apply(part: StageLog, record: dict[str, Any], step: int, wall_time: float) -> None:
    kind = record["record"]
    if kind == "start":
        part.job, part.stage = _typed(record["job"], str), _typed(record["stage"], str)
        part.process, part.name = _typed(record.get("process", ""), str), _typed(record.get("name") or "", str)
        if author := record.get("author"):
            machine, pid = _typed(author["machine"], str), _count(author["pid"])
            part.author = ProcessIdentity(machine, pid, _number(author["started"]), bool(author["pulses"]))
        part.resumed, part.diagnosing = bool(record.get("resumed")), bool(record.get("diagnosing", True))
        part.world_size, part.first_step, part.first_time = _typed(record.get("world_size", 1), int), step, wall_time
    elif kind == "event":
        event = event_from(record["event"])
        _typed(event.kind, str), _typed(event.message, str), _typed(event.checkpoint or "", str)
        _count(event.step), _count(event.rank)
        if event.diagnosis is not None:
            _checked(_typed(event.diagnosis, Diagnosis))
        part.events.append(from_record(event, record))
        if event.kind == "stop":
            part.ended = "stopped"  # a requeue may kill the job before its end is written
    elif kind == "diagnoses":
        part.diagnoses = [_checked(diagnosis_from(each)) for each in record["diagnoses"]]
    elif kind == "end":
        part.ended = record["ended"] if record["ended"] in ENDINGS else "crashed"
        part.error = _typed(record.get("error") or "", str) or None
        if part.error == PRUNED:
            part.ended = "finished"  # 0.1.0 wrote "crashed"
    else:
        _add_to_series(part.series, record, step, wall_time)


def _add_to_series(series: Series, record: dict[str, Any], step: int, wall_time: float) -> None:
    kind = record["record"]
    if kind == "progress":
        series.phase = _typed(record["phase"] or "", str) or None
        series.epochs += [_count(each) for each in record.get("epochs", ())]
        series.validations += [(_count(after), _count(batches)) for after, batches in record.get("validations", ())]
        if "used" in record:
            series.interim.append((_number(wall_time), _number(record["used"])))
    elif kind == "rung":
        series.rungs.append((step, _typed(record["label"], str)))
    elif kind == "forecast":
        series.forecast_on = _typed(record["device"] or "", str)
    elif kind == "ranks":
        for rank, at, *sizes in record["levels"]:
            row = RankLevel(_count(rank), _count(at), *map(_number, sizes[:4]))
            series.ranks.setdefault(rank, []).append(row)
    elif kind == "contents":
        parts = {name: _number(size) for name, size in _typed(record["parts"], dict).items()}
        holders = {name: Holding(*map(_number, each[:2])) for name, each in _typed(record["holders"], dict).items()}
        series.snapshots.setdefault(_typed(record["device"], str), []).append(Snapshot(step, parts, holders))


def _count(value: object) -> int:
    if not 0 <= (count := _typed(value, int)) < 2**53:
        raise TypeError(f"{count!r:.40} is out of range")
    return count


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise TypeError("a number is not finite")
    return float(value)


def _checked(diagnosis: Diagnosis) -> Diagnosis:
    for text in (diagnosis.cause, diagnosis.device, diagnosis.advice):
        _typed(text, str)
    for optional in (diagnosis.holder, diagnosis.location, diagnosis.path):
        _typed("" if optional is None else optional, str)
    _number(diagnosis.bytes_per_step), _number(diagnosis.steps_left or 0)
    return diagnosis


def _typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} is no {kind.__name__}")
    return value
