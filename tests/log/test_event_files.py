import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.summary.writer.record_writer import RecordWriter

from guardtrain.common.text import terminal_text
from guardtrain.log.format import event_files, records
from guardtrain.log.format.series import Holding
from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.write.writers import string_event
from guardtrain.report import printout, runs, table
from guardtrain.report.headline import headline_of
from guardtrain.report.tab import view
from tests.log.support import USED, diagnosis, leak, read_summary, withdrawal, write_run

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A log's path, and its bytes, which tests write back in other forms."""
    folder = tmp_path_factory.mktemp("log")
    write_run(folder, leak(20), leak(25, "model.other"), withdrawal(30), steps=range(40))
    (path,) = folder.iterdir()
    content = path.read_bytes()
    return path, content[: content.index(b'"record": "end"') + 200]


def read_in_every_form(path):
    try:
        summary = read_summary(path)
    except runs.NoRun:
        return None
    assert terminal_text(headline_of(summary).text) in printout.as_text(summary)
    assert table.as_text([table.row_of(summary)])
    json.dumps([printout.as_data(summary), view.as_row(summary), view.of_run(summary, 100)], allow_nan=False)
    return summary


def read_records(file, start, stop):
    chunks = event_files.read_chunks(file, start, stop)
    return [chunk.record(index) for chunk in chunks for index in range(len(chunk.bounds) - 1)]


@given(st.lists(st.binary(max_size=300), max_size=8))
def test_frames_are_tensorboards_and_read_back(contents):
    file = io.BytesIO()
    for content in contents:
        RecordWriter(file).write(content)
    assert file.getvalue() == b"".join(map(event_files.frame, contents))
    assert read_records(file, 0, len(file.getvalue())) == contents


@given(st.integers(2**21 - 80, 2**21 + 20) | st.integers(0, 5 * 2**20))
def test_a_record_is_found_wherever_it_lies_after_a_large_one(size):
    wanted = string_event("guard/record", "guardtrain", 7, "{}").SerializeToString()
    large = event_files._head(size) + bytes(size + 4)
    file = io.BytesIO(content := large + event_files.frame(wanted))
    found = event_files.find_tagged(file, "guard/record", 0, len(content))
    assert [(offset, event.step) for offset, event in found] == [(len(large), 7)]
    assert read_records(file, 0, len(content))[-1] == wanted


def test_a_users_text_that_looks_like_a_record_is_none():
    inner = string_event("guard/record", "guardtrain", 0, "{}").SerializeToString()
    content = event_files.frame(string_event("notes", "text", 0, inner).SerializeToString())
    assert list(event_files.find_tagged(io.BytesIO(content), "guard/record", 0, len(content))) == []


@given(data=st.data())
def test_a_cut_file_is_read_as_far_as_it_goes(stored, data):
    path, content = stored
    cut = content[: data.draw(st.integers(0, len(content)))]
    path.write_bytes(cut + data.draw(st.sampled_from([b"", bytes(4096)])))  # a crashed machine may leave zeros
    whole = read_records(io.BytesIO(cut), 0, len(cut))
    summary = read_in_every_form(path)
    assert (summary is not None) == any(b'"start"' in each for each in whole)
    if summary is not None:
        assert len(summary.events) == sum(b'"record": "event"' in each for each in whole)
        points = sum(USED.encode() in each for each in whole)
        assert [curve.points[:points] for curve in summary.curves(USED)][: bool(points)] == [
            [(step, 100.0 + step) for step in range(points)]
        ][: bool(points)]


@given(data=st.data())
def test_a_damaged_stretch_costs_only_the_records_that_it_hits(stored, data):
    path, content = stored
    after_start = next(event_files.read_chunks(io.BytesIO(content), 0, len(content))).bounds[2]
    at, noise = data.draw(st.integers(after_start, len(content))), data.draw(st.binary(min_size=1, max_size=16))
    path.write_bytes(content[:at] + noise + content[at + len(noise) :])
    summary = read_in_every_form(path)
    assert len(summary.events) >= 2 and len(summary.curves(USED)[0]) >= 38


@given(data=st.data())
def test_a_record_with_any_value_in_any_field_does_not_stop_the_report(stored, data):
    path, content = stored
    found = event_files.find_tagged(io.BytesIO(content), records.RECORD_TAG, 0, len(content))
    record = json.loads(data.draw(st.sampled_from([e.summary.value[0].tensor.string_val[0] for _, e in found])))
    target = record
    while isinstance(target[key := data.draw(st.sampled_from(sorted(target)))], dict) and data.draw(st.booleans()):
        target = target[key]
    target[key] = data.draw(JSON)
    extra = string_event(records.RECORD_TAG, "guardtrain", 1, json.dumps(record))
    extra.wall_time = 1.0  # before the real run
    path.write_bytes(content + event_files.frame(extra.SerializeToString()))
    assert "model.other" in headline_of(read_in_every_form(path)).text


@given(st.lists(st.tuples(st.integers(0, 140), st.integers(1, 40)), max_size=4), st.randoms(use_true_random=True))
def test_many_records_at_once_are_framed_as_tensorboard_frames_each(runs, dice):
    data = [dice.randbytes(length) for length, count in runs for _ in range(count)]
    writer = RecordWriter(file := io.BytesIO())
    for each in data:
        writer.write(each)
    assert event_files.frame_all(data) == file.getvalue()


def test_a_later_releases_kind_of_event_verdict_and_columns_do_not_cost_their_record():
    stage = StageLog()
    event = leak().record_fields()
    event["event"] |= {"kind": "weather", "colour": "red"}
    for record in (
        {"record": "event", **event, "verdict": "sunny"},
        {"record": "ranks", "levels": [[1, 5, 10, 20, 0, 0, "more"]]},
        {"record": "contents", "device": "host", "parts": {}, "holders": {"model.kept": [3, 0.5, "more"]}},
    ):
        records.apply(stage, record, 5, 1.0)
    assert [(event.kind, event.verdict) for event in stage.events] == [("weather", None)]
    relayed = {tag: curve.points for tag, curve in stage.of_rank(1).series.curves.items()}
    assert relayed == {"memory/host/used_mib": [(5, 10)], "memory/host/limit_mib": [(5, 20)]}
    assert stage.series.weighings["host"][0].holders == {"model.kept": Holding(3, 0.5)}


@pytest.mark.parametrize("number", [float("nan"), float("inf"), 10**400, "1"], ids=["nan", "inf", "huge", "text"])
@pytest.mark.parametrize("field", ["bytes_per_step", "steps_left"])
def test_a_record_with_a_bad_number_is_named_as_malformed(field, number):
    record = {"record": "diagnoses", "diagnoses": [vars(diagnosis()) | {field: number}]}
    with pytest.raises(ValueError, match="a 'diagnoses' record is malformed"):
        records.apply(StageLog(), record, 0, 1.0)
