"""Reading `compile=` and `fallback=` into a ladder of rungs."""

import difflib
import importlib.metadata
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.patching import lookup

RungSpec = str | dict[str, Any]

_REMOVED_BACKENDS = ("aot_ts_nvfuser", "nvprims_nvfuser", "nvprims_aten", "ts_nvfuser", "aot_nvfuser", "nvfuser", "ofi")
# The modes that use CUDA graphs, each with the mode that is the same without them.
_GRAPH_MODES = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}
_GRAPH_OPTION = "triton.cudagraphs"


@dataclass(frozen=True)
class Rung:
    """One way to run the model.

    Attributes:
        backend: A name or a callable; None for `EAGER` and `USER`, which the guard does not compile.
        keywords: The other arguments of ``torch.compile``.
    """

    label: str
    backend: Any = None
    mode: str | None = None
    options: dict[str, Any] | None = None
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def uses_cuda_graphs(self) -> bool:
        by_default = self.mode in _GRAPH_MODES or self.backend == "cudagraphs"
        return bool((self.options or {}).get(_GRAPH_OPTION, by_default))

    @property
    def is_users(self) -> bool:
        """Tell whether this rung stands for the user's own calls of ``torch.compile``."""
        return self.backend is None and self.label == USER.label

    @property
    def is_dynamic(self) -> bool:
        return bool(self.keywords.get("dynamic"))

    @property
    def is_unfused(self) -> bool:
        """Tell whether this rung keeps every activation, as eager does."""
        return self == EAGER or self.backend in ("aot_eager", "eager")

    @property
    def settings(self) -> dict[str, str | float]:
        """The options and keywords that are plain values."""
        given = {**(self.options or {}), **self.keywords}
        return {key: value for key, value in given.items() if isinstance(value, (str, int, float))}

    @property
    def signature(self) -> str:
        """Text that is the same in another process if, and only if, the settings are."""
        return f"{self.label} {sorted(self.settings.items())}" if self.settings else self.label

    def with_dynamic_shapes(self) -> "Rung":
        """Return this rung with ``dynamic=True``."""
        return replace(self, keywords={**self.keywords, "dynamic": True})

    def without_cuda_graphs(self) -> "Rung":
        """Return this rung without CUDA graphs. A rung that has none, or is nothing but them, returns itself."""
        mode = _GRAPH_MODES.get(self.mode or "", self.mode)
        options = self.options
        if options and _GRAPH_OPTION in options:
            options = {**options, _GRAPH_OPTION: False}
        if mode == self.mode and options == self.options:
            return self
        return Rung(_label(self.backend, mode), self.backend, mode, options, self.keywords)

    def make_backend(self) -> Any:
        """Return the callable that ``torch.compile`` would hand to dynamo for this rung."""
        options = dict(self.options) if self.options else None
        return internals.make_backend(self.backend, self.mode, options, self.keywords.get("dynamic"))


EAGER = Rung("eager")
USER = Rung("user")
_INDUCTOR = Rung("inductor", "inductor")
_AOT_EAGER = Rung("aot_eager", "aot_eager")


def parse_rung(value: object, option: str = "compile") -> Rung:
    """Read one rung.

    Raises:
        ValueError: If it names no mode or backend, or has an argument that ``torch.compile`` would refuse.
    """
    given = f"{option}={value!r}"
    if value is True:
        return _INDUCTOR
    if isinstance(value, Mapping):
        return _from_keywords(dict(value), given)
    if callable(value):
        return _from_keywords({"backend": value}, given)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{given} is not a compile setting. {_choices()}")
    name, _, mode = map(str.strip, value.partition(":"))
    if mode:
        return _from_keywords({"backend": name, "mode": mode}, given)
    if name.lower() == "eager":
        return EAGER
    if name.lower() in internals.inductor_modes():
        return _from_keywords({"mode": name}, given)
    return _from_keywords({"backend": name}, given)


def rung_of_backend(backend: Any, mode: str | None, options: dict[str, Any] | None) -> Rung:
    """Return the rung for what dynamo keeps of a call of ``torch.compile``."""
    if backend == "inductor" and options:  # inductor keeps a mode as the options that it stands for
        for name, options_of_mode in internals.inductor_modes().items():
            if options == options_of_mode:
                return Rung(_label(backend, name), backend, name)
    return Rung(_label(backend, mode), backend, mode, options or None)


