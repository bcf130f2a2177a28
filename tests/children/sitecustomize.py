"""Loaded by each Python that a test starts. Collections would be a third of its time to import torch and to exit."""

import atexit
import gc

gc.set_threshold(50_000, 10, 1000)
atexit.register(gc.freeze)
