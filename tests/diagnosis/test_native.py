"""Memory that no Python object accounts for."""

import contextlib
import ctypes
import io
import json
import mmap
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from guardtrain.diagnosis.advice.native_calls import ROWS
from guardtrain.diagnosis.probes import allocations
from guardtrain.sensing import heap
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.pools import resident_by_pool
from tests.installed import need_library
from tests.processes import run_python
from tests.training import MIB, Model, diagnose, leak_natively, line_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]
MAP_NORESERVE = 0x4000


@pytest.mark.long
def test_the_owner_of_native_memory_and_its_library():
    def keeps_compressors(model, output):
        model.kept.append(zlib.compressobj(memLevel=9))
        model.kept[-1].compress(os.urandom(100_000))

    top = diagnose(keeps_compressors, steps=250).diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("native", "model.kept (Compress)", line_of(keeps_compressors))


def test_a_list_of_constant_length_whose_entries_come_to_own_native_memory():
    def decodes(model, output):
        model.pages[model.global_step].load()

    Image.new("RGB", (512, 256)).save(picture := io.BytesIO(), "PNG")
    model = Model(decodes)
    model.pages = [Image.open(io.BytesIO(picture.getvalue())) for _ in range(200)]
    top = diagnose(model, steps=200).diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("native", "model.pages", line_of(decodes))


def test_a_librarys_function_that_a_thread_is_given_has_the_line_that_gives_it():
    def submits(model, output):
        model.pool.submit(ctypes.create_string_buffer, b"x", MIB // 2).add_done_callback(forget)

    def forget(future):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(future.result()))

    with ThreadPoolExecutor(1) as (model := Model(submits)).pool:
        top = diagnose(model, steps=200).diagnoses[0]
    assert (top.cause, top.location) == ("native", line_of(submits))


@pytest.mark.long
def test_a_profiler_that_is_left_recording_is_named():
    def computes(model, output):
        for _ in range(40):
            output = output + 1

    with torch.profiler.profile(record_shapes=True, profile_memory=True):
        top = diagnose(computes, steps=250).diagnoses[0]
    assert (top.cause, top.advice.split()[:3]) == ("native", ["stop", "the", "profiler"])


@pytest.mark.long
@pytest.mark.parametrize("malloc", ["c", "jemalloc", "tcmalloc_minimal"])
@pytest.mark.traced
def test_the_line_that_calls_in_and_the_library_under_each_malloc(malloc):
    library = need_library(malloc)
    seen = json.loads(run_python("-m", "tests.jobs.fills_sqlite", env={"LD_PRELOAD": library}).stdout.splitlines()[-1])
    assert seen["malloc"] == {"c": "glibc", "tcmalloc_minimal": "tcmalloc"}.get(malloc, malloc)
    assert (seen["cause"], seen["location"]) == ("native", seen["line"])
    assert seen["advice"] == ROWS["database"].advice


def test_without_memray_the_card_says_how_to_get_the_line(monkeypatch):
    monkeypatch.setattr(allocations, "has_memray", lambda: False)
    top = diagnose(lambda *_: leak_natively(0.5)).diagnoses[0]
    assert (top.cause, top.holder, top.location) == ("native", None, None)
    assert "pip install memray" in top.advice


def test_a_small_holder_beside_native_growth_gets_no_card():
    def leaks(model, output):
        model.kept.append(bytearray(b"x") * (MIB // 16))
        leak_natively(0.5)

    assert [(each.cause, each.holder) for each in diagnose(leaks).diagnoses] == [("native", None)]


@pytest.mark.parametrize(
    ("flags", "causes"),
    [pytest.param(MAP_NORESERVE, ["native"], marks=pytest.mark.traced), (0, [])],
    ids=["pool", "array"],
)
def test_a_librarys_pool_that_fills_is_growth_but_the_first_touch_of_an_array_is_not(flags, causes):
    def fills(model, output):
        model.space.write(model.row)

    model = Model(fills)
    model.space, model.row = mmap.mmap(-1, 128 * MIB, flags=mmap.MAP_PRIVATE | flags), b"x" * (MIB // 2)
    with model.space:
        diagnoses = diagnose(model, steps=200).diagnoses
    assert [(each.cause, each.location) for each in diagnoses] == [(each, line_of(fills)) for each in causes]


def test_looking_at_the_pools_fills_none_though_this_threads_heap_is_one():
    def gain_from_a_look():
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        blocks = [ctypes.c_void_p(libc.malloc(100_000)) for _ in range(400)]
        list(map(libc.free, blocks[::2]))
        heap.trim()  # the holes lose their pages, so whatever is put in them shows
        before, after = resident_by_pool(), resident_by_pool()
        list(map(libc.free, blocks[1::2]))
        assert any(blocks[-1].value in pool for pool in before)
        return sum(after.values()) - sum(before.values())

    with contextlib.ExitStack() as mappings, ThreadPoolExecutor(1) as thread:
        for at in range(8000):  # as many libraries make them; those that differ from their neighbours are not merged
            access = mmap.PROT_READ | at % 2 * mmap.PROT_WRITE
            mappings.enter_context(mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=access))
        assert thread.submit(gain_from_a_look).result() < MIB / 4


@pytest.mark.parametrize("mib", [1, 16], ids=["an arena", "thread stacks"])
def test_a_single_allocation_during_the_diagnosis_does_not_make_a_first_touch_a_leak(mib, monkeypatch):
    mapped, read = [], HostSensor.address_space

    def map_after_the_first_reading(sensor):
        size = read(sensor)
        if not mapped:
            mapped.append(mmap.mmap(-1, mib * MIB, flags=mmap.MAP_PRIVATE))
        return size

    monkeypatch.setattr(HostSensor, "address_space", map_after_the_first_reading)
    model = Model(lambda model, output: model.space.write(model.row))
    model.space, model.row = mmap.mmap(-1, 128 * MIB, flags=mmap.MAP_PRIVATE), b"x" * (MIB // 2)
    with model.space:
        assert diagnose(model, steps=100).diagnoses == []
    mapped.pop().close()
