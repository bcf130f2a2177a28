"""`AutoCompile`, the callback that only compiles."""

from collections.abc import Sequence

from guardtrain.compiling.rungs import RungSpec, build_ladder
from guardtrain.engine.options import Options
from guardtrain.integrations.lightning.hooks import StatefulCallback


class AutoCompile(StatefulCallback):
    """Compiles the model, and steps down the ladder when a rung fails to compile. It does not watch memory.

    Args:
        compile, fallback: As in `MemoryGuard`.

    Raises:
        ValueError: If a rung is not valid; or, as a run starts, if the model is compiled already.

    Example::

        trainer = L.Trainer(callbacks=[AutoCompile(compile="reduce-overhead")])
    """

    def __init__(
        self, *, compile: bool | RungSpec | None = True, fallback: RungSpec | Sequence[RungSpec] | None = None
    ) -> None:
        rungs = build_ladder(compile, fallback)
        super().__init__(Options(rungs=rungs, tracks=False, tries_smallest_cure=fallback is None))
