"""The readers of the log, which run in another process."""
