"""Loading what `compare` is to run from the user's file. It imports torch, so only child processes import it."""

import dataclasses
import importlib.util
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from guardtrain.cli.errors import CommandError, describe

MOST_BATCHES = 4
_EXPECTED = "Return (module, example_inputs), or (LightningModule, DataLoader)."


@dataclasses.dataclass(frozen=True)
class Workload:
    """A module with the arguments of its forward or, for a LightningModule, with a few `batches`."""

    module: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    batches: list[Any] | None = None


def load(path: str, function: str) -> Workload:
    """Run the file, call its function, and check what it returns.

    Raises:
        CommandError: If any of that fails.
    """
    file = Path(path).absolute()
    name = f"{file.name}:{function}"
    try:
        torch.manual_seed(0)
        return _interpret(_find(file, function)(), name)
    except CommandError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        raise CommandError(f"{name} failed{f' at line {lines[-1]}' if lines else ''} with {describe(error)}") from error


def _find(file: Path, function: str) -> Callable[[], Any]:
    # As `python FILE` would have it, but for the name, so that the file's `__main__` block does not run.
    sys.path.insert(0, str(file.parent))
    sys.argv[:] = [str(file)]
    name = file.stem if file.stem not in sys.modules else f"_compared_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise CommandError(f"{str(file)!r} is not a Python file. Use FILE.py:FUNCTION.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found: Callable[[], Any] | None = getattr(module, function, None)
    if found is None or not callable(found):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == name]
        raise CommandError(f"{file.name} has no function {function!r}. It has: {', '.join(own) or 'none'}.")
    return found


def _interpret(value: Any, name: str) -> Workload:
    if _is_lightning(value):
        return Workload(value, batches=_first_batches(value, name))
    if not (isinstance(value, (tuple, list)) and len(value) == 2 and isinstance(value[0], nn.Module)):
        raise CommandError(f"{name} returned {_kind(value)}. {_EXPECTED}")
    module, inputs = value
    if _is_lightning(module) and (isinstance(inputs, DataLoader) or hasattr(inputs, "train_dataloader")):
        return Workload(module, batches=_first_batches(inputs, name))
    if next(tensors_within(inputs), None) is None:
        raise CommandError(f"{name} returned {_kind(value)}, whose inputs hold no tensor. {_EXPECTED}")
    if isinstance(inputs, Mapping):
        # A dict is forward's keyword arguments if it can be, and else its one argument.
        try:
            inspect.signature(module.forward).bind(**inputs)
        except TypeError:
            return Workload(module, (inputs,))
        return Workload(module, kwargs=inputs)
    return Workload(module, tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,))


def _first_batches(source: Any, name: str) -> list[Any]:
    if not isinstance(source, DataLoader):
        if source.train_dataloader.__qualname__ == "DataHooks.train_dataloader":
            raise CommandError(f"{name} returned a {type(source).__name__} without a train_dataloader. {_EXPECTED}")
        source.prepare_data()
        source.setup("fit")
        source = source.train_dataloader()
    if isinstance(source, (Mapping, list, tuple)):
        raise CommandError(f"{name} has several train loaders. Return (LightningModule, DataLoader) with one.")
    batches = list(itertools.islice(source, MOST_BATCHES))
    if not batches:
        raise CommandError(f"{name} returned a DataLoader without batches. Give it at least one.")
    return batches


def _is_lightning(value: object) -> bool:
    return any(kind.__name__ == "LightningModule" for kind in type(value).__mro__)


def _kind(value: object) -> str:
    if isinstance(value, (tuple, list)) and len(value) <= 4:
        return f"({', '.join(type(each).__name__ for each in value)})"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def tensors_within(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in nested tuples, lists, dicts and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_within(each)
    elif dataclasses.is_dataclass(value):
        yield from tensors_within([getattr(value, each.name) for each in dataclasses.fields(value)])


def moved(value: Any, device: torch.device) -> Any:
    """`value` with its tensors on `device`, as leaves, so that backward may run through them again and again."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    if isinstance(value, Mapping):
        return {key: moved(each, device) for key, each in value.items()}
    if isinstance(value, (tuple, list)):
        items = [moved(each, device) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        return dataclasses.replace(value, **moved(fields, device))
    return value
