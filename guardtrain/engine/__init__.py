"""The engine, which takes a guarded run through each step: read, decide, act, agree and publish."""
