"""Generators' states survive a checkpoint, whatever has been drawn."""

import json
import random
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from guardtrain.position.generators import Generators, decode, encode

OWN = SimpleNamespace(a=np.random.default_rng(1), b=np.random.RandomState(2), c=random.Random(3), d=torch.Generator())
DRAWS = [
    *(np.random.rand, np.random.randn, random.random, lambda: random.gauss(0, 1), lambda: torch.randn(()).item()),
    *(OWN.a.random, OWN.b.randn, OWN.c.random, lambda: torch.rand((), generator=OWN.d).item()),
]


@given(st.lists(st.sampled_from(DRAWS), max_size=12))
def test_the_same_numbers_follow(earlier):
    generators = Generators({"loader": SimpleNamespace(sampler=OWN)})
    for draw in earlier:
        generators.read()
        draw()
    stored, expected = json.dumps(encode(generators.read())), [draw() for draw in DRAWS]
    generators.write(decode(json.loads(stored)))
    assert [draw() for draw in DRAWS] == expected
