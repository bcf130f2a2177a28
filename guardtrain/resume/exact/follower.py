"""Following the program's state through one fit, and writing it to a state file."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from guardtrain.common.faults import Faults, Feature
from guardtrain.common.sizes import MIB
from guardtrain.resume import refusals, snapshot
from guardtrain.resume.attempt import current
from guardtrain.resume.exact import same_start
from guardtrain.resume.exact.same_start import Names, Places
from guardtrain.resume.exact.streams import Streams
from guardtrain.resume.loggers.runs import LoggerRuns
from guardtrain.resume.position.follower import DataFollower
from guardtrain.resume.position.loader import TrackedLoader
from guardtrain.resume.snapshot import Facts, Snapshot
from guardtrain.resume.state import tensors, tokens
from guardtrain.resume.state.baseline import Baseline, Change, Changes
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.leaks import HOST, MOST_RESTORED, Leaks
from guardtrain.resume.state.load_traces import LoadTraces
from guardtrain.resume.state.memento import Memento
from guardtrain.resume.state.nodes import Nodes, Rules
from guardtrain.resume.state.pickling import CannotSave, Key, Sources
from guardtrain.resume.state.variables import Variables
from guardtrain.resume.state.walk import Walk, readable
from guardtrain.sensing import spilled

_MOST_COPIED_OF_A_STREAM = 64 * MIB  # at each pass's start, since a stream may hold a whole shard


class InCheckpoint(NamedTuple):
    """A storage that a checkpoint has, and its digest then if it may change before the state is saved."""

    storage: "weakref.ref[torch.UntypedStorage]"
    key: Key
    digest: str | None


class StateDraft(NamedTuple):
    """What a save has found, before it is written.

    Attributes:
        keys: Where in the checkpoint each storage is that needs no second copy, by its id.
        leaks: The containers that are left behind.
        undone_validation, at_pass_start: As in a `Snapshot`.
    """

    walk: Walk
    changes: Changes
    keys: dict[int, Key]
    leaks: Any
    undone_validation: list[Change]
    at_pass_start: list[Change]

    def drop_gradients(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Leave out the gradients of the optimizers' parameters, which the next step clears."""
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        cleared = {id(parameter) for group in groups for parameter in group["params"]}
        for node, fields in self.changes.changed:
            if id(node) in cleared:
                fields.pop(tensors.GRADIENT, None)

    def changed_beside_weights(self, model: torch.nn.Module) -> Iterator[str]:
        """Yield the path of each object that the fit has changed, except for the model's parameters."""
        weights = {id(owner) for weight in model.parameters() for owner in _with_storage(weight)}
        for node, _ in self.changes.changed:
            if id(node) not in weights:
                yield self.walk.visits[id(node)].path


