"""Loaded by each Python that a test starts. Collections would be a third of its time to import torch and to exit."""

import atexit
import gc
import sys

gc.set_threshold(50_000, 10, 1000)


@atexit.register
def skip_last_collection():
    if "triton" not in sys.modules:  # it would print all that is left as its own leak
        gc.freeze()
