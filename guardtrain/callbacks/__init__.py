"""The public callbacks. Each only checks its options.

`MemoryGuard` does all that `MemoryMonitor` and `AutoCompile` do, and more. Their hooks are in
`guardtrain.integrations.lightning.hooks`. `MemoryProfiler` stands alone.
"""
