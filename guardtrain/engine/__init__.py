"""The engine, which takes a guarded run through each step: read, decide, act, agree and publish.

Start with `session.py`, which is all that an integration calls, and `training_loop.py`, which is what it has to give.
`observe/` reads, `decisions.py` has the controller decide and then acts, and `publish/` keeps the results and the log.
"""
