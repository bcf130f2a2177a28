"""Putting compiled code on a model, and taking it off, without touching its keys, pickles or copies."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.compiling.backend import Backend, Failures
from guardtrain.compiling.rungs import EAGER, Rung

# Given a part's name and its arguments as it is called. What it returns is given the part's result.
PartObserver = Callable[[str, Any], Callable[[Any], object]]


class Parts:
    """The pieces of a model that can each have a rung of their own.

    Attributes:
        names: As in ``named_modules()``.
    """

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self.failures: Failures = {}
        self.observers: list[PartObserver] = []
        self._last = EAGER

    def arrange(self, whole: Rung, lower: dict[str, Rung], *, last: Rung) -> None:
        """On the `last` rung there is nowhere to go, so its errors are raised."""
        self._last = last
        self.failures.clear()

    def remove(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def observed_by(self, observer: PartObserver) -> Iterator[None]:
        self.observers.append(observer)
        try:
            yield
        finally:
            self.observers.remove(observer)

    def run(self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        endings = [each(name, (args, kwargs)) for each in self.observers]
        result = call(*args, **kwargs)
        for end in reversed(endings):
            end(result)
        return result

    def make_backend(self, rung: Rung, part: str | None) -> Backend:
        return Backend(rung, None if rung == self._last else self.failures, part)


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
        take_off(self._module, self, self._shadowed, self._name)


class CompiledModel(Parts):
    """Compiles whichever module the user's step calls from outside any other, on its first call.

    Each gets one graph and a recompile budget of its own. The step itself stays eager, since it would recompile on
    `global_step` and on metrics. The `names` are of those that have been called so; the model's own `forward` is "".
    """

    def __init__(self, model: nn.Module, *, has_fallback: bool) -> None:
        super().__init__()
        self.inside = False
        self._has_fallback = has_fallback
        self._model = model
        self._parts: list[_Part] = []
        self._installed = contextlib.ExitStack()

    def arrange(self, whole: Rung, lower: dict[str, Rung], *, last: Rung) -> None:
        super().arrange(whole, lower, last=last)
        if whole == EAGER:
            self.remove()
        elif not self._parts:
            self._install()
        for part in self._parts:
            part.move_to(lower.get(part.name, whole))

    def remove(self) -> None:
        self._installed.close()
        # This also breaks the cycles, so that the model is freed without waiting for a collection.
        while self._parts:
            self._parts.pop().move_to(EAGER)

    def allowing_compilation(self) -> Any:
        """Return a context that sets aside a stance of the user's under which a part's next compilation would raise."""
        if self._has_fallback and internals.stance_forbids_compiling() and not internals.is_in_compiled_region():
            return torch.compiler.set_stance("default")
        return contextlib.nullcontext()

    def _install(self) -> None:
        model = self._model
        for name, module in _compilable(model):
            vars(module)[internals.COMPILED_CALL] = part = _Part(self, name, internals.plain_call(module))
            self._parts.append(part)
            self._installed.callback(take_off, module, part)
        if _has_own_forward(model):
            self._parts.append(_Part(self, "", model.forward))
            self._installed.callback(Override(model, "forward", self._parts[-1]).remove)


def take_off(module: nn.Module, stand_in: object, shadowed: object = None, name: str = internals.COMPILED_CALL) -> None:
    """Put back what a stand-in has shadowed, unless somebody has replaced it since."""
    attributes = vars(module)
    if attributes.get(name) is stand_in:
        del attributes[name]
        if shadowed is not None:
            attributes[name] = shadowed


def _trampoline(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs)


class _Part:
    def __init__(self, owner: CompiledModel, name: str, plain: Callable[..., Any]) -> None:
        self._owner, self.name, self._plain = owner, name, plain
        self._rung, self._has_begun = EAGER, False
        self._code: types.CodeType | None = None
        self._compiled: tuple[Callable[..., Any], Backend] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._plain(*args, **kwargs)
        owner = self._owner
        if owner.inside or internals.is_being_traced():
            return self._plain(*args, **kwargs)
        if not self._has_begun:
            if internals.in_backward():  # a recomputation has to match its forward, which ran inside another part
                return self._plain(*args, **kwargs)
            self._begin()
        owner.inside = True  # on eager too, or its submodules would be compiled in its place
        try:
            if owner.observers and self._compiled is not None:
                return owner.run(self.name, self._run, args, kwargs)
            return self._run(*args, **kwargs)
        finally:
            owner.inside = False

    def move_to(self, rung: Rung) -> None:
        if rung != self._rung or (self._compiled is not None and self._compiled[1].has_failed):
            if self._code is not None:
                internals.forget_compiled(self._code)
            self._rung, self._has_begun, self._code, self._compiled = rung, False, None, None

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is not None and not (backend := self._compiled[1]).has_failed:
            try:
                with self._owner.allowing_compilation():
                    return self._compiled[0](self._plain, *args, **kwargs)
            except internals.TRACING_ERRORS as error:
                # Only under fullgraph is it certain that nothing has run yet.
                if backend.failures is None or not backend.rung.keywords.get("fullgraph"):
                    raise
                backend.fail(error)
        return self._plain(*args, **kwargs)

    def _begin(self) -> None:
        owner, self._has_begun = self._owner, True
        if self.name not in owner.names:
            owner.names += (self.name,)
        if self._rung != EAGER:
            # Dynamo keeps its cache on the code object, and its memory of shapes under the code's name.
            self._code = _trampoline.__code__.replace(co_name=f"part_{next(_serials)}")
            function = types.FunctionType(self._code, {"__name__": __name__, "__builtins__": __builtins__})
            backend = owner.make_backend(self._rung, self.name)
            with internals.lenient_settings():  # torch.compile refuses some pairs of the user's settings
                self._compiled = torch.compile(function, backend=backend, **self._rung.keywords), backend


_serials = iter(range(sys.maxsize))
internals.never_compile_frame(_Part.__call__.__code__)
internals.never_compile_frame(Override.__call__.__code__)


def _has_own_forward(model: nn.Module) -> bool:
    home = getattr(type(model).forward, "__qualname__", "")
    return home not in ("LightningModule.forward", "_forward_unimplemented")


def _compilable(parent: nn.Module, prefix: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    """The descendants that have parameters, without metrics, whose state would make them recompile."""
    seen = set() if seen is None else seen
    metrics = sys.modules.get("torchmetrics")
    skipped = (torch.jit.ScriptModule, *((metrics.Metric, metrics.MetricCollection) if metrics else ()))
    for name, child in parent.named_children():
        if id(child) not in seen and not isinstance(child, skipped) and next(child.parameters(), None) is not None:
            seen.add(id(child))
            yield prefix + name, child
            yield from _compilable(child, f"{prefix}{name}.", seen)


def uses_flex_attention(model: nn.Module) -> bool:
    """Whether the model seems to call flex_attention, whose eager form builds the whole attention matrix."""
    homes = {type(module).__module__ for module in model.modules()}
    configs = (vars(module).get("config") for module in model.modules())  # as Hugging Face models choose it
    return any("flex_attention" in getattr(sys.modules.get(home), "__dict__", ()) for home in homes) or any(
        "flex_attention" in (value for value in getattr(config, "__dict__", {}).values() if type(value) is str)
        for config in configs
    )
