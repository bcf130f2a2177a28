"""The program under diagnosis: where a census starts, and what training itself needs."""

import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.diagnosis.census import classes
from guardtrain.diagnosis.census.amounts import Amounts
from guardtrain.diagnosis.census.holders import amounts_at, nodes_at
from guardtrain.diagnosis.census.nodes import Root
from guardtrain.diagnosis.census.roots import (
    adopt_code_of,
    library_globals,
    library_locals,
    loop_variables,
    user_frames,
    user_globals,
    user_locals,
    variables_of,
)
from guardtrain.diagnosis.census.tensors import is_on_device
from guardtrain.diagnosis.census.walk import Census
from guardtrain.policy.findings import HolderPath
from guardtrain.profiling.storages import storages_of
from guardtrain.sensing.workers import child_processes

# How many entries of long containers a wide census weighs
_THOROUGH_ENTRIES = 16_000  # a fifth of a second; of 200,000 entries, a few hundred that got heavier show
_THOROUGH_ENTRIES_WITH_WORKERS = 500  # each entry copies about two pages that the workers share
_THOROUGH_ENTRIES_IN_A_WORKER = 4_000  # a worker copies those pages anyway as it reads its dataset


@dataclass(frozen=True)
class Program:
    """The program, as a census sees it.

    Attributes:
        given_model: The model that the guard was given. Without one, the program's own names for its objects are used.
        roots: A function that lists the objects that the user knows by name, besides the model.
        optimizers: A function that lists the optimizers. Without one, they are looked for in the user's variables.
        framework: The object that runs the loop, such as the Trainer. It is searched last, since it reaches everything.
        is_worker: Whether this process is a DataLoader worker.
        find_models: A function that lists the models, if none was given.
    """

    given_model: torch.nn.Module | None
    roots: Callable[[], list[Root]] = list
    optimizers: Callable[[], list[Any]] | None = None
    framework: Any = None
    is_worker: bool = False
    find_models: Callable[[], list[torch.nn.Module]] = list

    @property
    def model(self) -> torch.nn.Module:
        """The model, or a module that holds all that were found. Do not keep it, since the program may drop those."""
        return torch.nn.ModuleList(self.find_models()) if self.given_model is None else self.given_model

    @property
    def shares_pages(self) -> bool:
        """Whether touching an object may copy its page, since a forked process has it too."""
        return self.is_worker or bool(child_processes())

    def census(self, *, previous: Census | None = None, wide: bool = False, first_node: int = 0) -> Census:
        """Count what the program holds. The census keeps none of the program's objects alive.

        Args:
            previous: The census that this one will be compared with.
            wide: Whether to search libraries' globals too, and to sample long containers thoroughly.
            first_node: The number of the oldest autograd node that is counted, if there is no `previous` to tell it.
        """
        return self.live_census(previous=previous, wide=wide, first_node=first_node).let_go()

    def live_census(self, *, previous: Census | None = None, wide: bool = False, first_node: int = 0) -> Census:
        """Take a `census` that keeps the program's objects. The caller has to `let_go` of them within the step."""
        tiers, barred = self._tiers(wide=wide, is_routine=False)
        return Census(
            tiers,
            barred,
            first_node=previous.first_node if previous else first_node,
            exempt=self.training_state(is_routine=False).follows_parameters,
            previous=previous,
            thorough_entries=self._thorough_entries() if wide else 0,
        )

    def weigh(self, paths: Sequence[HolderPath], *, exempt: set[int]) -> dict[HolderPath, Amounts | None]:
        """Return what each of these holders has, by a census of them alone, or None where that is too much to count.

        Args:
            exempt: The ids of storages that are not counted.
        """
        census = self._census_along(paths, first_node=0, exempt=exempt).let_go()
        held: dict[HolderPath, Amounts | None] = {}
        for path in paths:
            amounts = amounts_at(census, path)
            has_graph = amounts is not None and amounts.host_graph > 0
            held[path] = None if has_graph and census.graphs_are_short else amounts
        return held

    def find(self, paths: Sequence[HolderPath]) -> list[tuple[HolderPath, Any]]:
        """List the objects that these paths lead to. A path with ``[*]`` may lead to several."""
        if not paths:
            return []
        census = self._census_along(paths, first_node=internals.next_node_number(), exempt=set())
        found = [
            (path, census.objects.get(node.identity)) for path in paths for node in nodes_at(census.root, path.parts)
        ]
        census.let_go()
        return found

    def root_objects(self) -> tuple[list[Any], list[Any]]:
        """List the objects that a census starts from, and those that it does not enter on its way."""
        tiers, barred = self._tiers(wide=False, is_routine=False)
        return [root.value for tier in tiers for root in tier], barred

    def training_state(self, *, is_routine: bool = True) -> "TrainingState":
        """Weigh the model and its optimizers. A routine look, as in a healthy job, takes more care with variables."""
        return TrainingState(self.model, self.find_optimizers(is_routine=is_routine))

    def find_optimizers(self, *, is_routine: bool) -> list[Any]:
        """List the program's optimizers."""
        if self.optimizers is not None:
            return self.optimizers()
        return variables_of(torch.optim.Optimizer, is_routine=is_routine)

    def waiting_frames(self) -> list[types.FrameType]:
        """List the user's frames that wait for the framework to finish, whose lines make nothing."""
        return user_frames() if self.framework is not None else []

    def running_frames(self) -> list[types.FrameType]:
        """List the user's frames that run the loop themselves."""
        return user_frames() if self.framework is None else []

    def _census_along(self, paths: Sequence[HolderPath], *, first_node: int, exempt: set[int]) -> Census:
        root_kinds = {path.root_kind for path in paths}
        wide = "library" in root_kinds or "trainer" in root_kinds
        tiers, barred = self._tiers(wide=wide, is_routine="local" not in root_kinds)
        if "class" in root_kinds:
            wanted = {path.parts[0] for path in paths if path.root_kind == "class"}
            tiers.insert(0, self._classes_named(wanted, tiers))
        return Census(tiers, barred, first_node=first_node, exempt=exempt, along=paths)

    def _thorough_entries(self) -> int:
        if self.is_worker:
            return _THOROUGH_ENTRIES_IN_A_WORKER
        return _THOROUGH_ENTRIES_WITH_WORKERS if child_processes() else _THOROUGH_ENTRIES

    def _tiers(self, *, wide: bool, is_routine: bool) -> tuple[list[list[Root]], list[Any]]:
        """Return the roots in tiers, best names first, and the objects that a census must not enter on its way."""
        modules = list(sys.modules.items())
        named = self.roots()
        loop = [Root("trainer", "trainer", self.framework)]
        if self.given_model is not None:
            named = [Root("model", "model", self.given_model), *named]
        users_objects = [*self.find_models(), *(root.value for root in named)]
        if self.framework is None:
            users_objects += variables_of(torch.utils.data.DataLoader, is_routine=is_routine)
            if wide:  # no variable has the iterator of a plain loop's `for`
                loop += [Root("trainer", "iter(loader)", iterator) for iterator in internals.dataloader_iterators()]
        adopt_code_of(users_objects)

        tiers = [[root] for root in named]
        tiers.append([root for root in user_globals() if root.value is not self.framework])
        variables = [root for root in user_locals(is_routine=is_routine) if root.value is not self.framework]
        passing = loop_variables()
        tiers.append([root for root in variables if root.label not in passing])
        tiers.append([root for root in variables if root.label in passing])
        if self.given_model is None:
            tiers += library_locals()
        tiers.append(loop)
        if wide:
            tiers.append(library_globals(modules))
        namespaces = [classes.module_globals(module) for _, module in modules]
        return tiers, [self.framework, sys.modules, *namespaces]

    def _classes_named(self, names: set[str], tiers: list[list[Root]]) -> list[Root]:
        """Find classes among those of the roots and submodules. A full census comes to them by their instances."""
        instances = [*self.model.modules(), *(root.value for tier in tiers for root in tier)]
        kinds = {id(type(instance)): type(instance) for instance in instances}
        bases = (base for kind in kinds.values() for base in classes.ancestors(kind))
        return [Root("class", classes.class_name(base), base) for base in bases if classes.class_name(base) in names]


