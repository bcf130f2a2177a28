"""Digests keep their values, tell batches apart, and never fail."""

from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.resume.position.digests import batch_digest, differ, digest, digest_of_sample, sample_batch
from tests.resume.position.odd_values import ODD_NAMES, odd_value

Pair = namedtuple("Pair", ["first", "second"])

# As 27ec0d5 computed them. Users' checkpoints have such digests.
STORED = [
    (torch.arange(1000.0).view(10, 100), "7db19663d4b5"),
    ([torch.arange(6), {"label": np.arange(300), "name": "caf\xe9 \udcff"}], "00b03259ee8b"),
    (list(range(1000)), "edc2b20462f2"),
    ({str(key): key / 2 for key in range(200)}, "431906e7b804"),
    ((b"x" * 300, True, range(3), np.float32(0.5), None, [[[[1]]]]), "57fa9fc6d34f"),
    ([[list(range(20))] * 20], "2d3cf6f8a9a5"),
    ([torch.ones(2, dtype=torch.cfloat), torch.eye(2).t(), torch.empty(0), 10**4299], "a7e86c7ffba2"),
    ([UserDict(ids=torch.arange(4)), OrderedDict(a=1), 7], "589ffd3acf52"),
]
CONTAINERS = [
    lambda inner: [inner],
    lambda inner: {"key": inner},
    lambda inner: UserDict(key=inner),
    lambda inner: OrderedDict(key=inner),
    lambda inner: Pair(None, inner),
]


def within(containers, value):
    for container in containers:
        value = container(value)
    return value


@pytest.mark.parametrize(("value", "stored"), STORED, ids=[stored for _, stored in STORED])
def test_a_stored_digest_still_fits(value, stored):
    assert digest(value) == stored
    assert not differ(batch_digest(value), stored)
    assert differ(batch_digest([1, value]), stored)


@given(st.lists(st.sampled_from(CONTAINERS), max_size=3), st.integers(0, 2), st.integers(0, 2))
def test_batches_differ_if_their_tensors_do(containers, one, other):
    digests = [batch_digest(within(containers, torch.full((4,), number))) for number in (one, other)]
    assert differ(*digests) == (one != other)


@pytest.mark.parametrize("name", ODD_NAMES)
@pytest.mark.parametrize("container", [list, UserDict])
def test_what_cannot_be_read_does_not_hide_the_rest(name, container):
    def batch(number):
        return [odd_value(name), number] if container is list else UserDict(odd=odd_value(name), number=number)

    assert batch_digest(batch(1)) == batch_digest(batch(1))
    assert differ(batch_digest(batch(1)), batch_digest(batch(2)))


@given(st.integers(0, 1000), st.integers(0, 3), st.booleans())
def test_a_tensor_is_sampled_as_an_array_is(length, offset, requires_grad):
    tensor = torch.arange(2.0 * length + offset, requires_grad=requires_grad)[offset:].view(length, 2)
    assert digest(tensor) == digest(tensor.detach().numpy())


def test_a_sample_does_not_change_with_its_batch():
    batch = [torch.arange(4), UserDict(ids=torch.arange(4))]
    sample, expected = sample_batch(batch), batch_digest(batch)
    batch[0].zero_()
    batch[1].clear()
    assert digest_of_sample(sample) == expected


def test_integers_that_are_too_long_to_print_are_told_apart():
    assert digest(1 << 16384) != digest((1 << 16384) + 1)
