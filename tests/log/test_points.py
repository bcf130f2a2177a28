"""The decoder of scalars, against protobuf's own."""

import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.log.format import event_files
from guardtrain.log.format.curves import Curve
from guardtrain.log.read.points import read_points
from guardtrain.log.write.writers import scalars_event, string_event

TAGS = st.sampled_from(["memory/host/used_mib", "memory/cuda/peak_mib", "memory/é", "loss", "", "x" * 130, "memory"])
SCALARS = st.builds(
    scalars_event,
    st.sampled_from([0.0, 1.7e9]),
    st.integers(-5, 300) | st.integers(0, 2**63 - 1),
    st.dictionaries(TAGS, st.floats(width=32, allow_nan=False)),
)
TEXTS = st.builds(string_event, st.just("notes"), st.just("text"), st.integers(0, 99), st.binary(max_size=200))


def decode(contents):
    file = io.BytesIO(b"".join(map(event_files.frame, contents)))
    chunks = event_files.read_chunks(file, 0, len(file.getvalue()))
    return [points for chunk in chunks for points in read_points(chunk, ["memory/"])]


@given(st.lists(SCALARS | TEXTS, max_size=12))
def test_it_reads_what_protobuf_reads(events):
    expected = {}
    for event in events:
        for value in (each for each in event.summary.value if each.tag.startswith("memory/")):
            expected.setdefault(value.tag, []).append((event.step, value.simple_value, event.wall_time))
    found = decode([each.SerializeToString() for each in events])
    assert {each.tag: list(zip(each.steps, each.values, strict=True)) for each in found} == {
        tag: [point[:2] for point in points] for tag, points in expected.items()
    }
    assert all(each.last_time == expected[each.tag][-1][2] for each in found)


@given(SCALARS, st.data())
def test_a_damaged_record_costs_no_other(event, data):
    content = event.SerializeToString()
    at, noise = data.draw(st.integers(0, len(content))), data.draw(st.binary(max_size=12) | st.just(b"\xff" * 12))
    damaged = (content[:at] + noise + content[at + len(noise) :])[: data.draw(st.integers(0, len(content)))]
    sound = scalars_event(1.0, 7, {"memory/sound": 2.0}).SerializeToString()
    (found,) = [each for each in decode([sound, damaged, sound, damaged]) if each.tag == "memory/sound"]
    assert (found.steps.tolist(), found.values.tolist()) == ([7, 7], [2.0, 2.0])


@given(st.integers(1, 30_000), st.integers(0, 2**32), st.integers(8, 500))
def test_an_outline_keeps_the_peak_and_the_trough_and_has_more_within_its_window(count, seed, most):
    values = np.random.default_rng(seed).random(count)
    curve, window = Curve.of(range(count), values), (count // 2, count // 2 + most)
    outline = curve.outline(most, window)
    assert (outline.first, outline.last, outline.peak) == (curve.first, curve.last, curve.peak)
    assert outline.values.min() == values.min() and len(outline) <= 2.5 * most + 6
    assert outline.between(window[0], window[1] - 1).points == curve.between(window[0], window[1] - 1).points
