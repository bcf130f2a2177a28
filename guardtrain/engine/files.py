"""Writing what goes with an event into the run's folder."""

import posixpath

import fsspec

from guardtrain.engine.training_loop import TrainingLoop


def write_for_step(loop: TrainingLoop, step: int, name: str, content: bytes) -> str:
    """The step and the rank go before the name's suffix. Returns the path."""
    stem, suffix = posixpath.splitext(name)
    path = posixpath.join(loop.checkpoints.folder, f"{stem}-step={step:08d}-rank={loop.rank}{suffix}")
    system, inner = fsspec.core.url_to_fs(path)
    system.makedirs(posixpath.dirname(inner), exist_ok=True)
    system.pipe_file(inner, content)
    return path
