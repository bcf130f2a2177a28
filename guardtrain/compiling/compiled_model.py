"""Putting the guard's own compiled code on a model, without touching its keys, its pickles or its copies.

It is not known beforehand which modules the user's step calls. So every submodule with parameters gets a stand-in where
``Module.compile`` would put its function, and so does the model's own `forward`. A stand-in that is called from outside
any other makes its module a part, and compiles it. One that is called from within a part only passes the call on.

So each part has one graph and a recompile budget of its own. The step itself stays eager, since it would recompile on
`global_step` and on metrics.
"""

import contextlib
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.compiling.parts import Backend, Parts
from guardtrain.compiling.rungs import EAGER, Rung
from guardtrain.patching.patches import Patches

_serials = itertools.count()


class CompiledModel(Parts):
    """A model that the guard compiles. Its `names` grow as parts are first called. The model's own `forward` is "".

    Attributes:
        is_in_part: Whether a part is running.
    """

    def __init__(self, model: nn.Module, *, has_fallback: bool) -> None:
        super().__init__()
        self.is_in_part = False
        self._has_fallback = has_fallback
        self._model = model
        self._stand_ins: list[_StandIn] = []
        self._patches = Patches()

    def arrange(self, whole: Rung, lower: dict[str, Rung], *, last: Rung) -> None:
        super().arrange(whole, lower, last=last)
        if whole == EAGER:
            self.remove()
        elif not self._stand_ins:
            self._install()
        for stand_in in self._stand_ins:
            stand_in.move_to(lower.get(stand_in.name, whole))

    def remove(self) -> None:
        self._patches.remove()
        # This also breaks the cycles, so that the model is freed without waiting for a collection.
        while self._stand_ins:
            self._stand_ins.pop().move_to(EAGER)

    def allowing_compilation(self) -> Any:
        """Return a context that sets aside a stance of the user's under which a part's next compilation would raise."""
        if self._has_fallback and internals.stance_forbids_compiling() and not internals.is_in_compiled_region():
            return torch.compiler.set_stance("default")
        return contextlib.nullcontext()

    def _install(self) -> None:
        for name, module in _compilable(self._model, prefix="", seen=set()):
            stand_in = _StandIn(self, name, internals.plain_call(module))
            self._stand_ins.append(stand_in)
            self._patches.replace(module, internals.COMPILED_CALL, stand_in)
        if _has_own_forward(self._model):
            stand_in = _StandIn(self, "", self._model.forward)
            self._stand_ins.append(stand_in)
            override_method(self._patches, self._model, "forward", stand_in)


class _StandIn:
    """Takes the calls of one module, and compiles the module at the first call that makes it a part."""

    def __init__(self, owner: CompiledModel, name: str, plain: Callable[..., Any]) -> None:
        self.name = name
        self._owner = owner
        self._plain = plain
        self._rung = EAGER
        self._has_begun = False
        self._code: types.CodeType | None = None
        self._compiled: Any = None  # the compiled trampoline, which is there if and only if the backend is
        self._backend: Backend | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._plain(*args, **kwargs)
        owner = self._owner
        if owner.is_in_part or internals.is_being_traced():
            return self._plain(*args, **kwargs)
        if not self._has_begun:
            if internals.in_backward():  # a recomputation has to match its forward, which ran inside another part
                return self._plain(*args, **kwargs)
            self._begin()
        owner.is_in_part = True  # on eager too, or its submodules would be compiled in its place
        try:
            if owner.observers and self._backend is not None:
                return owner.run(self.name, self._run, args, kwargs)
            return self._run(*args, **kwargs)
        finally:
            owner.is_in_part = False

    def move_to(self, rung: Rung) -> None:
        """Drop what was compiled for another rung, or has failed. The next call compiles for this rung."""
        has_failed = self._backend is not None and self._backend.has_failed
        if rung == self._rung and not has_failed:
            return
        if self._code is not None:
            internals.forget_compiled(self._code)
        self._rung = rung
        self._has_begun = False
        self._code = None
        self._compiled = None
        self._backend = None

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        backend = self._backend
        if backend is not None and not backend.has_failed:
            try:
                with self._owner.allowing_compilation():
                    return self._compiled(self._plain, *args, **kwargs)
            except internals.TRACING_ERRORS as error:
                # Only under fullgraph is it certain that nothing has run yet.
                if backend.failures is None or not backend.rung.keywords.get("fullgraph"):
                    raise
                if internals.tells_of_full_device(error):
                    raise
                backend.fail(error)
        return self._plain(*args, **kwargs)

    def _begin(self) -> None:
        self._has_begun = True
        if self.name not in self._owner.names:
            self._owner.names += (self.name,)
        if self._rung == EAGER:
            return
        # Dynamo keeps its cache on the code object, and its memory of shapes under the code's name.
        self._code = _trampoline.__code__.replace(co_name=f"part_{next(_serials)}")
        function = types.FunctionType(self._code, {"__name__": __name__, "__builtins__": __builtins__})
        backend = self._owner.make_backend(self._rung, self.name)
        with internals.lenient_settings():  # torch.compile refuses some pairs of the user's settings
            self._compiled = torch.compile(function, backend=backend, **self._rung.keywords)
        self._backend = backend


def _trampoline(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs)


def override_method(patches: Patches, module: nn.Module, name: str, call: Callable[..., Any]) -> None:
    """Have `call` take the place of one module's method. The module's pickles and deep copies get the plain method."""
    patches.replace(module, name, _Override(module, name, call))


class _Override:
    """What `override_method` puts in a module's attributes."""

    def __init__(self, module: nn.Module, name: str, call: Callable[..., Any]) -> None:
        self._module = module
        self._name = name
        self._call = call
        self._shadowed = vars(module).get(name)  # a resumable fit saves this as the attribute's value
        self.__wrapped__ = getattr(module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as what the module had before, using only builtins."""
        if self._shadowed is not None and not inspect.ismethod(self._shadowed):
            return next, (iter([self._shadowed]),)
        return getattr, (self._module, self._name)


internals.never_compile_frame(_StandIn.__call__.__code__)
internals.never_compile_frame(_Override.__call__.__code__)


def _has_own_forward(model: nn.Module) -> bool:
    name = getattr(type(model).forward, "__qualname__", "")
    return name not in ("LightningModule.forward", "_forward_unimplemented")


def _compilable(parent: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each descendant that may become a part, once, with its name."""
    for name, child in parent.named_children():
        if id(child) not in seen and _may_be_a_part(child):
            seen.add(id(child))
            yield prefix + name, child
            yield from _compilable(child, f"{prefix}{name}.", seen)


def _may_be_a_part(module: nn.Module) -> bool:
    metrics = sys.modules.get("torchmetrics")
    if metrics and isinstance(module, (metrics.Metric, metrics.MetricCollection)):
        return False  # its state would make it recompile
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return next(module.parameters(), None) is not None
