"""Code that the user compiled: finding it, and running it on another rung.

The guard does not undo the user's ``torch.compile``. It sets a stance, which sends compiled code to another backend or
to eager. A stance is process-wide, so the one for the whole model stays set, and that of a single part is set around
each of its calls.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from guardtrain import torch_internals as internals
from guardtrain.compiling.parts import PartObserver, Parts
from guardtrain.compiling.rungs import Rung, rung_of_backend
from guardtrain.patching.patches import Patches

_Stance = dict[str, Any]  # the arguments of `torch.compiler.set_stance`


class UserCompiled(Parts):
    """A model that the user may have compiled. Its parts are the outermost compiled submodules.

    A part has a stand-in only while it has a rung of its own, or is being observed.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._whole_stance = contextlib.ExitStack()
        self._part_stances: dict[str, _Stance] = {}
        self._patches = Patches()

    def find_parts(self) -> None:
        """Look for the parts anew. A model that is compiled as a whole, or has a compiled method, has none."""
        if internals.is_compiled(self._model) or any(map(internals.is_compiled, list(vars(self._model).values()))):
            self.names = ()
        else:
            self.names = tuple(name for name, _ in _outermost(self._model))

    def arrange(self, whole: Rung, lower: dict[str, Rung], *, last: Rung) -> None:
        super().arrange(whole, lower, last=last)
        self._whole_stance.close()
        if not whole.is_users:
            self._whole_stance.push(torch.compiler.set_stance(**self._stance_for(whole, part=None)))
        self._part_stances = {name: self._stance_for(rung, name) for name, rung in lower.items() if not rung.is_users}
        self._renew_stand_ins()

    @contextlib.contextmanager
    def observed_by(self, observer: PartObserver) -> Iterator[None]:
        try:
            with super().observed_by(observer):
                self._renew_stand_ins()
                yield
        finally:
            self._renew_stand_ins()

    def remove(self) -> None:
        self._whole_stance.close()
        self._patches.remove()

    def _stance_for(self, rung: Rung, part: str | None) -> _Stance:
        if rung.backend is None:
            return {"stance": "force_eager"}
        return {"stance": "default", "force_backend": self.make_backend(rung, part)}

    def _renew_stand_ins(self) -> None:
        self._patches.remove()
        if not self._part_stances and not self.observers:
            return
        for name, module in _outermost(self._model):
            if self.observers or name in self._part_stances:
                stand_in = _StandIn(self, name, module, self._part_stances.get(name))
                self._patches.replace(module, internals.COMPILED_CALL, stand_in)


class _StandIn:
    """Takes the calls of a part that the user compiled, and runs them under its stance, if it has one."""

    def __init__(self, owner: UserCompiled, name: str, module: nn.Module, stance: _Stance | None) -> None:
        self._owner = owner
        self._name = name
        self._stance = stance
        self._shadowed = vars(module).get(internals.COMPILED_CALL)
        self._call = self._shadowed or internals.plain_call(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or internals.is_in_compiled_region():
            return self._call(*args, **kwargs)
        if self._stance is None:
            return self._owner.run(self._name, self._call, args, kwargs)
        with torch.compiler.set_stance(**self._stance):
            return self._owner.run(self._name, self._call, args, kwargs)


internals.never_compile_frame(_StandIn.__call__.__code__)


def users_rung_with_cuda_graphs() -> Rung | None:
    """Return the rung of the user's last call of ``torch.compile`` with CUDA graphs, or None if there was none."""
    for backend, mode, options in reversed(internals.backends_in_use()):
        rung = rung_of_backend(backend, mode, options)
        if rung.uses_cuda_graphs:
            return rung
    return None


def find_user_compiled(model: nn.Module) -> str | None:
    """Return the path of a module or a method of the model that the user compiled, in any form."""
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
    """Tell whether the file that defines the model holds a compiled function, which the model may well call."""
    home = sys.modules.get(type(model).__module__)
    if home is None:
        return False
    values = list(vars(home).values())
    return any(isinstance(value, types.FunctionType) and internals.is_compiled(value) for value in values)


def _outermost(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the compiled descendants that lie within no other, with their names."""
    for name, child in parent.named_children():
        if _is_compiled_module(child):
            yield prefix + name, child
        else:
            yield from _outermost(child, f"{prefix}{name}.")


def _is_compiled_module(module: nn.Module) -> bool:
    call = vars(module).get(internals.COMPILED_CALL)
    return internals.is_compiled(module) or internals.is_compiled(call) or type(call) is _StandIn