class TrainingState:
    """The bytes of parameters, buffers, gradients and optimizer state, each storage counted once.

    Attributes:
        storages: The ids of all those storages.
        largest_on_device: The bytes of the largest storage on a device.
        follows_parameters: The ids of the storages of gradients and optimizer state. They grow as layers are unfrozen,
            but only to the size of the model, so that is no leak.
        unmerged: Sparse gradients and moments that keep an entry for each addition, and so have no such bound.
        split_optimizer_bytes: This rank's share of the state of optimizers that split it between the ranks.
    """

    def __init__(self, model: torch.nn.Module, optimizers: list[Any]) -> None:
        self.storages: set[int] = set()
        self.largest_on_device = 0
        with internals.without_torch_function():
            parameters = list(model.parameters())
            gradients = [weight.grad for weight in parameters if weight.is_leaf and weight.grad is not None]
            moments = [moment for optimizer in optimizers for moment in _moments(optimizer)]
            unmerged = [tensor for tensor in gradients + moments if tensor.is_sparse and not tensor.is_coalesced()]
            self.parameters = self._weigh(parameters)
            self.buffers = self._weigh(list(model.buffers()))
            self.unmerged = self._weigh(unmerged)
            others = set(self.storages)
            self.gradients = self._weigh(gradients)
            self.optimizer = self._weigh(moments)
            split = (moment for optimizer in filter(_is_split, optimizers) for moment in _moments(optimizer))
            self.split_optimizer_bytes = sum(moment.numel() * moment.element_size() for moment in split)
        self.follows_parameters = self.storages - others

    @property
    def checkpoint_bytes(self) -> float:
        """The bytes of the tensors that a checkpoint has."""
        saved = [self.parameters, self.buffers, self.optimizer, self.unmerged]
        return sum(amounts.host_tensors + amounts.device_tensors for amounts in saved)

    def _weigh(self, tensors: Sequence[torch.Tensor]) -> Amounts:
        amounts = Amounts()
        for tensor in tensors:
            if torch.nn.parameter.is_lazy(tensor):
                continue
            for storage in storages_of(tensor):
                identity = internals.storage_id(storage)
                if identity in self.storages:
                    continue
                self.storages.add(identity)
                if is_on_device(tensor):
                    self.largest_on_device = max(self.largest_on_device, storage.nbytes())
                    amounts.device_tensors += storage.nbytes()
                else:
                    amounts.host_tensors += storage.nbytes()
        return amounts


def _is_split(optimizer: Any) -> bool:
    """Tell whether each rank has a share of an optimizer's state, as with `ZeroRedundancyOptimizer`."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def _moments(optimizer: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors of an optimizer's state that are no larger than a parameter that it trains."""
    if _is_split(optimizer):
        optimizer = optimizer.optim
    trained = {id(parameter) for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}
    for parameter, state in list(getattr(optimizer, "state", {}).items()):
        if id(parameter) in trained and isinstance(state, dict):
            for value in state.values():
                if isinstance(value, torch.Tensor) and value.numel() <= parameter.numel():
                    yield value
