"""A job that fragments glibc's heap, or keeps tensors, in turns. It prints the guard's account as JSON."""

import ctypes
import json
import sys
from collections import deque

import psutil

from guardtrain import MemoryGuard
from tests.training import MIB, Model, fit, keep_a_block, kinds

BUFFER_BYTES = 100 * 1024  # under the least size that malloc maps by itself
TURN = 150

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.realloc.restype = ctypes.c_void_p


def fragment(buffers):
    """Fill a row of buffers, then shrink each, which leaves holes that are just too small for another."""
    for buffer in [libc.malloc(BUFFER_BYTES) for _ in range(buffers)]:
        ctypes.memset(buffer, 1, BUFFER_BYTES)
        libc.realloc(ctypes.c_void_p(buffer), 16)


def always(model, output):
    fragment(11)


def before_a_leak(model, output):
    if model.global_step < TURN:
        fragment(11)
    else:
        keep_a_block(model, output)


def after_a_buffer_fills(model, output):
    if model.global_step == 0:
        model.kept = deque(maxlen=TURN)
    if model.global_step < TURN:
        keep_a_block(model, output)
    else:
        fragment(6)


def main(grow):
    resident = []

    def each_step(model, output):
        resident.append(psutil.Process().memory_info().rss / MIB)
        if model.global_step == 0:  # older, larger holes would be reused on every step, so they are plugged
            for _ in range(500):
                libc.malloc(BUFFER_BYTES)
        grow(model, output)

    guard = MemoryGuard(max_growth="24MiB")
    fit(Model(each_step), guard, steps=400)
    causes = [each.cause for each in guard.diagnoses]
    print(json.dumps({"kinds": kinds(guard), "causes": causes, "late_mib": resident[-1] - resident[-200]}))


if __name__ == "__main__":
    main(globals()[sys.argv[1]])
