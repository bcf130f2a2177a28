"""A backend that leaks 256 KiB a call, for `guardtrain compare` to pick out:

guardtrain compare examples/compare_leaky_backend.py:build --rungs eager,aot_eager,leaky
"""

import ctypes

import torch
from torch import nn
from torch._dynamo import register_backend

LEAK_BYTES = 256 * 1024
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


@register_backend
def leaky(graph, example_inputs):
    def run(*args):
        ctypes.memset(libc.malloc(LEAK_BYTES), 1, LEAK_BYTES)
        return graph(*args)

    return run


def build():
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)), torch.randn(32, 64)