class StateFollower(ABC):
    """Knows how one rank's program was as the fit began to train, and so what the fit has changed.

    A subclass names the training loop's objects, and adds the loop's own state to a save.

    Attributes:
        rooms: The memory that the fit had to spare as it began, by the type of device.
        spilled_and_needed: Lists the holders that have been spilled and are no leak.
    """

    def __init__(self, data: DataFollower, loggers: LoggerRuns, faults: Faults) -> None:
        self._faults = faults
        self._data = data
        self.loggers = loggers
        self._variables = Variables()
        self.nodes = Nodes(self._rules())
        self.load_traces = LoadTraces(self.nodes)
        self._leaks = Leaks(self.nodes)
        self.baseline: Baseline | None = None
        self.rooms: Mapping[str, float] = {}
        self.spilled_and_needed: Callable[[], list[Any]] = list
        self._before_validation: Memento | None = None
        self._at_pass_start: dict[TrackedLoader, Memento] = {}
        self._at_workers_start: dict[TrackedLoader, Memento] = {}
        data.before_pass = partial(self.isolate, self.note_pass)

    @abstractmethod
    def _roots(self) -> dict[str, object]:
        """Name the objects from which all that the fit can change is reached."""

    @abstractmethod
    def _rules(self) -> Rules:
        """Say what of the training loop's own objects is state."""

    @abstractmethod
    def _batches_run(self) -> int:
        """Return how many batches the fit has run in all."""

    def isolate(self, action: Callable[..., object], *arguments: object) -> None:
        """Call one of the methods that read the program. A fault in that costs the restart, and never the fit."""
        self._faults.isolate(Feature.STATE, action, *arguments)

    @property
    def is_readable(self) -> bool:
        """Tell whether there is a baseline, and nothing has failed since in reading the program."""
        return self.baseline is not None and not self._faults.is_off(Feature.STATE)

    def walk(self) -> Walk:
        """Walk the whole program as it is now."""
        return Walk(self._roots(), self.nodes, self._variables)

    def take_baseline(self) -> Walk:
        """Note how the program is just before the first epoch, and return that walk."""
        self.nodes = Nodes(self._rules())  # only now is it known how the optimizers are saved
        walk = self.walk()
        self.baseline = Baseline(walk, self.nodes)
        return walk

    def note_lengths(self) -> Walk:
        """Look at the containers, so that one that has stopped growing is not taken for a leak."""
        walk = self.walk()
        self._leaks.note(walk, self._batches_run())
        return walk

    def note_validation(self) -> None:
        """Remember the program as a validation run begins, since one that is interrupted is run again."""
        self._data.note_validation()
        self._before_validation = Memento(self.note_lengths(), self.nodes)

    def forget_validation(self) -> None:
        """Let go of what `note_validation` has kept, once the run is over."""
        self._before_validation = None

    # The data

    def walk_data(self, *roots: object, enters_datasets: bool = True) -> Walk:
        """Walk what some loaders or iterators hold, but no model and nothing of the training loop's."""

        def may_enter(node: object) -> bool:
            if issubclass(type(node), torch.nn.Module) or self.nodes.is_frameworks(node):
                return False
            return enters_datasets or not issubclass(type(node), Dataset)

        named = {f"data[{index}]": root for index, root in enumerate(roots)}
        return Walk(named, self.nodes, self._variables, may_enter)

    def streams(self, whole: Walk) -> Streams:
        """Return the streams that this process reads. `whole` is a walk of the program just now."""
        assert self.baseline is not None
        iterators = [loader.own_iterator for loader in self._data.tracked]
        maker = tokens.Tokens(self.nodes, self.baseline.paths_in(whole).get)
        return Streams(iterators, self.walk_data(*iterators), maker)

    def note_pass(self, tracked: TrackedLoader, starts_workers: bool) -> None:
        """Remember what a replay of this pass has to start from, which a sampler or a stream is about to change."""
        loader = tracked.loader
        if starts_workers:  # they get a copy
            self._at_workers_start[tracked] = Memento(self.walk_data(loader.dataset, loader.collate_fn), self.nodes)
        if tracked.is_stream and not tracked.worker_count:
            self._at_pass_start[tracked] = Memento(self.walk_data(loader), self.nodes, _MOST_COPIED_OF_A_STREAM)
        elif not tracked.is_stream:
            samplers = self.walk_data(loader.sampler, loader.batch_sampler, enters_datasets=False)
            self._at_pass_start[tracked] = Memento(samplers, self.nodes, math.inf)

    def end_passes(self) -> None:
        """Forget an epoch's passes, so that data which the next epoch replaces is not kept alive."""
        self.load_traces.undo()
        self._at_pass_start.clear()
        loaders = self._data.tracked
        self._at_workers_start = {
            loader: memento
            for loader, memento in self._at_workers_start.items()
            if loader in loaders and loader.loader.persistent_workers
        }

    # Saving

    def _draft(self, in_checkpoint: list[InCheckpoint], *, is_in_step: bool, repeats_validation: bool) -> StateDraft:
        """Find what the fit has changed. Raise `CannotSave` if a validation run that is under way cannot be undone."""
        assert self.baseline is not None
        walk = self.note_lengths()
        keys = dict(_unchanged(in_checkpoint))
        changes = self.baseline.changes(walk, always=() if is_in_step else keys)
        leaks = self._leaks.choose(walk, self._batches_run(), self.rooms, self.spilled_and_needed())
        left = {id(leak.container) for leak in leaks}
        undone = self._changes_to_before_validation() if repeats_validation else []
        return StateDraft(
            walk,
            changes,
            keys,
            leaks,
            undone_validation=[change for change in undone if id(change.node) not in left],
            at_pass_start=[change for change in self._changes_to_pass_start() if id(change.node) not in left],
        )

    def _write(
        self, path: str, world_size: int, draft: StateDraft, loop: dict[str, Any], facts: Callable[[], Facts]
    ) -> None:
        """Add the state of the loaders and the streams to the `loop`'s, and write the file."""
        assert self.baseline is not None
        streams = self.streams(draft.walk)
        loop["loaders"] = [loader.state_dict() for loader in self._data.with_own_state]
        loop["load_traces"] = self.load_traces.pending()
        loop["streams"] = streams.stored(self._weigh_new)
        replayed = {*streams.walk.iterators, *streams.walk.visits}
        sources = Sources(draft.walk, self.baseline.paths_in(draft.walk), draft.keys, draft.leaks, replayed)
        saved = Snapshot(draft.changes.changed, draft.undone_validation, draft.at_pass_start, loop)
        snapshot.write(path, world_size, facts(), saved, self.nodes, sources)

    def _facts(self, draft: StateDraft, checkpoint_folders: list[str], root: str, *, saves_at_once: bool) -> Facts:
        """Collect what a new process has to know before it changes anything.

        Args:
            root: The folder in which the training loop puts its output by default.
            saves_at_once: False if a checkpoint of the user's may still be on its way, on a thread.
        """
        loggers = self.loggers.state()  # first, since it flushes them
        places = Places([*checkpoint_folders, *self.loggers.folders(), root, *current.written_paths()])
        names = self._names_of(places, draft)
        files = current.files_state(is_guards_save=saves_at_once)
        spill_above = MOST_RESTORED * self.rooms.get(HOST, math.inf) if spilled.total() else math.inf
        return Facts(draft.changes.unchanged, names, same_start.script_names(places), files, loggers, spill_above)

    def _names_of(self, places: Places, draft: StateDraft) -> Names:
        """Find the unchanged text that names one of the places, by its token."""
        assert self.baseline is not None
        names = {}
        for key, path in self.baseline.paths_in(draft.walk).items():
            for label, token in draft.changes.unchanged.get(path, {}).items():
                value = draft.walk.visits[key].fields[label]
                if tokens.is_text(token) and (place := places.named_by(value)):
                    names[token] = (value, place)
        return names

    def _weigh_new(self, values: list[Any]) -> int:
        return self._leaks.weigh([value for value in values if not (self.baseline and self.baseline.has(value))])

    def _changes_to_pass_start(self) -> list[Change]:
        tracked = self._data.tracked
        mementos = (kept.get(loader) for kept in (self._at_workers_start, self._at_pass_start) for loader in tracked)
        return [change for memento in mementos if memento is not None for change in memento.changes()]

    def _changes_to_before_validation(self) -> list[Change]:
        memento = self._before_validation
        if memento is None:
            return []
        if lost := memento.lost():
            raise CannotSave(refusals.changed_in_validation(readable(lost)))
        return memento.changes()


