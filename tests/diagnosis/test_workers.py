"""Growth in DataLoader workers."""

import math
import os

import numpy as np
import pytest
from torch.utils.data import DataLoader, Dataset

from guardtrain import MemoryGuard
from guardtrain.diagnosis.probes import ask_worker
from tests.training import MIB, Model, assert_same_weights, kinds, line_of, make_batch, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit")]


@pytest.fixture(autouse=True)
def workers_are_read_exactly(monkeypatch):
    monkeypatch.setattr("guardtrain.sensing.workers.LARGE", math.inf)  # whatever earlier tests have left behind


class Documents(Dataset):
    """Reading one changes its reference count, and each has about a page to itself."""

    def __init__(self):
        self.texts = [os.urandom(4000) for _ in range(128 * 200)]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.texts[index][0]


class Logged(Dataset):
    def __init__(self, length):
        self.length, self.log = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.log.append(np.ones(MIB // 16))
        return make_batch(index)


class Cached(Logged):
    def __init__(self, length):
        self.length, self.cache = length, {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = np.ones(MIB // 16)
        return make_batch(index)


def train(dataset, *, epochs=1, model=None, **options):
    guard, loader = MemoryGuard(max_growth="24MiB"), DataLoader(dataset, **{"batch_size": None, **options})
    make_trainer(guard, max_epochs=epochs).fit(model or Model(), loader)
    return guard


@pytest.mark.long
def test_pages_that_workers_copy():
    top = train(Documents(), batch_size=128, collate_fn=lambda texts: make_batch(0), num_workers=1).diagnoses[0]
    assert (top.cause, top.holder) == ("dataloader_workers", "dataset.texts")
    assert "not in lists or dicts of Python objects" in top.advice


@pytest.mark.long
@pytest.mark.parametrize(
    ("start", "is_persistent"),
    [("fork", False), ("fork", True), ("spawn", False), ("spawn", True), ("forkserver", True)],
)
def test_the_holder_and_the_line_inside_a_worker(start, is_persistent):
    options = {"num_workers": 1, "multiprocessing_context": start, "persistent_workers": is_persistent}
    epochs = 6 if is_persistent else 1
    top = train(Logged(300 // epochs), epochs=epochs, **options).diagnoses[0]
    assert (top.cause, top.holder) == ("dataloader_workers", "dataset.log (ndarray)")
    assert (top.location, top.path) == (line_of(Logged.__getitem__), __file__)


@pytest.mark.long
def test_a_worker_that_is_diagnosed_gives_the_same_batches():
    guard = train(Logged(300), model=(model := Model()), num_workers=2, shuffle=True)
    make_trainer(max_epochs=1).fit(bare := Model(), DataLoader(Logged(300), None, shuffle=True, num_workers=2))
    assert guard.diagnoses[0].location == line_of(Logged.__getitem__)
    assert_same_weights(model, bare)


@pytest.mark.long
def test_a_cache_is_told_from_copying_and_is_no_leak_if_it_fits_and_is_read_again():
    guard = train(Cached(300), epochs=2, num_workers=1, persistent_workers=True)
    assert kinds(guard) == ["growth"]
    assert guard.events[0].diagnosis.holder == "dataset.cache (ndarray)"
    assert "a cache keeps each sample" in guard.events[0].message


class Collator:
    def __init__(self):
        self.log = []

    def __call__(self, index):
        self.log.append(np.ones(MIB // 16))
        return make_batch(index)


@pytest.mark.long
def test_a_collate_fn_is_named_through_the_wrapper_that_resuming_puts_around_it():
    guard = MemoryGuard(max_growth="24MiB", resume=True)
    loader = DataLoader(range(300), batch_size=None, collate_fn=Collator(), num_workers=1)
    make_trainer(guard, max_epochs=1).fit(Model(), loader)
    assert guard.diagnoses[0].holder == "collate_fn.log (ndarray)"


@pytest.mark.long
def test_a_worker_that_cannot_import_the_guard_works_on(monkeypatch):
    monkeypatch.setattr(ask_worker, "_START", ask_worker._START.replace("in_worker", "not_there"))
    top = train(Logged(300), model=(model := Model()), num_workers=1).diagnoses[0]
    assert (top.cause, top.holder, model.batches_run) == ("dataloader_workers", None, 300)
