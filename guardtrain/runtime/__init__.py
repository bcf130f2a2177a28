"""The edges of a guarded run: what it reads, whom it tells, and the other ranks."""
