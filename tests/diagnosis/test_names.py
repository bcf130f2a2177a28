"""A card names a value as the user's code does, or says what Python's own name for it means."""

import functools

import pytest
import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.common.cards import ordinal
from guardtrain.compiling.compiled_model import CompiledModel
from guardtrain.compiling.rungs import EAGER, parse_rung
from guardtrain.diagnosis.advice import hops
from guardtrain.diagnosis.probes.recompiles import find_recompiles
from guardtrain.diagnosis.wrapped_calls import WrappedCalls
from guardtrain.policy.findings import Finding, HolderPath

SETTINGS = {"backend": "eager", "dynamic": False}
compiled = functools.partial(torch.compile, **SETTINGS)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Net(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, tokens, extra=None, *more):
        return self.bias + tokens.sum() + (extra["ids"].sum() if extra else 0) + sum(each.sum() for each in more)


class Decorated(Net):
    @passing_on
    def forward(self, images):
        return images * 2


def by_the_guard(module):
    CompiledModel(nn.Sequential(module), has_fallback=False).arrange(parse_rung(SETTINGS), {}, last=EAGER)
    return module


def scale(factor, values):
    return factor * values


def forcing_value(function, call, *, is_noted=True):
    calls = WrappedCalls()
    with internals.frames_shown_to(calls.note if is_noted else lambda code, variables: None):
        for length in range(2, 5):
            call(function, torch.ones(length, 1))
    return find_recompiles(calls).value


def alone(function, changing):
    function(changing)


ONE = torch.ones(1)


@pytest.mark.slow
@pytest.mark.usefixtures("as_the_first_fit")
@pytest.mark.parametrize(
    ("make", "call", "value"),
    [
        (lambda: compiled(Net()), alone, "tokens"),
        (lambda: compiled(nn.Linear(1, 1)), alone, "input in Linear.forward()"),
        (lambda: compiled(Decorated()), alone, "images in Decorated.forward()"),
        (lambda: compiled(functools.partial(scale, 2)), alone, "values in scale()"),
        (lambda: by_the_guard(Net()), alone, "tokens in Net.forward()"),
        (lambda: by_the_guard(Net()), lambda net, x: net(ONE, {"ids": x}), "extra['ids'] in Net.forward()"),
        (lambda: by_the_guard(Net()), lambda net, x: net(tokens=x), "tokens in Net.forward()"),
        (lambda: by_the_guard(Net()), lambda net, x: net(ONE, None, x), "the third argument of Net.forward()"),
    ],
)
def test_the_value_that_forces_recompiles_has_its_name_in_the_users_function(make, call, value):
    assert forcing_value(make(), call) == value


@pytest.mark.slow
@pytest.mark.usefixtures("as_the_first_fit")
def test_an_argument_is_counted_if_the_call_was_not_seen():
    assert forcing_value(by_the_guard(Net()), alone, is_noted=False) == "the first argument"


@pytest.mark.parametrize(
    ("path", "spelling", "meaning"),
    [
        ("train.args[1]", "args[1]", "args[1] is the second positional argument given to train"),
        ("model.thread._args[*]", None, "_args[*] is a positional argument given to model.thread"),
        ("model.log.__self__.rows", "self.log.__self__.rows", "__self__ is the object whose method is model.log"),
        ("lib.f.__defaults__.seen", None, "__defaults__.seen is the default value of seen in the function lib.f"),
        ("model.f.__closure__.notes", "notes", None),
        ("model.args[0]", "self.args[0]", None),
        ("model.args.history", None, None),
    ],
)
def test_only_the_hops_that_the_user_has_not_written_are_explained(path, spelling, meaning):
    finding = Finding("python_objects", 1.0, {"spelling": spelling}, path=HolderPath("model", (path,)))
    assert hops.explain(finding) == meaning


def test_ordinals():
    assert " ".join(map(ordinal, (1, 3, 4, 11, 21, 22, 113))) == "first third 4th 11th 21st 22nd 113th"