def storages_in(entries: Mapping[str, Any], *, is_saved_later: bool) -> list[InCheckpoint]:
    """List the storages in some entries of a checkpoint, so that the state file need not have them again."""
    return [
        InCheckpoint(weakref.ref(storage), key, Buffer(storage).digest() if is_saved_later else None)
        for name, entry in entries.items()
        for key, storage in _whole_storages(entry, (name,))
    ]


def _with_storage(tensor: torch.Tensor) -> list[object]:
    data = tensors.data_of(tensor)
    return [tensor] if data is None else [tensor, data[0]]


def _whole_storages(value: Any, key: Key) -> Iterator[tuple[Key, torch.UntypedStorage]]:
    """Yield the storage of each tensor in plain containers that is all of its storage, with the way to it."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        data = tensors.data_of(value)
        if data is not None and value.is_contiguous() and 0 < value.nbytes == data[0].nbytes():
            yield key, data[0]
    elif issubclass(kind, dict):
        for name, member in dict.items(value):
            if type(name) in (str, int):
                yield from _whole_storages(member, (*key, name))
    elif kind is list and value and not isinstance(value[0], int | float | str):
        for index, member in enumerate(value):
            yield from _whole_storages(member, (*key, index))


def _unchanged(in_checkpoint: list[InCheckpoint]) -> Iterator[tuple[int, Key]]:
    for reference, key, digest in in_checkpoint:
        storage = reference()
        if storage is not None and (digest is None or digest == Buffer(storage).digest()):
            yield id(storage), key
