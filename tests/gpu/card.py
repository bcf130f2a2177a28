"""The CUDA device of the `gpu` tests, which is a real card or the stand-in."""

import ctypes
import gc
import os

import pytest
import torch

from tests.training import MIB, Model, assert_same_weights, fit

IS_STAND_IN = bool(os.environ.get("STAND_IN_CARD"))
needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
needs_stand_in = pytest.mark.skipif(not IS_STAND_IN, reason="needs the controls of the stand-in card")


def assert_same_values(one, other, tolerance=0.0):
    """Call it last, since on the stand-in it skips the test."""
    if IS_STAND_IN:
        pytest.skip("the stand-in card computes nothing, so weights cannot be compared")
    assert_same_weights(one, other, tolerance)


class Card:
    def __init__(self):
        self.options = {"accelerator": "cuda"}
        self.driver, self._taken, self._graphs = ctypes.CDLL("libcuda.so.1"), [], []
        fit(Model(), steps=1, **self.options)  # starts the context, and cuBLAS
        self.empty()
        self.total = torch.cuda.mem_get_info()[1]

    def empty(self):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def block(self, mib):
        return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")

    def fill(self, share, cached=False):
        missing = torch.cuda.mem_get_info()[0] - (1 - share) * self.total
        if not cached:
            return self.block(missing / MIB)
        # A block for another stream cannot reuse the cache, so each call adds to `reserved`.
        with torch.cuda.stream(torch.cuda.Stream()):
            self.block(max(1, missing / MIB))
        return None

    def record_graph(self, mib):
        self._graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(self._graphs[-1]):
            self.block(mib).zero_()

    def take_from_driver(self, mib):
        self._taken.append(ctypes.c_uint64())
        assert self.driver.cuMemAlloc_v2(ctypes.byref(self._taken[-1]), ctypes.c_size_t(mib * MIB)) == 0

    def close(self):
        self._graphs.clear()
        for address in self._taken:
            self.driver.cuMemFree_v2(address)
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.memory._record_memory_history(None)
        if IS_STAND_IN:
            self.driver.card_set_others(ctypes.c_size_t(0))
