from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain import AutoCompile, Guard, MemoryGuard, MemoryMonitor
from guardtrain.common.sizes import GIB, MIB, format_size, parse_size
from guardtrain.compiling.rungs import build_ladder
from guardtrain.policy.findings import is_ignored
from tests.training import Model, fit


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("512MiB", 512 * MIB),
        ("512 mb", 512e6),
        (" 1.5G ", 1.5 * GIB),
        ("2Gi", 2 * GIB),
        ("2GB", 2e9),
        ("10 %", 100),
        ("1e9", 1e9),
        (2**30, GIB),
        ("1\u00a0GiB", GIB),
    ],
)
def test_sizes_are_read_as_people_type_them(text, expected):
    assert parse_size(text, "size").of(1000) == pytest.approx(expected)


@given(
    st.one_of(st.text(), st.floats(), st.from_regex(r"-?\d{1,400}(\.\d+)?(e\d{1,3})? ?(%|[kmgt]i?b?)", fullmatch=True))
)
def test_a_size_is_positive_and_finite_or_refused_by_name(value):
    try:
        assert 0 < parse_size(value, "max_growth").amount < float("inf")
    except ValueError as error:
        assert f"max_growth={value!r}" in str(error)


@given(st.integers(MIB, 2**44))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size).replace(",", ""), "size").amount == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_growth": "lots"}, "'lots' is not a size.*512MiB"),
        ({"max_growth": "-1GiB"}, "positive"),
        ({"host_limit": float("nan")}, "host_limit=nan"),
        ({"host_limit": True}, "not a size"),
        ({"device_limit": "120%"}, "more than the whole"),
        ({"max_growth": 512}, "did you mean '512MiB'"),
        ({"max_growth": 0.1}, "did you mean '10%'"),
        ({"max_growth": "3 parsecs"}, "unknown unit"),
        ({"compile": "max-autotun"}, "Did you mean 'max-autotune'"),
        ({"compile": "inductor:reduce_overhead"}, "Did you mean 'reduce-overhead'"),
        ({"compile": "aot_ts_nvfuser"}, "removed.*'inductor'"),
        ({"fallback": ["nvprims_nvfuser"]}, "removed.*'inductor'"),
        ({"compile": {"fulgraph": True}}, "Did you mean 'fullgraph'"),
        ({"compile": {"dynamic": "yes"}}, "True or False"),
        ({"compile": {"options": {"no_such_option": 1}}}, "no_such_option"),
        ({"compile": 3}, "not a compile setting"),
        ({"compile": True, "fallback": ["eager", "aot_eager"]}, "'eager' last"),
        ({"on_limit": "die"}, "'stop' or 'warn'"),
        ({"on_event": "print"}, "not callable"),
        ({"compile": ""}, "not a compile setting"),
        ({"on_event": lambda: None}, "callable with an Event"),
        ({"ignore": [3]}, "not text"),
        ({"ignore": "model.a, model.b"}, "as a list"),
        ({"dirpath": 3}, "not a path"),
        ({"dirpath": __file__}, "is a file"),
        ({"dirpath": "nowhere://bucket"}, "cannot be opened"),
        *[({"spill": value}, f"spill={value!r} is not a choice.*True, False") for value in (0, 1, None, "", b"/a")],
        *[({"spill": word}, f"spill={word!r} is text.*without quotes") for word in ("false", "True", "no", "off")],
        ({"spill": "s3://bucket"}, "is a URL.*local disk"),
        ({"spill": __file__}, "test_options.py is a file"),
        ({"spill": f"{__file__}/a/b"}, "test_options.py is a file"),
        ({"spill": "off", "on_limit": "warn"}, "is text"),
    ],
)
def test_bad_input_is_refused_in_the_constructor(options, words):
    with pytest.raises(ValueError, match=words):
        MemoryGuard(**options)


@pytest.mark.parametrize(
    ("compile", "fallback", "labels"),
    [
        (True, None, "inductor aot_eager eager"),
        ("default", None, "inductor aot_eager eager"),
        ("max-autotune", None, "inductor:max-autotune inductor aot_eager eager"),
        (" Reduce-Overhead", "eager", "inductor:reduce-overhead eager"),
        ("aot_eager", None, "aot_eager eager"),
        ("eager", None, "eager"),
        ({"mode": "max-autotune", "dynamic": True}, [], "inductor:max-autotune"),
        ({"backend": print}, None, "print inductor aot_eager eager"),
        (None, None, "user aot_eager eager"),
    ],
)
def test_ladders(compile, fallback, labels):
    assert [rung.label for rung in build_ladder(compile, fallback)] == labels.split()


@given(st.text())
def test_any_text_is_a_rung_or_refused_by_name(text):
    try:
        assert build_ladder(text, [])[0].label
    except ValueError as error:
        assert repr(text) in str(error)


@pytest.mark.parametrize("pattern", ["model.codes[1]", "model.codes", "codes", "*codes*", "model.c?des", "model"])
def test_ignore_matches_a_holder_as_the_card_shows_it(pattern):
    assert is_ignored("model.codes[1] (dict)", [pattern])
    assert not is_ignored("dataset.cache", [pattern])


@pytest.mark.parametrize("other", [MemoryGuard, MemoryMonitor, AutoCompile])
def test_pairing_with_what_the_guard_includes_is_refused(other):
    with pytest.raises((ValueError, RuntimeError), match="MemoryGuard"):
        fit(Model(), MemoryGuard(), other(), steps=1)


@pytest.mark.parametrize("make", [MemoryGuard, lambda **options: Guard(Model(), **options)])
def test_spill_is_a_flag_or_a_folder_that_is_not_made_and_is_off_for_a_guard_that_only_warns(make):
    assert make()._options.spill is True
    assert make(spill=False)._options.spill is False
    assert make(spill=Path("off"))._options.spill == str(Path.cwd() / "off")
    assert make(spill="~/a/b")._options.spill == str(Path.home() / "a/b")
    assert make(spill="off/a", on_limit="warn")._options.spill is False
    assert not Path("off").exists()
