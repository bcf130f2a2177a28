"""A rung's backend, wrapped so that a job can outlive its errors."""

from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.compiling.rungs import Rung

Failures = dict[str | None, str]  # the compiler's errors, by the part's name; None is the whole model


class Backend:
    """With `failures`, a graph that fails to compile runs as it is, and the error is noted there for `part`."""

    def __init__(self, rung: Rung, failures: Failures | None, part: str | None) -> None:
        self.rung, self.failures, self._part = rung, failures, part
        self.has_failed = False
        self._inner = rung.make_backend()
        self.compiler_name = self.__name__ = self._inner.compiler_name
        self.reset = self._inner.reset

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any], **kwargs: Any) -> Any:
        try:
            return self._inner(graph, inputs, **kwargs)
        except internals.DYNAMO_SIGNALS:
            raise
        except Exception as error:
            if self.failures is None:
                raise
            self.fail(error)
            return graph.forward

    def fail(self, error: Exception) -> None:
        self.has_failed = True
        if self.failures is not None:
            self.failures.setdefault(self._part, f"{type(error).__name__}: {error}")

    # Dynamo reuses code for an equal backend. Without that, each fit of a sweep would spend the recompile limit.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Backend):
            return False
        return self is other or (not self.has_failed and not other.has_failed and self._inner == other._inner)

    def __hash__(self) -> int:
        return hash(self.compiler_name)
