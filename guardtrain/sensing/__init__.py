"""Readings of host and device memory. Sensors only read."""
