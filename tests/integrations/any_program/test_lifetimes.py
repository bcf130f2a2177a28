"""A variable's value goes when it would without the guard, at each stage of each kind of diagnosis."""

import contextlib
import itertools
import weakref

import pytest
import torch
from torch import nn

from guardtrain import Guard
from tests.training import block, leak_natively

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit", "no_collector")]


class File:
    """Stands for a file that the program closes by dropping it."""


def in_a_list():
    kept = []
    return lambda: kept.append(block(0.5))


def in_an_iterator():
    return itertools.cycle(block(0.5) for _ in itertools.count()).__next__


def in_native_code():
    return lambda: leak_natively(0.5)


def in_a_graph():
    def leaks():
        weights = block(0.25, requires_grad=True).exp()
        weights.register_hook(lambda gradient: weights)

    return leaks


@pytest.mark.long
@pytest.mark.parametrize("make_leak", [in_a_list, in_an_iterator, in_native_code, in_a_graph])
@pytest.mark.parametrize("has_guard", [False, True], ids=["watched", "guarded"])
def test_what_is_dropped_or_returned_from_is_freed_at_once(run, make_leak, has_guard):
    def batches():
        for _ in range(3):
            shard = File()
            opened = weakref.ref(shard)
            yield
            del shard
            late.append(opened() is not None)

    def fold():
        log = File()
        reader = batches()
        for _ in reader:
            rows = File()
            opened = weakref.ref(rows)
            leak()
            optimizer.step()
            if has_guard:
                guard.step()
            del rows
            late.append(opened() is not None)
        return weakref.ref(log)

    late = []
    leak = make_leak()
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    run.start()
    with Guard(model, max_growth="12MiB") if has_guard else contextlib.nullcontext() as guard:
        for _ in range(50):
            late.append(fold()() is not None)
    assert guard.diagnoses if has_guard else run.end()["events"]
    assert not any(late)
