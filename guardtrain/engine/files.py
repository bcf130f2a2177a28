"""Writing what goes with an event into the run's folder."""

import posixpath

import fsspec

from guardtrain.engine.training_loop import Run


def write_for_step(run: Run, step: int, name: str, content: bytes) -> str:
    """The step and the rank go before the name's suffix. Returns the path."""
    stem, suffix = posixpath.splitext(name)
    path = posixpath.join(run.checkpoints.folder, f"{stem}-step={step:08d}-rank={run.rank}{suffix}")
    system, inner = fsspec.core.url_to_fs(path)
    system.makedirs(posixpath.dirname(inner), exist_ok=True)
    system.pipe_file(inner, content)
    return path
