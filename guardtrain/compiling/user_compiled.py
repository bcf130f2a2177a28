"""Code that the user compiled: finding it, and running it on another rung."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.compiling.parts import PartObserver, Parts, take_off
from guardtrain.compiling.rungs import Rung, rung_of_backend


class UserCompiled(Parts):
    """Its parts are the outermost compiled submodules. A part is wrapped only while it has a rung of its own, or is
    being observed. The whole is redirected with a stance, which is process-wide.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._installed = model, contextlib.ExitStack()
        self._wrappers = contextlib.ExitStack()
        self._stances: dict[str, Any] = {}

    def find_parts(self) -> None:
        is_compiled_whole = any(map(internals.is_compiled, (self._model, *vars(self._model).values())))
        self.names = () if is_compiled_whole else tuple(name for name, _ in _outermost(self._model))

    def arrange(self, whole: Rung, lower: dict[str, Rung], *, last: Rung) -> None:
        super().arrange(whole, lower, last=last)
        self._installed.close()
        if not whole.is_users:
            self._installed.push(torch.compiler.set_stance(**self._stance(whole, None)))
        self._stances = {name: self._stance(each, name) for name, each in lower.items() if not each.is_users}
        self._wrap()

    @contextlib.contextmanager
    def observed_by(self, observer: PartObserver) -> Iterator[None]:
        try:
            with super().observed_by(observer):
                self._wrap()
                yield
        finally:
            self._wrap()

    def remove(self) -> None:
        self._installed.close()
        self._wrappers.close()

    def _stance(self, rung: Rung, part: str | None) -> dict[str, Any]:
        if rung.backend is None:
            return {"stance": "force_eager"}
        return {"stance": "default", "force_backend": self.make_backend(rung, part)}

    def _wrap(self) -> None:
        self._wrappers.close()
        for name, module in _outermost(self._model) if self._stances or self.observers else ():
            if self.observers or name in self._stances:
                self._wrappers.callback(_UsersPart(self, name, module, self._stances.get(name)).remove)


class _UsersPart:
    """Stands where ``Module.compile`` puts its function. Modules leave that out of their pickles and copies."""

    def __init__(self, owner: UserCompiled, name: str, module: nn.Module, stance: dict[str, Any] | None) -> None:
        self._owner, self._name, self._module, self._stance = owner, name, module, stance
        self._shadowed = vars(module).get(internals.COMPILED_CALL)
        self._call = self._shadowed or internals.plain_call(module)
        vars(module)[internals.COMPILED_CALL] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or internals.is_in_compiled_region():
            return self._call(*args, **kwargs)
        with torch.compiler.set_stance(**self._stance) if self._stance else contextlib.nullcontext():
            return self._owner.run(self._name, self._call, args, kwargs)

    def remove(self) -> None:
        take_off(self._module, self, self._shadowed)


internals.never_compile_frame(_UsersPart.__call__.__code__)


def users_rung_with_cuda_graphs() -> Rung | None:
    """As the user last called ``torch.compile`` with them."""
    rungs = (rung_of_backend(*each) for each in reversed(internals.backends_in_use()))
    return next((each for each in rungs if each.uses_cuda_graphs), None)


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


def has_compiled_neighbour(model: nn.Module) -> bool:
    """Whether the file that defines the model holds a compiled function, which the model may well call."""
    home = sys.modules.get(type(model).__module__)
    values = list(vars(home).values()) if home else []
    return any(isinstance(value, types.FunctionType) and internals.is_compiled(value) for value in values)


def _outermost(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if _is_compiled_module(child):
            yield prefix + name, child
        else:
            yield from _outermost(child, f"{prefix}{name}.")


def _is_compiled_module(module: nn.Module) -> bool:
    call = vars(module).get(internals.COMPILED_CALL)
    return internals.is_compiled(module) or internals.is_compiled(call) or type(call) is _UsersPart
