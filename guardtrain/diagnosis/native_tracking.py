"""Evidence on memory that no Python object holds: the phase that it grows in and, with memray, the line."""

import contextlib
import importlib.util
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from guardtrain import thresholds
from guardtrain.user_code import format_location, is_user_file


class PhaseMeter:
    """Charges each change in `level` to the phase of the step that it happened in.

    Args:
        heap_chunks: What one reading of `level` walks. On a heap too fragmented to ask so often, it gives up.
    """

    def __init__(self, level: Callable[[], float], heap_chunks: int) -> None:
        self._level = level
        self._phase = "callbacks"
        self._last = level()
        self._steps: list[dict[str, float]] = [{}]
        self._readings_left = min(thresholds.PHASE_READINGS, thresholds.PHASE_HEAP_CHUNKS // max(1, heap_chunks))

    def enter(self, phase: str) -> None:
        self._readings_left -= 1
        if self._readings_left >= 0:
            level, step = self._level(), self._steps[-1]
            step[self._phase] = step.get(self._phase, 0.0) + level - self._last
            self._phase, self._last = phase, level

    def end_step(self) -> None:
        self.enter(self._phase)
        self._steps.append({})

    def gains(self) -> dict[str, float]:
        """The usual gain a step in each phase. The first step is left out: it frees tensors that bear no tag."""
        steps = self._steps[1:-1] if self._readings_left >= 0 else []
        gains = {name: statistics.median(step.get(name, 0.0) for step in steps) for each in steps for name in each}
        # Forward builds the graph's nodes, and later phases free them.
        freed = sum(gain for name, gain in gains.items() if gain < 0 and name != "forward")
        return {name: gain + freed if name == "forward" else max(0.0, gain) for name, gain in gains.items()}


def has_memray() -> bool:
    return importlib.util.find_spec("memray") is not None


class AllocationTracker:
    """Records native allocations with memray, until `finish` or `close`."""

    def __init__(self, waiting_lines: set[tuple[str, int]]) -> None:
        import memray

        self._waiting_lines = waiting_lines
        self._folder = tempfile.TemporaryDirectory(prefix="guardtrain-")
        self._path = Path(self._folder.name, "allocations.bin")
        self._tracking = contextlib.ExitStack()
        with contextlib.suppress(RuntimeError):  # the user is running memray already
            aggregated = memray.FileFormat.AGGREGATED_ALLOCATIONS
            self._tracking.enter_context(memray.Tracker(self._path, file_format=aggregated))

    def finish(self, at_least: float) -> str | None:
        """The user's line whose allocations were not freed, if they come to `at_least` bytes."""
        import memray

        self._tracking.close()
        if not self._path.exists() or not self._path.stat().st_size:
            return None
        lines: Counter[str] = Counter()
        with contextlib.closing(memray.FileReader(self._path)) as reader:
            for record in reader.get_leaked_allocation_records(merge_threads=True):
                for function, filename, line in record.stack_trace():
                    if (filename, line) in self._waiting_lines:
                        break
                    if is_user_file(filename):
                        lines[format_location(filename, line, function)] += record.size
                        break
        return next((line for line, size in lines.most_common(1) if size >= at_least), None)

    def close(self) -> None:
        self._tracking.close()
        self._folder.cleanup()
