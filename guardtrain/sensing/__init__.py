"""Readings of host and device memory, and of the limits on them. Sensors only read.

Start with `host.py` and `device.py`, which are the two sensors. `resources/` lists what can run out, `readers.py` keeps
the latest reading of each such resource, and `pacing.py` says what is read when.
"""
