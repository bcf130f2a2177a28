"""A job that fragments glibc's heap on every step, and prints the guard's account as JSON.

With an argument, it stops fragmenting at that step, and keeps tensors, more slowly, from there on.
"""

import ctypes
import json
import sys

import psutil

from guardtrain import MemoryGuard
from tests.training import MIB, Model, block, fit, kinds

STEPS = 400
BUFFER_BYTES = 100 * 1024  # under the least size that malloc maps by itself

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.realloc.restype = ctypes.c_void_p


class Fragmenter:
    """Fills a row of buffers, then shrinks each, which leaves holes that are just too small for another."""

    def __init__(self, last_step):
        self.last_step, self.resident = last_step, []

    def __call__(self, model, output):
        self.resident.append(psutil.Process().memory_info().rss / MIB)
        if model.global_step == 0:  # older, larger holes would be reused on every step, so they are plugged
            for _ in range(500):
                libc.malloc(BUFFER_BYTES)
        if model.global_step >= self.last_step:
            model.kept.append(block(0.5))
            return
        for buffer in [libc.malloc(BUFFER_BYTES) for _ in range(11)]:
            ctypes.memset(buffer, 1, BUFFER_BYTES)
            libc.realloc(ctypes.c_void_p(buffer), 16)


if __name__ == "__main__":
    guard, fragmenter = MemoryGuard(max_growth="24MiB"), Fragmenter(int(sys.argv[1]) if sys.argv[1:] else STEPS)
    fit(Model(fragmenter), guard, steps=STEPS)
    causes, late_mib = [each.cause for each in guard.diagnoses], fragmenter.resident[-1] - fragmenter.resident[-200]
    print(json.dumps({"kinds": kinds(guard), "causes": causes, "late_mib": late_mib}))
