"""Putting compiled code on a model, and taking it off, without touching its keys, pickles or copies."""

import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.compiling.rungs import Rung


class Backend:
    """A rung's backend. If `survive` is set, a graph that fails to compile runs as it is, and `error` says why."""

    def __init__(self, rung: Rung, *, survive: bool) -> None:
        self.rung = rung
        self.survive = survive
        self.error: str | None = None
        self._inner = rung.make_backend()
        self.compiler_name = self.__name__ = self._inner.compiler_name
        self.reset = self._inner.reset

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any], **kwargs: Any) -> Any:
        try:
            return self._inner(graph, inputs, **kwargs)
        except internals.DYNAMO_SIGNALS:
            raise
        except Exception as error:
            if not self.survive:
                raise
            self.fail(error)
            return graph.forward

    def fail(self, error: Exception) -> None:
        self.error = self.error or f"{type(error).__name__}: {error}"

    # Dynamo reuses code for an equal backend. Without that, each fit of a sweep would spend the recompile limit.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Backend):
            return False
        return self is other or (self.error is None and other.error is None and self._inner == other._inner)

    def __hash__(self) -> int:
        return hash(self.compiler_name)


class Override:
    """Stands in for a module's method on one instance. Pickles and deep copies get the plain method."""

    def __init__(self, module: nn.Module, name: str, call: Callable[..., Any]) -> None:
        self._module, self._name, self._call = module, name, call
        self._shadowed = vars(module).get(name)
        self.__wrapped__ = getattr(module, name)
        vars(module)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shadowed is not None and not inspect.ismethod(self._shadowed):
            return next, (iter([self._shadowed]),)
        return getattr, (self._module, self._name)

    def remove(self) -> None:
        attributes = vars(self._module)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._shadowed is not None:
                attributes[self._name] = self._shadowed


class CompiledModel:
    """Compiles whichever module the user's step calls from outside any other, on its first call.

    Each gets one graph and a recompile budget of its own. The step itself stays eager, since it would recompile on
    `global_step` and on metrics.
    """

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self.backend = backend
        self.inside = False
        self.was_called = False
        self._parts: list[tuple[nn.Module, _Part]] = []
        for module in _compilable(model):
            part = _Part(self, internals.plain_call(module))
            vars(module)[internals.COMPILED_CALL] = part
            self._parts.append((module, part))
        self._forward = _Part(self, model.forward)
        self._override = Override(model, "forward", self._forward) if _has_own_forward(model) else None

    def remove(self) -> None:
        for module, part in self._parts:
            if vars(module).get(internals.COMPILED_CALL) is part:
                del vars(module)[internals.COMPILED_CALL]
            part.forget()
        self._forward.forget()
        if self._override is not None:
            self._override.remove()
        # Break the cycles, so that the model is freed without waiting for a collection.
        del self._parts, self._forward, self._override


def _trampoline(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs)


class _Part:
    def __init__(self, owner: CompiledModel, plain: Callable[..., Any]) -> None:
        self._owner, self._plain = owner, plain
        self._code: types.CodeType | None = None
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._plain(*args, **kwargs)
        owner = self._owner
        backend = owner.backend
        if owner.inside or backend.error or internals.is_being_traced():
            return self._plain(*args, **kwargs)
        if self._compiled is None:
            if internals.in_backward():  # a recomputation has to match its forward, which ran inside another part
                return self._plain(*args, **kwargs)
            self._compiled = self._compile()
        owner.inside = owner.was_called = True
        try:
            try:
                return self._compiled(self._plain, *args, **kwargs)
            except internals.TRACING_ERRORS as error:
                # Only under fullgraph is it certain that nothing has run yet.
                if not (backend.survive and backend.rung.keywords.get("fullgraph")):
                    raise
                backend.fail(error)
            return self._plain(*args, **kwargs)
        finally:
            owner.inside = False

    def forget(self) -> None:
        if self._code is not None:
            internals.forget_compiled(self._code)

    def _compile(self) -> Callable[..., Any]:
        # Dynamo keeps its cache on the code object, and its memory of shapes under the code's name.
        self._code = _trampoline.__code__.replace(co_name=f"part_{next(_serials)}")
        function = types.FunctionType(self._code, {"__name__": __name__, "__builtins__": __builtins__})
        backend = self._owner.backend
        compiled: Callable[..., Any] = torch.compile(function, backend=backend, **backend.rung.keywords)
        return compiled


_serials = iter(range(sys.maxsize))
internals.never_compile_frame(_Part.__call__.__code__)
internals.never_compile_frame(Override.__call__.__code__)


def _has_own_forward(model: nn.Module) -> bool:
    home = getattr(type(model).forward, "__qualname__", "")
    return home not in ("LightningModule.forward", "_forward_unimplemented")


def _compilable(parent: nn.Module, seen: set[int] | None = None) -> Iterator[nn.Module]:
    """The descendants that have parameters, without metrics, whose state would make them recompile."""
    seen = set() if seen is None else seen
    metrics = sys.modules.get("torchmetrics")
    skipped = (torch.jit.ScriptModule, *((metrics.Metric, metrics.MetricCollection) if metrics else ()))
    for child in parent.children():
        if id(child) not in seen and not isinstance(child, skipped) and next(child.parameters(), None) is not None:
            seen.add(id(child))
            yield child
            yield from _compilable(child, seen)


def find_user_compiled(model: nn.Module) -> str | None:
    """The name of a part of the model that the user compiled, in any form."""
    classes: set[type] = set()
    for path, module in model.named_modules(prefix="model"):
        if internals.is_compiled(module):
            return str(path)
        unseen = [kind for kind in type(module).__mro__ if kind not in classes and kind is not nn.Module]
        classes.update(unseen)
        for owner in (module, *unseen):
            for name, value in vars(owner).items():
                if internals.is_compiled(value):
                    return path if name == internals.COMPILED_CALL else f"{path}.{name}"
    return None


def uses_flex_attention(model: nn.Module) -> bool:
    """Whether the model seems to call flex_attention, whose eager form builds the whole attention matrix."""
    homes = {type(module).__module__ for module in model.modules()}
    configs = (vars(module).get("config") for module in model.modules())  # as Hugging Face models choose it
    return any("flex_attention" in getattr(sys.modules.get(home), "__dict__", ()) for home in homes) or any(
        "flex_attention" in (value for value in getattr(config, "__dict__", {}).values() if type(value) is str)
        for config in configs
    )


def has_compiled_neighbour(model: nn.Module) -> bool:
    """Whether the file that defines the model holds a compiled function, which the model may well call."""
    home = sys.modules.get(type(model).__module__)
    values = list(vars(home).values()) if home else []
    return any(isinstance(value, types.FunctionType) and internals.is_compiled(value) for value in values)
