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
from guardtrain.diagnosis.census.holders import amounts_at
from guardtrain.diagnosis.census.nodes import Root
from guardtrain.diagnosis.census.roots import (
    adopt_code_of,
    library_globals,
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

THOROUGH_ENTRIES = 16_000  # a fifth of a second; of 200,000 entries, a few hundred that got heavier show
THOROUGH_ENTRIES_WITH_WORKERS = 500  # each copies about two pages that the workers share
THOROUGH_ENTRIES_IN_A_WORKER = 4_000  # more, since it copies those pages anyway as it reads its dataset


@dataclass(frozen=True)
class Program:
    """The program, as a census sees it.

    Attributes:
        roots: Gives the objects that the user knows by name, besides the model.
        framework: What runs the loop, such as the Trainer. It is searched last, since it reaches everything.
        is_worker: Whether this process is a DataLoader worker.
    """

    model: torch.nn.Module
    roots: Callable[[], list[Root]] = list
    optimizers: Callable[[], list[Any]] | None = None
    framework: Any = None
    is_worker: bool = False

    @property
    def shares_pages(self) -> bool:
        """Whether touching an object may copy its page, since a forked process has it too."""
        return self.is_worker or bool(child_processes())

    def census(self, *, previous: Census | None = None, wide: bool = False, first_node: int = 0) -> Census:
        """Count what the program holds. `wide` searches libraries' globals too, and long containers thoroughly."""
        return self.live_census(previous=previous, wide=wide, first_node=first_node).let_go()

    def live_census(self, *, previous: Census | None = None, wide: bool = False, first_node: int = 0) -> Census:
        """The same, with its `objects`."""
        tiers, barred = self._roots(wide=wide, is_routine=False)
        thorough = THOROUGH_ENTRIES_WITH_WORKERS if child_processes() else THOROUGH_ENTRIES
        thorough = THOROUGH_ENTRIES_IN_A_WORKER if self.is_worker else thorough
        return Census(
            tiers,
            barred,
            first_node=previous.first_node if previous else first_node,
            exempt=self.training_state(is_routine=False).follows_parameters,
            previous=previous,
            thorough_entries=thorough if wide else 0,
        )

    def weigh(self, paths: Sequence[HolderPath], *, exempt: set[int]) -> dict[HolderPath, Amounts | None]:
        """What those holders have, by a census of them alone; None where that is too much to count."""
        wide = any(each.root_kind in ("library", "trainer") for each in paths)
        tiers, barred = self._roots(wide=wide, is_routine=all(each.root_kind != "local" for each in paths))
        if any(each.root_kind == "class" for each in paths):  # a full census comes to them by their instances
            owners = [*self.model.modules(), *(root.value for tier in tiers for root in tier)]
            kinds = {id(type(each)): type(each) for each in owners}.values()
            bases = (each for kind in kinds for each in classes.ancestors(kind))
            wanted = {each.parts[0] for each in paths if each.root_kind == "class"}
            named = (Root("class", classes.class_name(each), each) for each in bases)
            tiers.insert(0, [each for each in named if each.label in wanted])
        census = Census(tiers, barred, first_node=0, exempt=exempt, along=paths).let_go()
        held = {path: amounts_at(census, path) for path in paths}
        return {
            path: None if census.graphs_are_short and each and each.host_graph else each for path, each in held.items()
        }

    def _roots(self, *, wide: bool, is_routine: bool) -> tuple[list[list[Root]], list[Any]]:
        """In tiers, and what is not to be entered."""
        modules, named = list(sys.modules.items()), [Root("model", "model", self.model), *self.roots()]
        # No variable has the iterator of a plain loop's `for`.
        iterators = internals.dataloader_iterators() if wide and self.framework is None else []
        last = [
            Root("trainer", "trainer", self.framework),
            *(Root("trainer", "iter(loader)", each) for each in iterators),
        ]
        loaders = [] if self.framework is not None else variables_of(torch.utils.data.DataLoader, is_routine=is_routine)
        adopt_code_of([root.value for root in named] + loaders)
        variables = (user_globals(modules), user_locals(is_routine=is_routine))
        tiers = [[root] for root in named]
        tiers += [*([root for root in tier if root.value is not self.framework] for tier in variables), last]
        if wide:
            tiers.append(library_globals(modules))
        return tiers, [self.framework, sys.modules, *(classes.module_globals(module) for _, module in modules)]

    def training_state(self, *, is_routine: bool = True) -> "TrainingState":
        if self.optimizers is not None:
            return TrainingState(self.model, self.optimizers())
        return TrainingState(self.model, variables_of(torch.optim.Optimizer, is_routine=is_routine))

    def waiting_frames(self) -> list[types.FrameType]:
        """The user's frames that wait for the framework to finish, whose lines make nothing."""
        return user_frames() if self.framework is not None else []

    def running_frames(self) -> list[types.FrameType]:
        """The user's frames that run the loop themselves."""
        return user_frames() if self.framework is None else []


class TrainingState:
    """The bytes of parameters, buffers, gradients and optimizer state, each storage counted once.

    Attributes:
        follows_parameters: The storages of gradients and optimizer state. They grow as layers are unfrozen, but only
            to the size of the model, so that is no leak.
        split_optimizer_bytes: This rank's part of the state of the optimizers that `is_split`.
        unmerged: Sparse gradients and moments that keep an entry for each addition, and so have no such bound.
    """

    def __init__(self, model: torch.nn.Module, optimizers: list[Any]) -> None:
        self.storages: set[int] = set()
        self.largest_on_device = 0
        with internals.without_torch_function():
            parameters = list(model.parameters())
            self.parameters = self._weigh(parameters)
            self.buffers = self._weigh(list(model.buffers()))
            gradients = [each.grad for each in parameters if each.is_leaf and each.grad is not None]
            moments = [each for optimizer in optimizers for each in _moments(optimizer)]
            self.unmerged = self._weigh(
                [each for each in gradients + moments if each.is_sparse and not each.is_coalesced()]
            )
            others = set(self.storages)
            self.gradients, self.optimizer = self._weigh(gradients), self._weigh(moments)
            split = (each for optimizer in filter(is_split, optimizers) for each in _moments(optimizer))
            self.split_optimizer_bytes = sum(each.numel() * each.element_size() for each in split)
        self.follows_parameters = self.storages - others

    @property
    def checkpoint_bytes(self) -> float:
        saved = Amounts().add(self.parameters).add(self.buffers).add(self.optimizer).add(self.unmerged)
        return saved.host_tensors + saved.device_tensors

    def _weigh(self, tensors: Sequence[torch.Tensor]) -> Amounts:
        amounts = Amounts()
        for tensor in tensors:
            for storage in () if torch.nn.parameter.is_lazy(tensor) else storages_of(tensor):
                if internals.storage_id(storage) not in self.storages:
                    self.storages.add(internals.storage_id(storage))
                    if is_on_device(tensor):
                        self.largest_on_device = max(self.largest_on_device, storage.nbytes())
                        amounts.device_tensors += storage.nbytes()
                    else:
                        amounts.host_tensors += storage.nbytes()
        return amounts


def is_split(optimizer: Any) -> bool:
    """Whether each rank has a part of its state, as with `ZeroRedundancyOptimizer`."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def _moments(optimizer: Any) -> Iterator[torch.Tensor]:
    optimizer = optimizer.optim if is_split(optimizer) else optimizer
    for parameter, state in list(getattr(optimizer, "state", {}).items()):
        if isinstance(parameter, torch.Tensor) and isinstance(state, dict):
            tensors = (each for each in state.values() if isinstance(each, torch.Tensor))
            yield from (each for each in tensors if each.numel() <= parameter.numel())
