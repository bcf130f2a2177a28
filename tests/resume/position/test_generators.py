"""Generators' states survive a checkpoint, whatever has been drawn."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, StackDataset, Subset

from guardtrain.resume.position.generators import Generators, decode, encode
from tests.resume.position.mixtures import Augmented, AugmentedStream

OWN = SimpleNamespace(a=np.random.default_rng(1), b=np.random.RandomState(2), c=random.Random(3), d=torch.Generator())
DRAWS = [
    *(np.random.rand, np.random.randn, random.random, lambda: random.gauss(0, 1), lambda: torch.randn(()).item()),
    *(OWN.a.random, OWN.b.randn, OWN.c.random, lambda: torch.rand((), generator=OWN.d).item()),
]


@pytest.mark.slow
@given(st.lists(st.sampled_from(DRAWS), max_size=12))
def test_the_same_numbers_follow(earlier):
    generators = Generators({"loader": SimpleNamespace(sampler=OWN)})
    for draw in earlier:
        generators.read()
        draw()
    stored, expected = json.dumps(encode(generators.read())), [draw() for draw in DRAWS]
    generators.write(decode(json.loads(stored)))
    assert [draw() for draw in DRAWS] == expected


def read_afresh():
    return encode(Generators({"loader": SimpleNamespace(sampler=OWN)}).read())


@pytest.mark.long
@given(st.lists(st.sampled_from([*DRAWS, "go back"]), max_size=12))
def test_a_cheap_reading_is_the_state_of_its_moment_whatever_comes_before_or_after(acts):
    generators = Generators({"loader": SimpleNamespace(sampler=OWN)})
    readings = [(generators.read_later(), read_afresh())]
    for act in acts:
        if act == "go back":
            generators.write(decode(readings[max(0, len(readings) - 2)][1]))
        else:
            act()
        readings.append((generators.read_later(), read_afresh()))
    assert [encode(read()) for read, _ in readings] == [truth for _, truth in readings]


@pytest.mark.parametrize("draw", [np.random.randn, lambda: random.gauss(0, 1), lambda: torch.randn(()).item()])
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_spare_normal_number_that_was_put_back_is_seen(draw, earlier):
    generators = Generators({})
    for _ in range(earlier):
        draw()
    with generators.kept():
        expected = draw()
        generators.read()
    states = generators.read()
    draw()
    generators.write(states)
    assert draw() == expected


def test_another_bit_generator_for_numpy_is_followed():
    generators, usual = Generators({}), np.random.get_bit_generator()
    generators.read()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        for _ in range(2):
            np.random.rand()
            assert generators.read()["numpy"] == np.random.get_state(legacy=False)
    finally:
        np.random.set_bit_generator(usual)


class CudaGenerator:
    """This stands in for CUDA's, after any write to which cuDNN seeds the dropout of an LSTM or a GRU anew."""

    def __init__(self):
        self.offset = 0
        self.resets_rnn_dropout = False

    def get_rng_state(self, device):
        return torch.tensor([self.offset], dtype=torch.uint8)

    def set_rng_state(self, state, device):
        self.offset = state.item()
        self.resets_rnn_dropout = True


@pytest.fixture
def cuda_generator(monkeypatch):
    generator = CudaGenerator()
    monkeypatch.setattr(torch.cuda, "get_rng_state", generator.get_rng_state)
    monkeypatch.setattr(torch.cuda, "set_rng_state", generator.set_rng_state)
    return generator


def test_cudnns_dropout_is_left_alone_while_only_the_host_draws(cuda_generator):
    with Generators({}, torch.device("cuda")).kept():
        drawn = torch.rand(())
    assert torch.rand(()) == drawn
    assert not cuda_generator.resets_rnn_dropout


def test_what_the_device_has_drawn_is_undone(cuda_generator):
    with Generators({}, torch.device("cuda")).kept():
        cuda_generator.offset += 4
    assert cuda_generator.offset == 0


class Holder(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 6


WRAPPERS = [
    lambda inner: ConcatDataset([range(3), inner]),
    lambda inner: Subset(inner, [0]),
    lambda inner: StackDataset(image=inner),
    lambda inner: Holder(base=inner),
    lambda inner: Holder(sources=(Holder(), inner)),
]


def own_names(**owners):
    return sorted(Generators(owners).read().keys() - {"python", "numpy", "torch", "entropy"})


@given(st.lists(st.sampled_from(WRAPPERS), max_size=8))
def test_a_members_generator_is_found_however_it_is_wrapped(wrappers):
    member = dataset = Augmented(0)
    for wrapper in wrappers:
        dataset = wrapper(dataset)
    with Generators({"loader": DataLoader(dataset)}).kept():
        drawn = member.rng.rand()
    assert member.rng.rand() == drawn


def test_a_shared_generator_is_read_once_under_the_name_that_earlier_checkpoints_have():
    inner = Holder(rng=random.Random(0))
    outer = Holder(base=inner, datasets=[Holder(rng=inner.rng)], dataset=Subset(inner, [0]))
    inner.parent = outer
    assert own_names(loader=DataLoader(outer)) == ["loader.dataset.dataset.dataset.rng"]


def test_composed_transforms_are_entered_and_samples_are_not():
    samples = [SimpleNamespace(seed=1)]
    composed = SimpleNamespace(transforms=[abs, SimpleNamespace(rng=random.Random(0))])
    dataset = Holder(dataset=samples, samples=samples, transform=composed)
    assert own_names(data=dataset) == ["data.transform.transforms.1.rng"]


def test_members_that_come_from_an_iterator_are_not_used_up():
    chain = ChainDataset(AugmentedStream(first) for first in (0, 6))
    assert own_names(data=chain) == []
    assert len(list(iter(chain))) == 12
