"""Find, explain and survive memory leaks in PyTorch Lightning training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from guardtrain.callbacks.auto_compile import AutoCompile
    from guardtrain.callbacks.memory_guard import MemoryGuard
    from guardtrain.callbacks.memory_monitor import MemoryMonitor
    from guardtrain.callbacks.memory_profiler import MemoryProfiler
    from guardtrain.events import Diagnosis, Event, MemoryLimitReached
    from guardtrain.integrations.latest import latest_checkpoint
    from guardtrain.integrations.plain import Guard
    from guardtrain.profiling.lines import profile_lines
    from guardtrain.profiling.tracing import trace

__version__ = "0.3.0"
__all__ = [
    "AutoCompile",
    "Diagnosis",
    "Event",
    "Guard",
    "MemoryGuard",
    "MemoryLimitReached",
    "MemoryMonitor",
    "MemoryProfiler",
    "latest_checkpoint",
    "profile_lines",
    "trace",
]

# Loaded on first use, so that `guardtrain report` and `guardtrain doctor` start without torch.
_HOMES = {
    "AutoCompile": "callbacks.auto_compile",
    "Diagnosis": "events",
    "Event": "events",
    "Guard": "integrations.plain",
    "MemoryGuard": "callbacks.memory_guard",
    "MemoryLimitReached": "events",
    "MemoryMonitor": "callbacks.memory_monitor",
    "MemoryProfiler": "callbacks.memory_profiler",
    "latest_checkpoint": "integrations.latest",
    "profile_lines": "profiling.lines",
    "trace": "profiling.tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'guardtrain' has no attribute {name!r}")
    home = import_module(f"guardtrain.{_HOMES[name]}")
    if _HOMES[name].startswith("callbacks."):
        import_module("guardtrain.integrations.lightning.base").join_loaded_namespaces()
    return getattr(home, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