def build_ladder(compile: object, fallback: object) -> list[Rung]:
    """List the rungs from the top down. The top is `USER` when the guard compiles nothing itself.

    Raises:
        ValueError: If either option has something that is no rung, or a rung below eager.
    """
    top = USER if compile is None or compile is False else parse_rung(compile)
    below = _default_below(top) if fallback is None else _parse_fallback(fallback)
    ladder = [top]
    for rung in below:
        if rung in ladder:
            continue
        if EAGER in ladder:
            raise ValueError(f"fallback={fallback!r} has {rung.label!r} after 'eager'. Put 'eager' last.")
        ladder.append(rung)
    return ladder


def fingerprint(rungs: list[Rung]) -> dict[str, Any]:
    """Return what a checkpoint's `compile_state` depends on. If any of it changes, the job starts from the top."""
    return {"ladder": [rung.signature for rung in rungs], "torch": str(torch.__version__), "triton": triton_version()}


def triton_version() -> str | None:
    """Return the version of Triton, or None if it is not installed."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def _parse_fallback(fallback: object) -> list[Rung]:
    if isinstance(fallback, bool):
        raise ValueError(f"fallback={fallback!r} is not a compile setting. Use None for the default, or [] for none.")
    if isinstance(fallback, Sequence) and not isinstance(fallback, str):
        return [parse_rung(value, "fallback") for value in fallback]
    return [parse_rung(fallback, "fallback")]


def _label(backend: Any, mode: str | None) -> str:
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)
    return f"{name}:{mode}" if mode else name


def _default_below(top: Rung) -> list[Rung]:
    if top == EAGER:
        return []
    if top.is_unfused:
        return [EAGER]
    is_plain_inductor = top.label == "inductor" and not top.options and not top.keywords.get("fullgraph")
    if top == USER or is_plain_inductor:
        return [_AOT_EAGER, EAGER]
    return [_INDUCTOR, _AOT_EAGER, EAGER]


def _from_keywords(keywords: dict[str, Any], given: str) -> Rung:
    """Check the arguments of ``torch.compile``, and return their rung. An error quotes the option as `given`."""
    allowed = [name for name in inspect.signature(torch.compile).parameters if name != "model"]
    for key, value in keywords.items():
        if key not in allowed:
            raise ValueError(f"{given} has the unknown key {key!r}.{_nearest(key, allowed)} Use {', '.join(allowed)}.")
        if key in ("dynamic", "fullgraph") and not isinstance(value, (bool, type(None))):
            raise ValueError(f"{given} has {key}={value!r}. Use True or False.")
    backend = _check_backend(keywords.pop("backend", None) or "inductor", given)
    mode = _check_mode(keywords.pop("mode", None), backend, given)
    options = keywords.pop("options", None) or None
    if not isinstance(options, (dict, type(None))):
        raise ValueError(f"{given} has options={options!r}. Use a dict.")
    rung = Rung(_label(backend, mode), backend, mode, options, keywords)
    if options:
        _check_options(rung, given)
    return rung


def _check_options(rung: Rung, given: str) -> None:
    try:
        rung.make_backend()
    except lookup.MissingNames:
        pass  # compiling will be off, with a notice, when a run starts
    except (RuntimeError, TypeError) as error:
        reason = str(error).partition(", known options")[0]
        raise ValueError(f"{given}: {reason}. torch._inductor.list_options() lists the options.") from None


def _check_backend(backend: object, given: str) -> Any:
    if callable(backend):
        return backend
    known = torch.compiler.list_backends(exclude_tags=())
    name = backend if backend in known else str(backend).lower()
    if name in known:
        return name
    if name in _REMOVED_BACKENDS:
        raise ValueError(f"{given}: torch has removed the {name!r} backend. Use 'inductor', or 'aot_eager' to debug.")
    nearest = _nearest(str(name), [*internals.inductor_modes(), *known])
    raise ValueError(f"{given}: {backend!r} is neither a mode nor a backend.{nearest} {_choices()}")


def _check_mode(mode: object, backend: object, given: str) -> str | None:
    name = str(mode).strip().lower()
    modes = list(internals.inductor_modes())
    if mode is None or name == "default":
        return None
    if name in modes:
        return name
    if isinstance(mode, str) and backend not in ("inductor", "aot_eager", "eager"):
        return mode  # another backend may have modes of its own
    raise ValueError(f"{given}: {mode!r} is not a mode.{_nearest(name, modes)} Use {', '.join(modes)}.")


def _nearest(name: object, known: list[str]) -> str:
    close = difflib.get_close_matches(str(name), known, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _choices() -> str:
    backends = sorted({"aot_eager", *torch.compiler.list_backends()})
    return (
        f"Use 'eager', a mode ({', '.join(internals.inductor_modes())}), a backend ({', '.join(backends)}), "
        "'backend:mode', or a dict of torch.compile arguments."
    )
