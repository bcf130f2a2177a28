"""A failed allocation on the device is explained by its size, and the advice mends it."""

import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from guardtrain import MemoryGuard
from tests.gpu.card import assert_same_values, needs_cuda, needs_stand_in
from tests.resume.position import jobs
from tests.training import MIB, Model, fit, kinds, make_batch, make_trainer

pytestmark = needs_cuda


def test_a_failed_allocation_leaves_a_snapshot(card):
    guard = MemoryGuard()
    with pytest.raises(torch.OutOfMemoryError):
        fit(
            Model(lambda model, _: model.global_step == 5 and card.block(2 * card.total / MIB)),
            guard,
            **card.options,
        )
    assert kinds(guard) == ["oom"] and torch.load(guard.events[0].checkpoint)["global_step"] == 5
    assert "cuda:0 memory ran out: one oversized batch" in guard.events[0].message
    assert "expandable_segments" not in guard.events[0].message
    (snapshot,) = Path("guardtrain").glob("oom-*.pickle")
    assert "segments" in pickle.loads(snapshot.read_bytes())


def test_fragmentation_is_told_from_an_oversized_batch(card):
    def splinter(model, output):
        if model.global_step == 5:
            eighth = card.total / MIB / 8
            whole = [card.block(eighth) for _ in range(7)]
            del whole
            pieces = [card.block(eighth / 2.1) for _ in range(14)]
            del pieces[::2]
            card.block(2 * eighth)

    guard = MemoryGuard()
    with pytest.raises(torch.OutOfMemoryError):
        fit(Model(splinter), guard, **card.options)
    assert "ran out: fragmentation" in guard.events[0].message


def test_a_resume_restores_the_devices_generator_and_a_batch_is_skipped():
    data = lambda: DataLoader(jobs.Samples(12), 2, shuffle=True, num_workers=1, pin_memory=True)  # noqa: E731
    whole = jobs.start(data, accelerator="cuda")
    resumed, guards = jobs.restarted(data, stops=[8], accelerator="cuda")
    assert len(guards) == 2
    model = Model(lambda model, _: model.batches_run == 3 and torch.empty(2**50, device="cuda"))
    fit(model, guard := MemoryGuard(on_oom="skip"), steps=5, accelerator="cuda")
    assert kinds(guard) == ["skip"]
    assert_same_values(resumed, whole)


def card_of_failure(model, batches, **options):
    guard = MemoryGuard(**options)
    with pytest.raises(torch.OutOfMemoryError):
        make_trainer(guard, accelerator="cuda", max_epochs=1).fit(model, DataLoader(batches, batch_size=None))
    return guard.events[-1].message


def test_a_small_leak_is_not_blamed_for_a_request_that_no_card_would_meet(card):
    def leaks_and_asks(model, output):
        model.kept.append(card.block(2 * card.total / MIB if model.global_step == 110 else 2))

    assert "one oversized batch" in card_of_failure(Model(leaks_and_asks), [make_batch(0)] * 120)


def test_a_leak_that_fills_the_card_in_its_first_steps_is_no_oversized_batch(card):
    model = Model(lambda model, _: model.kept.append(card.block(card.total / MIB / 4)))
    assert "ran out: a leak of" in card_of_failure(model, [make_batch(0)] * 9, on_limit="warn")


class Deep(Model):
    def __init__(self, width=1024):
        super().__init__()
        layers = (layer for _ in range(8) for layer in (nn.Linear(width, width), nn.GELU()))
        self.net = nn.Sequential(nn.Linear(16, width), *layers, nn.Linear(width, 16))


@pytest.mark.parametrize("times_too_large", [1.2, 3, 20])
def test_the_advised_batch_size_fits_and_is_not_far_too_small(card, times_too_large):
    fitting = 64
    length = int(card.total / (20 * 4 * 1024 * fitting))  # a row keeps 17 activations, and backward needs a few more

    def batches(size):
        return [torch.zeros(1, 1, 16).expand(size, length, 16)] * 3

    message = card_of_failure(Deep(), batches(int(times_too_large * fitting)))
    assert all(words in message for words in ("parameters", "activations", "The whole step needs about"))
    advised = int(re.search(r"to about (\d+)", message)[1])
    card.empty()
    make_trainer(accelerator="cuda", max_epochs=1).fit(Deep(), DataLoader(batches(advised), batch_size=None))
    assert advised > fitting / 3, message


def test_no_batch_size_is_advised_for_a_model_whose_optimizer_does_not_fit(card):
    torch.cuda.set_per_process_memory_fraction(400 * MIB / card.total)
    message = card_of_failure(Deep(width=2048), [make_batch(0)])
    assert "the model is too large" in message and "batch size" not in message


@needs_stand_in
def test_cudnns_failed_allocation_is_one_too(card):
    convolution = nn.Conv2d(3, 3, 3).cuda()

    def convolves(model, output):
        if model.global_step == 4:
            card.driver.card_fail_cudnn(4004)
        convolution(torch.zeros(2, 3, 8, 8, device="cuda"))

    with pytest.raises(RuntimeError, match="DEVICE_ALLOCATION_FAILED"):
        fit(Model(convolves), guard := MemoryGuard(), **card.options)
    assert kinds(guard) == ["oom"] and "cuda:0 memory ran out" in guard.events[0].message
    assert torch.load(guard.events[0].checkpoint)["global_step"] == 4


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_lack_of_memory_while_compiling_is_no_broken_backend(card, by_hand):
    def tunes(graph, inputs):
        card.block(2 * card.total / MIB if not tried else 1)
        return graph.forward

    def run(**options):
        model, guard = Model(lambda *_: tried.append(None)), MemoryGuard(**options, **({} if by_hand else rung))
        model.net = torch.compile(model.net, backend=tunes) if by_hand else model.net
        model.on_train_batch_end = lambda *_: tried.append(None)
        fit(model, guard, steps=4, **card.options)
        return guard

    tried, rung = [], {"compile": {"backend": tunes}}
    with pytest.raises(torch.OutOfMemoryError):
        run()
    guard = run(on_oom="skip")
    assert (kinds(guard), guard.rung) == (["skip"], "user" if by_hand else "tunes")
