"""Loading the model and its inputs from the user's file. Only child processes import this, since it needs torch."""

import dataclasses
import importlib.util
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from guardtrain.cli.errors import CommandError, describe

_MOST_BATCHES = 4  # they are held in memory and take turns, so that no loader runs while memory is measured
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
        build = _find_function(_run_file(file), function, file)
        return _interpret(build(), name)
    except CommandError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f" at line {lines[-1]}" if lines else ""
        raise CommandError(f"{name} failed{where} with {describe(error)}") from error


def _run_file(file: Path) -> ModuleType:
    """Run a file as ``python FILE`` would, but under its own name, so that its ``__main__`` block does not run."""
    sys.path.insert(0, str(file.parent))
    sys.argv[:] = [str(file)]
    name = file.stem if file.stem not in sys.modules else f"_compared_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise CommandError(f"{str(file)!r} is not a Python file. Use FILE.py:FUNCTION.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _find_function(module: ModuleType, function: str, file: Path) -> Callable[[], Any]:
    found: Callable[[], Any] | None = getattr(module, function, None)
    if found is None or not callable(found):
        functions = {name: value for name, value in vars(module).items() if inspect.isfunction(value)}
        own = [name for name, value in functions.items() if value.__module__ == module.__name__]
        raise CommandError(f"{file.name} has no function {function!r}. It has: {', '.join(own) or 'none'}.")
    return found


def _interpret(value: Any, name: str) -> Workload:
    """Make a workload of the `value` that the user's function, called `name` in messages, has returned."""
    if _is_lightning(value):
        return Workload(value, batches=_first_batches(value, name))
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    if not is_pair or not isinstance(value[0], nn.Module):
        raise CommandError(f"{name} returned {_describe_type(value)}. {_EXPECTED}")
    module, inputs = value
    gives_batches = isinstance(inputs, DataLoader) or hasattr(inputs, "train_dataloader")
    if _is_lightning(module) and gives_batches:
        return Workload(module, batches=_first_batches(inputs, name))
    if next(tensors_within(inputs), None) is None:
        raise CommandError(f"{name} returned {_describe_type(value)}, whose inputs hold no tensor. {_EXPECTED}")
    if isinstance(inputs, Mapping) and _takes_as_keywords(module, inputs):
        return Workload(module, kwargs=inputs)
    if isinstance(inputs, (tuple, list)):
        return Workload(module, args=tuple(inputs))
    return Workload(module, args=(inputs,))


def _takes_as_keywords(module: nn.Module, inputs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(module.forward).bind(**inputs)
    except TypeError:
        return False
    return True


def _first_batches(source: Any, name: str) -> list[Any]:
    """Return the first training batches of a DataLoader, a data module or a LightningModule."""
    if not isinstance(source, DataLoader):
        if source.train_dataloader.__qualname__ == "DataHooks.train_dataloader":
            raise CommandError(f"{name} returned a {type(source).__name__} without a train_dataloader. {_EXPECTED}")
        source.prepare_data()
        source.setup("fit")
        source = source.train_dataloader()
    if isinstance(source, (Mapping, list, tuple)):
        raise CommandError(f"{name} has several train loaders. Return (LightningModule, DataLoader) with one.")
    batches = list(itertools.islice(source, _MOST_BATCHES))
    if not batches:
        raise CommandError(f"{name} returned a DataLoader without batches. Give it at least one.")
    return batches


def _is_lightning(value: object) -> bool:
    return any(kind.__name__ == "LightningModule" for kind in type(value).__mro__)


def _describe_type(value: object) -> str:
    if value is None:
        return "None"
    if isinstance(value, (tuple, list)) and len(value) <= 4:
        return f"({', '.join(type(item).__name__ for item in value)})"
    return f"a value of type {type(value).__name__}"


# The two walks below are not torch's pytree, which enters no dataclass and no mapping of the user's own, nor
# Lightning's `apply_to_collection`, which cannot move the fields of a frozen dataclass.


def tensors_within(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in nested tuples, lists, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_within(item)
    elif isinstance(value, Mapping):
        yield from tensors_within(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from tensors_within([getattr(value, field.name) for field in dataclasses.fields(value)])


def moved(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`, as leaves, so that backward may run through them repeatedly."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    if isinstance(value, Mapping):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [moved(item, device) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return dataclasses.replace(value, **moved(fields, device))
    return value
