"""The decisions about limits: when to save a safety checkpoint, and when to stop.

A save harms nothing, so a suspicion is enough: start with safety.py, which takes its dangers from risk.py. A stop has
to be sure: start with limits.py, which asks stop.py. validation.py serves both within a validation run, and
out_of_memory.py finds the culprit when an allocation fails anyway.
"""
