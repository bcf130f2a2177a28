"""Looking the table's names up in the torch and the Lightning that are installed."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from guardtrain.common.faults import Faults, Feature
from guardtrain.patching.table import TABLE, Row

LIGHTNING = "lightning.pytorch"
_FABRIC = "lightning.fabric"


class MissingNames(Exception):
    """The installed torch or Lightning lacks private names that a feature needs."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(f"the installed version has no {', '.join(names)}. Try a newer guardtrain.")


def require(feature: Feature, faults: Faults, lightning: str | None = None) -> bool:
    """Switch a feature off with a notice if a name that it needs is missing. Return whether it is on.

    Args:
        lightning: The package of the Trainer, which is ``lightning.pytorch`` or ``pytorch_lightning``. Without one,
            only torch's names are checked.
    """
    if faults.is_off(feature):
        return False
    missing = missing_names(feature, lightning)
    if missing:
        faults.fail(feature, MissingNames(missing))
    return not missing


def missing_names(feature: Feature, lightning: str | None = None) -> list[str]:
    """List the names that a feature needs and that the installed versions lack. No module is imported for it."""
    missing = []
    for row in TABLE:
        if feature not in row.features or row.is_optional:
            continue
        if row.owner.startswith((LIGHTNING, _FABRIC)) and lightning is None:
            continue
        missing += missing_in(row, lightning or LIGHTNING)
    return missing


def missing_in(row: Row, lightning: str = LIGHTNING) -> list[str]:
    """List the names of one row that are missing. A module that nothing has imported yet only has to exist."""
    path = row.owner
    if lightning != LIGHTNING:
        path = path.replace(LIGHTNING, lightning).replace(_FABRIC, "lightning_fabric")
    module_name, _, attribute = path.partition(":")
    shown = path.replace(":", ".")
    if module_name not in sys.modules:
        return [] if _may_exist(module_name) else [shown]
    module = sys.modules[module_name]
    try:
        owner = getattr(module, attribute) if attribute else module
    except AttributeError:
        return [shown]
    return [f"{shown}.{name}" for name in row.names if not _has(owner, name)]


def find(path: str) -> Any:
    """Return what ``module:attribute`` names. If it is missing, return a function that raises `MissingNames`.

    So a missing name fails the feature that calls it, and not the import of guardtrain.
    """
    module_name, _, attribute = path.partition(":")
    try:
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except (ImportError, AttributeError):
        return functools.partial(_raise_missing, path.replace(":", "."))


def _raise_missing(name: str, /, *args: object, **kwargs: object) -> None:
    raise MissingNames([name])


def _may_exist(module_name: str) -> bool:
    parent = module_name.rpartition(".")[0]
    if parent in sys.modules:
        is_package = hasattr(sys.modules[parent], "__path__")
        return is_package and importlib.util.find_spec(module_name) is not None
    return not parent or _may_exist(parent)


def _has(owner: object, name: str) -> bool:
    if hasattr(owner, name):
        return True
    # No instance is at hand, so an attribute of one is known by the methods that mention it.
    return isinstance(owner, type) and name in _mentioned_by(owner)


@functools.cache
def _mentioned_by(owner: type) -> set[str]:
    names: set[str] = set()
    for base in owner.__mro__:
        names.update(inspect.get_annotations(base))
        for code in _codes_of(base):
            names.update(code.co_names)
    return names


def _codes_of(kind: type) -> Iterator[CodeType]:
    for member in vars(kind).values():
        functions = (member.fget, member.fset) if isinstance(member, property) else (member,)
        for function in filter(inspect.isfunction, functions):
            yield inspect.unwrap(function).__code__
