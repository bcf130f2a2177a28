"""Things that a batch may hold, and that are hard to look into."""

import warnings
from collections import UserDict
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import torch


class Touched(BaseException):
    """The guard has run the user's code. It is no `Exception`, so that nothing hides it."""


def refuse(*args, **kwargs):
    raise Touched


def untouchable(base, *contents):
    methods = ("__len__", "__iter__", "__getitem__", "__repr__", "__eq__", "keys", "values", "items")
    return type("Untouchable", (base,), dict.fromkeys(methods, refuse))(*contents)


class Lazy:
    __class__ = property(refuse)
    __getattr__ = refuse


class Intercepting(torch.Tensor):
    __torch_function__ = classmethod(refuse)
    shape = property(refuse)


class OwnNumber(np.float64):
    item = refuse


def cyclic(container):
    container[0] = container
    return container


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def of_every_dtype():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    plain = sorted((dtype for dtype in dtypes if not str(dtype).startswith("torch.q")), key=str)
    return [torch.zeros(16, dtype=torch.uint8).view(dtype) for dtype in plain]


_MAKERS = {
    "every dtype": of_every_dtype,
    "sparse": lambda: [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "meta": lambda: torch.ones(3, device="meta"),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "conjugate": lambda: torch.ones(3, dtype=torch.cfloat).conj(),
    "freed": freed,
    "uninitialized": torch.nn.UninitializedParameter,
    "tensor subclass": lambda: torch.ones(3).as_subclass(Intercepting),
    "long integers": lambda: [1 << 16384, -(1 << 16384), range(1 << 16384)],
    "surrogates": lambda: ["\udcff", np.array(["\ud800"]), {"\udcff": 1}],
    "no code point": lambda: np.array([2**32 - 1], dtype=np.uint32).view("U1"),
    "number subclass": lambda: OwnNumber(1),
    "cycles": lambda: [cyclic([0]), cyclic({}), cyclic(UserDict())],
    "untouchable": lambda: [untouchable(object), untouchable(Mapping), untouchable(UserDict)],
    "untouchable containers": lambda: [untouchable(list, [1]), untouchable(tuple, [1]), untouchable(dict, {1: 1})],
    "lazy": Lazy,
    "mapping with no attributes": lambda: MappingProxyType({1: 1}),
}
ODD_NAMES = list(_MAKERS)


def odd_value(name):
    """It is made anew for each test, or every other test's census would find it in this module."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _MAKERS[name]()
