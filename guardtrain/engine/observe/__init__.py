"""The first part of a step, which turns readings into an `Observation`. Start with `observer.py`."""
