"""Attributing tensors to the modules, operators and lines that made them, for `trace` and `profile_lines`.

Both see each new storage through the dispatch mode in `storages`, and note its life in a `ledger`. Start at `tracing`,
which asks `origins` where each storage was made, or at `lines`, which follows the running line through `line_events`.
`publish` turns a trace into what `MemoryProfiler` logs.
"""
