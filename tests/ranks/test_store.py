"""A real TCPStore on 127.0.0.1, and stand-ins for one that is frozen."""

import contextlib
import threading
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from guardtrain import torch_internals
from guardtrain.ranks import store as module
from guardtrain.ranks.inbox import Inbox
from guardtrain.ranks.store import AgreementEnded, JobStore, read

needs_clone = pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="this torch cannot clone a store")
needs_list_keys = pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch cannot list keys")


@pytest.fixture
def jobs_store(monkeypatch):
    """The default store of a real process group, as under torchrun."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    server = dist.TCPStore("127.0.0.1", 0, 1, is_master=True, wait_for_workers=False)
    dist.init_process_group("gloo", store=server, rank=0, world_size=1)
    yield torch_internals.default_store()
    dist.destroy_process_group()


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
        with pytest.raises(AgreementEnded, match="did not answer"):
            store.ask(*request)
    thaw.set()
    assert not asked


def test_a_job_with_no_process_group_has_no_store():
    with pytest.raises(AgreementEnded, match="no process group"):
        read(JobStore(), "a")


def test_heartbeats_come_while_the_rank_is_busy(open_store, monkeypatch):
    heartbeats = threading.Semaphore(0)
    monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.001)
    store = open_store(SimpleNamespace(add=lambda key, count: count and heartbeats.release()))
    store.heartbeat = "alive"
    store.ask("add", "other", 0)
    assert all(heartbeats.acquire(timeout=600) for _ in range(3))


def test_each_item_goes_either_to_rank_0_or_back_to_its_sender(open_store):
    store = open_store()
    first, second = (Inbox(store, "run", rank) for rank in (0, 1))
    keys = [second.send({"text": f"line\n{each} \udcff"}) for each in range(3)]
    assert second.take_back(keys[1])
    assert first.take_all() == [{"text": f"line\n{each} \udcff"} for each in (0, 2)]
    assert not any(map(second.is_waiting, keys)) and not second.take_back(keys[0])
    assert first.take_all() == []


@needs_list_keys
def test_a_stop_deletes_the_addresses_of_all_groups_and_no_other_key(jobs_store):
    dist.new_group([0])
    dist.new_group([0], use_local_synchronization=True)
    assert len(jobs_store.list_keys()) >= 3
    users_keys = ["best_score", "cpu", "cpu/load", "trials//1"]
    for key in users_keys:
        jobs_store.set(key, "1")
    with contextlib.closing(JobStore()) as store:
        store.ask("set", "own", "1")
        store.prepare_restart()
    assert set(jobs_store.list_keys()) == {*users_keys, "guardtrain/own"}
    total = torch.ones(1)
    dist.all_reduce(total)  # the script may go on
    assert total.item() == 1


def test_a_stop_does_not_hang_on_a_frozen_store(open_store, monkeypatch):
    thaw = threading.Event()
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setattr(module, "_ANSWER_SECONDS", 0.01)
    store = open_store(SimpleNamespace(list_keys=thaw.wait))
    store.prepare_restart()
    thaw.set()
    with pytest.raises(AgreementEnded, match="did not answer"):
        read(store, "a")


@needs_clone
def test_a_thread_that_waits_for_a_key_does_not_shut_the_guard_out(jobs_store, monkeypatch):
    monkeypatch.setattr(module, "_ANSWER_SECONDS", 300)
    waiter = threading.Thread(target=jobs_store.wait, args=(["guardtrain/later"], timedelta(seconds=600)), daemon=True)
    waiter.start()
    with contextlib.closing(JobStore()) as store:
        assert [store.ask("add", "count", 1) for _ in range(200)] == list(range(1, 201))
        store.ask("set", "later", "1")
    waiter.join()


@needs_clone
def test_the_guard_has_one_connection_and_closes_it(jobs_store):
    def connections():
        sockets = psutil.Process().net_connections("tcp")
        return sum(bool(socket.raddr) and socket.raddr.port == port for socket in sockets)

    port = jobs_store.underlying_store.port
    before = connections()
    with contextlib.closing(JobStore()) as first, contextlib.closing(JobStore()) as second:
        assert [store.ask("add", "count", 1) for store in (first, second)] == [1, 2]
        assert connections() == before + 1
    assert connections() == before
