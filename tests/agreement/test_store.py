"""A real TCPStore on 127.0.0.1, and stand-ins for one that is frozen."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from guardtrain import torch_internals
from guardtrain.agreement import store as module
from guardtrain.agreement.inbox import Inbox
from guardtrain.agreement.store import JobStore, RanksApart, read


@pytest.fixture
def open_store(monkeypatch):
    with contextlib.ExitStack() as cleanup:

        def open_store(store=None):
            store = store or dist.TCPStore("127.0.0.1", 0, 1, is_master=True, wait_for_workers=False)
            monkeypatch.setattr(dist, "is_initialized", lambda: True)
            monkeypatch.setattr(torch_internals, "default_store", lambda: store)
            return cleanup.enter_context(contextlib.closing(JobStore()))

        yield open_store


def test_a_frozen_store_is_given_up_once_and_for_all(open_store, monkeypatch):
    thaw, asked = threading.Event(), []
    monkeypatch.setattr(module, "_ANSWER_SECONDS", 0.01)
    store = open_store(SimpleNamespace(add=lambda *_: thaw.wait(), set=lambda *request: asked.append(request)))
    for request in (("add", "a", 1), ("set", "a", "b")):
        with pytest.raises(RanksApart, match="did not answer"):
            store.ask(*request)
    thaw.set()
    assert not asked


def test_a_job_with_no_process_group_has_no_store():
    with pytest.raises(RanksApart, match="no process group"):
        read(JobStore(), "a")


def test_signs_of_life_come_while_the_rank_is_busy(open_store, monkeypatch):
    signs = threading.Semaphore(0)
    monkeypatch.setattr(module, "SIGN_OF_LIFE_SECONDS", 0.001)
    store = open_store(SimpleNamespace(add=lambda key, count: count and signs.release()))
    store.sign_of_life = "alive"
    store.ask("add", "other", 0)
    assert all(signs.acquire(timeout=600) for _ in range(3))


def test_each_item_goes_either_to_rank_0_or_back_to_its_sender(open_store):
    store = open_store()
    first, second = (Inbox(store, "run", rank) for rank in (0, 1))
    keys = [second.send({"text": f"line\n{each} \udcff"}) for each in range(3)]
    assert second.take_back(keys[1])
    assert first.take_all() == [{"text": f"line\n{each} \udcff"} for each in (0, 2)]
    assert not any(map(second.is_waiting, keys)) and not second.take_back(keys[0])
    assert first.take_all() == []
