"""What moves, what stays, and what becomes of the files."""

import _thread
import collections
import errno
import importlib
import operator
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import tracemalloc
import types

import numpy as np
import pytest
import torch

from guardtrain.common.sizes import KIB, MIB
from guardtrain.spill import gathering, layout, mover
from guardtrain.spill.plans import Plan
from tests.spill import twins
from tests.spill.support import Keeper, moved_by, spill, spill_files
from tests.training import used_now

pytestmark = pytest.mark.usefixtures("as_the_first_fit")

SIZES = pytest.mark.parametrize("size", [4 * KIB, 2 * MIB], ids=["packed", "in_place"])
needs_saved_tensors = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch does not show what a graph has saved"
)


def tensor(size):
    return torch.arange(size // 4, dtype=torch.float32)


def array(size):
    return np.arange(size // 4, dtype=np.float32)


def with_a_graph(size):
    return (tensor(size) * torch.ones(1, requires_grad=True)).sum()


def with_its_view(whole):
    return whole, whole[1:]


MOVABLE = {
    "tensor": tensor,
    "array": array,
    "view": lambda size: tensor(size)[1::2],
    "tensor_and_view": lambda size: with_its_view(tensor(size)),
    "array_and_view": lambda size: with_its_view(array(size)),
    "array_of_a_tensor": lambda size: tensor(size).numpy(),
    "tensor_of_an_array": lambda size: torch.from_numpy(array(size)),
    "unpickled_array": lambda size: with_its_view(pickle.loads(pickle.dumps(array(size)))),
    "rows": lambda size: list(tensor(size).view(4, -1)),
    "storage": lambda size: tensor(size).untyped_storage(),
    "saved_by_a_graph": with_a_graph,
    "deep": lambda size: {"a": [types.SimpleNamespace(b=collections.deque([{tensor(size)}]))]},
    "closure": lambda size: (lambda kept: lambda: kept)(array(size)),
}


@SIZES
@pytest.mark.parametrize(
    "make",
    [pytest.param(make, marks=needs_saved_tensors if make is with_a_graph else ()) for make in MOVABLE.values()],
    ids=list(MOVABLE),
)
def test_it_moves_once_and_its_file_goes_with_it(make, size):
    keeper = Keeper([make(size) for _ in range(3)])
    assert moved_by(spill(keeper)) == 3 * size
    assert moved_by(spill(keeper)) == 0
    assert sum(spill_files()) == pytest.approx(3 * size, abs=12 * KIB)
    assert os.listdir() == []
    keeper.kept.clear()
    assert spill_files() == []


STAYING = {
    "shared": lambda size: tensor(size).share_memory_(),
    "parameter": lambda size: torch.nn.Parameter(tensor(size)),
    "trained_leaf": lambda size: tensor(size).requires_grad_(),
    "borrowed": lambda size: torch.frombuffer(bytearray(size), dtype=torch.uint8),
    "with_a_memoryview": lambda size: (lambda kept: [kept, memoryview(kept)])(array(size)),
    "with_a_capsule": lambda size: (lambda kept: [kept, kept.__dlpack__()])(tensor(size)),
    "with_strided_windows": lambda size: (lambda kept: [kept, np.lib.stride_tricks.as_strided(kept)])(array(size)),
    "in_bytes_that_are_kept": lambda size: (lambda kept: [kept, np.frombuffer(kept)])(bytes(size)),
    "more_views_than_bytes": lambda size: list(array(size // 16).reshape(-1, 2)),
    "arguments_of_a_thread": lambda size: threading.Thread(target=np.ndarray.tofile, args=(array(size), "file")),
    "objects": lambda size: np.empty(size // 8, object),
    "sparse": lambda size: tensor(size).to_sparse(),
    "meta": lambda size: tensor(size).to("meta"),
}


@SIZES
@pytest.mark.parametrize("make", STAYING.values(), ids=STAYING)
def test_it_stays(make, size):
    assert moved_by(spill(Keeper([make(size)]))) == 0


def test_the_training_state_stays_even_if_a_holder_has_it():
    keeper = Keeper()
    keeper.net = torch.nn.BatchNorm1d(1000)
    optimizer = torch.optim.Adam(keeper.parameters())
    keeper.net(torch.rand(2, 1000)).sum().backward()
    optimizer.step()
    keeper.kept += [keeper.state_dict(), optimizer.state_dict(), keeper.net.weight.grad]
    assert moved_by(spill(keeper, optimizers=[optimizer])) == 0


def test_memory_that_a_device_has_pinned_stays(monkeypatch):
    """The device is SIMULATED."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    assert moved_by(spill(Keeper([tensor(MIB), array(MIB)]))) == 0


def test_what_two_containers_have_moves_in_batches(monkeypatch):
    monkeypatch.setattr(gathering, "_BATCH_RECORDS", 20)
    monkeypatch.setattr(gathering, "_MOST_WAITING_RECORDS", 50)
    keeper = Keeper([tensor(KIB) for _ in range(400)])
    keeper.by_name = dict(enumerate(keeper.kept))
    assert moved_by(spill(keeper)) == 400 * KIB


@needs_saved_tensors
def test_a_chain_of_graphs_moves_in_batches(monkeypatch):
    monkeypatch.setattr(gathering, "_BATCH_RECORDS", 20)
    keeper = Keeper(sum(with_a_graph(KIB) for _ in range(100)))
    assert moved_by(spill(keeper)) == 100 * KIB
    assert len(spill_files()) >= 5


@pytest.mark.parametrize("size", [64 * KIB, 2 * MIB])
def test_the_memory_comes_back(size):
    keeper = Keeper([make(size) for make in (tensor, array) for _ in range(32 * MIB // size)])
    before = used_now()
    spill(keeper)
    assert before - used_now() > 50 * MIB


@SIZES
def test_each_can_be_resized(size):
    keeper = Keeper([tensor(size), array(size)])
    assert moved_by(spill(keeper)) == 2 * size
    count = size // 4
    for new_count in (2 * count, 3 * count, 10):
        keeper.kept[0].resize_(new_count)
        keeper.kept[1].resize(new_count)
        assert all(kept[:count].tolist() == list(range(min(count, new_count))) for kept in keeper.kept)
        assert not keeper.kept[1][count:].any()
    keeper.kept.clear()
    assert spill_files() == []


def test_freeing_while_an_exception_is_raised_leaves_that_exception():
    keeper = Keeper([array(4 * KIB), tensor(2 * MIB)])
    spill(keeper)
    with pytest.raises(ZeroDivisionError):
        (keeper.kept.pop(), keeper.kept.pop(), 1 / 0)
    assert spill_files() == []


@SIZES
def test_freeing_as_ctrl_c_comes_loses_neither_the_interrupt_nor_the_file(size):
    keeper = Keeper([array(size), tensor(size)])
    spill(keeper)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        any(map(operator.methodcaller("__call__"), [_thread.interrupt_main, keeper.kept.clear]))
        time.sleep(0)
    assert (keeper.kept, spill_files()) == ([], [])


def test_a_spill_of_many_views_takes_little_memory():
    keeper = Keeper([row for _ in range(20) for row in array(128 * KIB).reshape(2048, -1)])
    spill(Keeper([array(MIB)]))
    tracemalloc.start()
    outcome = spill(keeper)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 4 * MIB, outcome.stayed) == (True, 20 * 128 * KIB)


def test_a_spill_visits_only_the_entries_that_are_new_and_a_few_more(monkeypatch):
    keeper = Keeper([array(KIB) for _ in range(2000)])
    spill(keeper)
    keeper.kept += [array(KIB) for _ in range(100)]
    visited = []
    way_to_owner = gathering.way_to_owner
    monkeypatch.setattr(gathering, "way_to_owner", lambda member: visited.append(1) or way_to_owner(member))
    assert moved_by(spill(keeper)) == 100 * KIB
    assert len(visited) < 300


def test_when_that_is_too_little_it_visits_all():
    keeper = Keeper([array(KIB) for _ in range(400)])
    spill(keeper)
    keeper.kept[0] = array(MIB)
    assert moved_by(spill(keeper, grown=MIB)) == MIB


@pytest.mark.parametrize(("size", "moves"), [(4 * KIB, True), (64 * KIB, False)])
def test_an_early_spill_moves_only_small_buffers(size, moves):
    assert moved_by(spill(Keeper([tensor(size) for _ in range(10)]), only_if_small=True)) == moves * 10 * size


def test_a_spill_ends_before_it_takes_the_last_of_the_room(monkeypatch):
    monkeypatch.setattr(gathering, "_BATCH_RECORDS", 20)
    outcome = spill(Keeper([tensor(KIB) for _ in range(100)]), room=MIB)
    assert (moved_by(outcome), outcome.failure) == (pytest.approx(20 * KIB, abs=KIB), None)


def test_large_buffers_are_packed_too_once_mappings_are_many(monkeypatch):
    monkeypatch.setattr(mover, "_IN_PLACE_SHARE", 0)
    monkeypatch.setattr(mover, "_LEAST_EXTENT_BYTES", 8 * MIB)
    keeper = Keeper([tensor(MIB) for _ in range(16)])
    assert moved_by(spill(keeper)) == 16 * MIB
    assert len(spill_files()) == 2


def test_half_of_the_mappings_are_left_to_the_program(monkeypatch):
    monkeypatch.setattr(mover, "_MOST_MAPPINGS_SHARE", 0)
    outcome = spill(Keeper([tensor(MIB)]))
    assert (moved_by(outcome), "vm.max_map_count" in outcome.failure) == (0, True)


# Threads


def after_writing(monkeypatch, act):
    """Have something happen between the copy and the switch, as another thread might."""
    write = Plan.write
    monkeypatch.setattr(Plan, "write", lambda plan, descriptor: write(plan, descriptor) and (act() or True))


@SIZES
@pytest.mark.parametrize("make", [tensor, array])
def test_a_write_after_the_copy_is_kept(monkeypatch, make, size):
    keeper = Keeper([make(size)])

    def add_one():
        keeper.kept[0][size // 8] += 1

    after_writing(monkeypatch, add_one)
    assert moved_by(spill(keeper)) == 0
    assert keeper.kept[0][size // 8] > size // 8


@SIZES
@pytest.mark.parametrize("take", [list.pop, lambda kept: kept[0], lambda kept: kept[0].numpy()])
def test_what_a_thread_takes_after_the_copy_stays(monkeypatch, take, size):
    keeper = Keeper([tensor(size)])
    in_the_thread = threading.local()
    after_writing(monkeypatch, lambda: setattr(in_the_thread, "value", take(keeper.kept)))
    assert moved_by(spill(keeper)) == 0


@SIZES
def test_an_array_that_a_thread_resizes_after_the_copy_stays(monkeypatch, size):
    keeper = Keeper([array(size)])
    after_writing(monkeypatch, lambda: keeper.kept[0].resize(100, refcheck=False))
    assert moved_by(spill(keeper)) == 0
    assert keeper.kept[0].tolist() == list(range(100))


def test_no_write_of_a_busy_thread_is_lost():
    for _ in range(5):
        keeper = Keeper([make(count) for make in (torch.zeros, np.zeros) for count in (300, 50_000, 400_000)])
        with twins.a_thread_that_writes(keeper.kept):
            spill(keeper)


# Addresses


@pytest.mark.parametrize(
    ("code", "small_ones_move"),
    [("return kept.data_ptr()", False), ("return kept.ctypes.data", False), ("return kept.data_ptr() == 0", True)],
)
def test_no_address_changes_in_a_program_that_takes_addresses(monkeypatch, tmp_path, code, small_ones_move):
    (tmp_path / "binding.py").write_text(f"def address_of(kept):\n    {code}\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("binding")
    monkeypatch.setitem(sys.modules, "binding", sys.modules.pop("binding"))
    outcome = spill(Keeper([tensor(4 * KIB), tensor(MIB)]))
    assert moved_by(outcome) == MIB + 4 * KIB * small_ones_move
    assert outcome.address_line == (None if small_ones_move else f"{tmp_path}/binding.py:2")


def test_nothing_moves_in_a_layout_that_is_not_known(monkeypatch):
    monkeypatch.setattr(layout, "STORAGE_SIZE", layout.STORAGE_SIZE + 8)
    layout.marks.cache_clear()
    outcome = spill(Keeper([tensor(MIB)]))
    assert (moved_by(outcome), torch.__version__ in outcome.failure) == (0, True)


# The disk


@SIZES
@pytest.mark.parametrize("call", ["writev", "fdatasync"])
def test_a_disk_that_fails_loses_nothing(monkeypatch, call, size):
    """The failure is SIMULATED."""

    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    keeper = Keeper([tensor(size), array(size)])
    descriptors = len(os.listdir("/proc/self/fd"))
    monkeypatch.setattr(os, call, fail)
    assert spill(keeper).failure == "writing to . failed (Input/output error)"
    assert all(kept.tolist() == list(range(size // 4)) for kept in keeper.kept)
    assert (spill_files(), len(os.listdir("/proc/self/fd"))) == ([], descriptors)


def test_a_tenth_of_the_disk_stays_free(monkeypatch):
    """The disk's size is SIMULATED."""
    usage = types.SimpleNamespace(total=100 * MIB, free=15.5 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    keeper = Keeper([tensor(MIB) for _ in range(8)])
    outcome = spill(keeper)
    assert (moved_by(outcome), "a tenth" in outcome.failure) == (5 * MIB, True)


@SIZES
def test_no_page_of_a_file_stays_mapped_in(size):
    keeper = Keeper([tensor(size) for _ in range(4)])
    spill(keeper)
    with open("/proc/self/smaps") as smaps:
        mappings = smaps.read().split(f" {os.getcwd()}/")[1:]
    assert {mapping.split("Rss:")[1].split()[0] for mapping in mappings} == {"0"}
