"""The parts of one guarded run, which `guard.py` calls in order."""
