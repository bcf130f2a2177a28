"""The records of unfinished fits, and the values in them."""

import json
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.resume import records
from guardtrain.resume.choosing.collector import IdentityCollector
from guardtrain.resume.identity import Identity
from guardtrain.resume.records import FitRecord, Sealed, SlurmStart
from tests.training import Model

NAME = "0123abcd"
TEXTS = st.dictionaries(st.text(), st.text(), max_size=3)
SEALED = st.builds(Sealed, st.sampled_from(["/a/b.ckpt", "s3://c/d.ckpt"]), st.integers(0), st.none() | st.text())
RECORDS = st.builds(
    FitRecord,
    name=st.just(NAME),
    job=st.text(),
    order=st.integers(0),
    identity=st.builds(Identity, TEXTS, st.lists(st.text(), max_size=2).map(tuple), TEXTS, TEXTS),
    start=st.none() | SEALED,
    checkpoints=st.lists(SEALED, max_size=3).map(tuple),
    slurm=st.none() | st.builds(SlurmStart, st.text(), st.integers(0), st.booleans()),
)
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(st.text(), inner, min_size=1, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("scheme", ["", "memory://", "filecache::memory://"])
def test_a_record_is_written_replaced_and_removed(tmp_path, scheme):
    folder = f"{scheme}{tmp_path}/saved"
    for job in ("first", "second"):
        records.write(folder, FitRecord(NAME, job))
    assert [record.job for record in records.records_in(folder)] == ["second"]
    records.remove(folder, NAME)
    assert not list(records.records_in(folder))


@given(RECORDS)
def test_a_record_comes_back_as_it_was(record):
    records.write("saved", record)
    assert replace(records.read("saved", NAME), written=record.written) == record


@given(st.sampled_from(sorted(FitRecord(NAME, "job").as_plain_data())), PLAIN)
def test_a_record_with_any_field_changed_is_passed_over_or_can_be_written_again(key, value):
    stored = {"format": 2, **FitRecord(NAME, "job").as_plain_data(), key: value}
    Path(f"guard-{NAME}.fit").write_text(json.dumps(stored))
    for record in records.records_in("."):
        records.write("again", record)
        assert replace(records.read("again", NAME), written=record.written) == record


@pytest.mark.parametrize(
    "content", ["", "{", "[]", '{"format": 1, "iden', f'{{"format": 3, "name": "{NAME}"}}', "\xff"]
)
def test_a_record_that_cannot_be_read_is_passed_over(content):
    Path(f"guard-{NAME}.fit").write_bytes(content.encode("latin-1"))
    assert list(records.records_in(".")) == []


def identity_with(settings):
    values = IdentityCollector()
    values.add_settings("hparams", settings)
    return values.identity()


@given(PLAIN, PLAIN)
def test_settings_that_differ_in_any_way_give_other_values(one, other):
    is_same = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert (identity_with(one).values == identity_with(other).values) == is_same


def test_settings_may_be_huge_or_hold_themselves():
    loop = {"large": 1 << 16384, "many": list(range(10**6))}
    loop["itself"] = loop
    assert list(identity_with(loop).values) == ["hparams.large", "hparams.many", "hparams.itself"]


def test_reading_the_scripts_variables_keeps_none_of_them_alive():
    model = Model()
    is_alive = weakref.ref(model)
    IdentityCollector().add_variables()
    del model
    assert is_alive() is None
