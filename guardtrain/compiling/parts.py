"""What the guard's own compiling and the user's have in common: a model's parts, and the backends that they get."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.compiling.rungs import EAGER, Rung

# An observer gets a part's name and its arguments as the part is called. What it returns gets the part's result.
PartObserver = Callable[[str, Any], Callable[[Any], object]]
Failures = dict[str | None, str]  # the compiler's errors, by the part's name; None is the whole model


class Parts:
    """The submodules of a model that can each have a rung of their own. A subclass puts the rungs on them.

    Attributes:
        names: The parts' names, as in ``named_modules()``.
        failures: The errors of compiling since the last `arrange`.
        observers: What sees each call of a part just now.
    """

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self.failures: Failures = {}
        self.observers: list[PartObserver] = []
        self._last = EAGER

    def arrange(self, whole: Rung, lower: dict[str, Rung], *, last: Rung) -> None:
        """Put the parts in `lower` on their own rungs, and all else on `whole`.

        Args:
            last: The ladder's lowest rung. There is nowhere to go from there, so its errors are raised.
        """
        self._last = last
        self.failures.clear()

    def remove(self) -> None:
        """Leave the model as it was before the first `arrange`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def observed_by(self, observer: PartObserver) -> Iterator[None]:
        """Show the observer each call of a part within the context."""
        self.observers.append(observer)
        try:
            yield
        finally:
            self.observers.remove(observer)

    def run(self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a part in sight of the observers."""
        endings = [observer(name, (args, kwargs)) for observer in self.observers]
        result = call(*args, **kwargs)
        for end in reversed(endings):
            end(result)
        return result

    def make_backend(self, rung: Rung, part: str | None) -> "Backend":
        """Return the backend for one part, or with None for the whole model."""
        failures = None if rung == self._last else self.failures
        return Backend(rung, failures, part)


class Backend:
    """A rung's backend, wrapped so that a job can outlive its errors.

    Args:
        failures: Where an error is noted for `part`, while the graph runs uncompiled. With None, errors are raised.
    """

    def __init__(self, rung: Rung, failures: Failures | None, part: str | None) -> None:
        self.rung = rung
        self.failures = failures
        self.has_failed = False
        self._part = part
        self._inner = rung.make_backend()
        # Dynamo looks for these three on a backend.
        self.compiler_name = self._inner.compiler_name
        self.__name__ = self._inner.compiler_name
        self.reset = self._inner.reset

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any], **kwargs: Any) -> Any:
        try:
            return self._inner(graph, inputs, **kwargs)
        except internals.DYNAMO_SIGNALS:
            raise
        except Exception as error:
            if self.failures is None or internals.tells_of_full_device(error):
                raise
            self.fail(error)
            return graph.forward

    def fail(self, error: Exception) -> None:
        """Note that compiling has failed. Only a part's first error is kept."""
        self.has_failed = True
        if self.failures is not None:
            self.failures.setdefault(self._part, f"{type(error).__name__}: {error}")

    # Dynamo reuses code for an equal backend. Without that, each fit of a sweep would spend the recompile limit.
    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Backend) or self.has_failed or other.has_failed:
            return False
        return bool(self._inner == other._inner)

    def __hash__(self) -> int:
        return hash(self.compiler_name)


def uses_flex_attention(model: nn.Module) -> bool:
    """Tell whether the model seems to call flex_attention, whose eager form builds the whole attention matrix."""
    for home in {type(module).__module__ for module in model.modules()}:
        if "flex_attention" in getattr(sys.modules.get(home), "__dict__", ()):
            return True
    for module in model.modules():  # Hugging Face models name it in their config
        settings = getattr(vars(module).get("config"), "__dict__", {})
        if any(type(value) is str and value == "flex_attention" for value in settings.values()):
            return True
    return False
