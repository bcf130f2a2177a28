"""Each row of the table, against the real library: the leak gets the row's advice, and following it ends the leak."""

import contextlib
import os
import sqlite3
import sys
import types

import numpy as np
import pytest
import torch

from guardtrain.diagnosis.advice.native_calls import ROWS
from guardtrain.diagnosis.line_tracing.callees import CalleeLookout
from guardtrain.diagnosis.line_tracing.tracer import Stretch
from guardtrain.diagnosis.source.files import Site
from tests.training import MIB, Model, diagnose, kinds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
pytestmark.append(pytest.mark.filterwarnings("ignore:`torch.jit.trace"))
STEPS = 200


def iterparse(is_mended):
    from lxml import etree

    def reads(model, output):
        _, page = next(pages)
        if is_mended:
            page.clear()

    chunks = iter([b"<feed>", *[b"<page>" + b"x" * (MIB // 2) + b"</page>"] * (STEPS + 2)])
    pages = etree.iterparse(types.SimpleNamespace(read=lambda size: next(chunks)), tag="page")
    return diagnose(reads, steps=STEPS)


def parquet(is_mended):
    import pyarrow.parquet as pq
    from pyarrow import table

    group = table({"blob": [os.urandom(MIB // 2)]})
    with pq.ParquetWriter("rows.parquet", group.schema, compression="none", use_dictionary=False) as writer:
        for _ in range(4 * STEPS):
            writer.write_table(group)

    def stream():
        reader = pq.ParquetFile("rows.parquet", pre_buffer=not is_mended)
        yield from reader.iter_batches(batch_size=1)

    rows = stream()
    return diagnose(lambda *_: next(rows), steps=4 * STEPS)


def vocabulary(is_mended):
    import spacy

    def tokenizes(model, output):
        with nlp.vocab.memory_zone() if is_mended else contextlib.nullcontext():
            nlp.tokenizer(" ".join(os.urandom(60).hex() for _ in range(200)))

    nlp = spacy.blank("xx")
    return diagnose(tokenizes, steps=STEPS)


def vsimem(is_mended):
    import rasterio.shutil

    def converts(model, output):
        path = f"/vsimem/{model.global_step}.tif"
        with rasterio.open(path, "w", "GTiff", 512, 512, 1, dtype="uint16", transform=rasterio.Affine.scale(2)) as tile:
            tile.write(np.ones((1, 512, 512), "uint16"))
        if is_mended:
            rasterio.shutil.delete(path)

    return diagnose(converts, steps=STEPS)


def database(is_mended):
    def inserts(model, output):
        rows.execute("insert into rows values (zeroblob(300000))")

    with contextlib.closing(sqlite3.connect("rows.db" if is_mended else ":memory:")) as rows:
        rows.execute("create table rows (content)")
        return diagnose(inserts, steps=STEPS)


def trace(is_mended):
    def exports(model, output):
        if not is_mended or not model.global_step:
            torch.jit.trace(model.deep, output.detach(), check_trace=False)

    model = Model(exports)
    model.deep = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(12)))
    return diagnose(model, steps=STEPS)


def rows():
    are_installed = ("sqlite3", "torch")
    marks = {name: () if row.library in are_installed else pytest.mark.libraries for name, row in ROWS.items()}
    marks["database"] = pytest.mark.traced  # only the tracer sees which library a line calls
    marks["trace"] = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
    return [pytest.param(name, marks=marks[name]) for name in ROWS]


@pytest.mark.long
@pytest.mark.parametrize("row", rows())
def test_the_leak_gets_the_rows_advice(row):
    assert ROWS[row].advice in [each.advice for each in globals()[row](is_mended=False).diagnoses]


@pytest.mark.libraries
@pytest.mark.parametrize("row", ROWS)
def test_following_the_advice_ends_it(row):
    assert "leak" not in kinds(globals()[row](is_mended=True))


def test_a_binding_is_named_by_the_package_that_was_imported(monkeypatch):
    """The class stands in for Boost.Python's, of which all of a binding's functions are instances."""
    function = type("function", (), {"__module__": "Boost.Python", "__get__": None, "__call__": lambda self: None})
    chem = types.ModuleType("rdkit.Chem")
    chem.parse = parse = function()
    monkeypatch.setitem(sys.modules, chem.__name__, chem)

    frame = sys._getframe()
    _, number = (chem.parse(), parse()), frame.f_lineno
    lookout = CalleeLookout(Site(__file__, number, frame.f_code.co_name))
    lookout(Stretch(frame, number, may_be_compiled=False))
    assert lookout.libraries == ["rdkit"]
