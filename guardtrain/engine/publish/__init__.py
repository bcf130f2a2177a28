"""The last part of a step, which keeps the results and the log up to date. Start with `publisher.py`."""
