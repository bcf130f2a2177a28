"""Tracing the user's lines for a few steps, to see on which of them something changes.

Start at `tracer`. It calls each *lookout* after every line, and the lookout checks its one thing: `stores` a holder's
size, `makers` what has no holder, and `callees` the library that a line calls.
"""
