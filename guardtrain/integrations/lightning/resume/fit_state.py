"""Following the program's state through one fit, and saving it beside each checkpoint."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import Dataset

from guardtrain.common.faults import Faults, Feature
from guardtrain.common.sizes import MIB
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import metrics as lightning_metrics
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.integrations.lightning.internals import state as lightning_state
from guardtrain.integrations.lightning.resume.fit_data import FitData
from guardtrain.integrations.lightning.resume.logger_runs import LoggerRuns
from guardtrain.integrations.lightning.resume.streams import Streams
from guardtrain.resume import same_start, snapshot
from guardtrain.resume.attempt import current
from guardtrain.resume.position.loader import TrackedLoader
from guardtrain.resume.position.stored import Place, Position, as_plain_data
from guardtrain.resume.same_start import Places
from guardtrain.resume.snapshot import Facts, Snapshot
from guardtrain.resume.state import kinds, tensors, tokens
from guardtrain.resume.state.baseline import Baseline, Change, Changes
from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.hidden import check_recurrent_dropout
from guardtrain.resume.state.leaks import Leaks
from guardtrain.resume.state.load_traces import LoadTraces
from guardtrain.resume.state.memento import Memento
from guardtrain.resume.state.nodes import Nodes
from guardtrain.resume.state.pickling import CannotSave, Key, Sources
from guardtrain.resume.state.settings import TorchSettings
from guardtrain.resume.state.variables import Variables
from guardtrain.resume.state.walk import Walk, readable

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_MOST_COPIED_OF_A_STREAM = 64 * MIB
_ONLY_CHANGED_BETWEEN_STEPS = ("trainer", "optimizer", "scheduler")


class InCheckpoint(NamedTuple):
    """A storage that a checkpoint has, and its digest then if it may change before the state is saved."""

    storage: "weakref.ref[torch.UntypedStorage]"
    key: Key
    digest: str | None


class FitState:
    """Knows how one rank's program was as the fit began to train, and so what the fit has changed.

    Attributes:
        rooms: The memory that the fit had to spare as it began, by the type of device.
    """

    def __init__(self, trainer: "Trainer", data: FitData, loggers: LoggerRuns, faults: Faults) -> None:
        self._faults = faults
        self._trainer = trainer
        self._data = data
        self._loggers = loggers
        self._settings = TorchSettings()
        self._variables = Variables()
        kinds.adopt([trainer.lightning_module, getattr(trainer, "datamodule", None), *trainer.callbacks])  # type: ignore[attr-defined]
        self.nodes = Nodes(lightning_state.rules(trainer))
        self.load_traces = LoadTraces(self.nodes)
        self._leaks = Leaks(self.nodes)
        self.baseline: Baseline | None = None
        self.rooms: Mapping[str, float] = {}
        self._before_validation: Memento | None = None
        self._at_pass_start: dict[TrackedLoader, Memento] = {}
        self._at_workers_start: dict[TrackedLoader, Memento] = {}
        data.before_pass = partial(self.look, self.note_pass)

    def look(self, action: Callable[..., object], *arguments: object) -> None:
        """Call one of the methods that read the program. A fault in that costs the restart, and never the fit."""
        self._faults.isolate(Feature.STATE, action, *arguments)

    def walk(self) -> Walk:
        return Walk(lightning_state.roots(self._trainer, self._settings), self.nodes, self._variables)

    def begin(self) -> Walk:
        """Take the baseline. Call it just before the first epoch."""
        self.nodes = Nodes(lightning_state.rules(self._trainer))  # only now is it known how the optimizers are saved
        walk = self.walk()
        self.baseline = Baseline(walk, self.nodes)
        return walk

    def note_lengths(self) -> Walk:
        """Look at the containers, so that one that has stopped growing is not taken for a leak."""
        walk = self.walk()
        self._leaks.note(walk, lightning_state.total_batches(self._trainer))
        return walk

    def note_validation(self) -> None:
        """Call before each validation run. One that is interrupted is run again from its start."""
        self._data.note_validation()
        self._before_validation = Memento(self.note_lengths(), self.nodes)

    def forget_validation(self) -> None:
        self._before_validation = None

    def end_passes(self) -> None:
        """Call after each epoch, so that data which the next one replaces is not kept alive."""
        self.load_traces.undo()
        self._at_pass_start.clear()
        loaders = self._data.tracked
        self._at_workers_start = {
            loader: memento
            for loader, memento in self._at_workers_start.items()
            if loader in loaders and loader.loader.persistent_workers
        }

    # The data

    def walk_data(self, *roots: object, enters_datasets: bool = True) -> Walk:
        def may_enter(node: object) -> bool:
            if issubclass(type(node), torch.nn.Module) or self.nodes.is_frameworks(node):
                return False
            return enters_datasets or not issubclass(type(node), Dataset)

        return Walk(
            {f"data[{index}]": root for index, root in enumerate(roots)}, self.nodes, self._variables, may_enter
        )

    def streams(self, whole: Walk) -> Streams:
        assert self.baseline is not None
        iterators = [loader.own_iterator for loader in self._data.tracked]
        maker = tokens.Tokens(self.nodes, self.baseline.paths_in(whole).get)
        return Streams(self._trainer, iterators, self.walk_data(*iterators), maker)

    def _weigh_new(self, values: list[Any]) -> int:
        return self._leaks.weigh([value for value in values if not (self.baseline and self.baseline.has(value))])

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

    def _changes_to_pass_start(self) -> list[Change]:
        tracked = self._data.tracked
        mementos = (kept.get(loader) for kept in (self._at_workers_start, self._at_pass_start) for loader in tracked)
        return [change for memento in mementos if memento is not None for change in memento.changes()]

    # Saving

    def find_in(self, checkpoint: dict[str, Any], *, is_saved_later: bool) -> list[InCheckpoint]:
        """List the tensors that a checkpoint has, so that the state need not have them again."""
        trainer = self._trainer
        if not lightning_saving.is_replicated(trainer):
            return []
        parts = dict(checkpoint)
        if not trainer.is_global_zero:  # the file is rank 0's, and has only these in common with this rank
            weights = dict(trainer.lightning_module.named_parameters())
            parts = {
                "state_dict": {name: tensor for name, tensor in checkpoint["state_dict"].items() if name in weights},
                "optimizer_states": checkpoint.get("optimizer_states"),
            }
        return [
            InCheckpoint(weakref.ref(storage), key, Buffer(storage).digest() if is_saved_later else None)
            for name in ("state_dict", "optimizer_states", "callbacks")
            for key, storage in _whole_storages(parts.get(name), (name,))
        ]

    def save(self, path: str, place: Place, in_checkpoint: list[InCheckpoint]) -> None:
        """Write this rank's state file. Raise `CannotSave` if a resume from it would not be exact."""
        trainer = self._trainer
        if self.baseline is None or self._faults.is_off(Feature.STATE):
            raise CannotSave("the guard could not read the program's state.")
        self._check_place(place)
        check_recurrent_dropout(trainer.lightning_module)
        walk = self.note_lengths()
        keys = dict(_unchanged(in_checkpoint))
        is_in_step = lightning_saving.is_in_step(trainer)
        changes = self.baseline.changes(walk, always=() if is_in_step else keys)
        if is_in_step:
            self._check_failed_step(walk, changes)
        if is_in_step or not self._has_pending_gradients():
            self._drop_gradients(changes)
        leaks = self._leaks.choose(walk, lightning_state.total_batches(trainer), self.rooms)
        left = {id(leak.container) for leak in leaks}
        undone, at_pass_start = (
            [change for change in part if id(change.node) not in left]
            for part in (self._changes_to_before_validation(place), self._changes_to_pass_start())
        )
        position = Position(replace(place, monitored={}), [self._data.position_at(place)] * trainer.world_size, True)
        loop = {**lightning_state.loop_state(trainer), "position": as_plain_data(position)}
        loop["before_last_fetch"] = self._data.before_last_fetch(place)
        loop["validation_workers"] = self._data.validation_workers()
        streams = self.streams(walk)
        loop["loaders"] = [loader.state_dict() for loader in self._data.with_own_state]
        loop["load_traces"] = self.load_traces.pending()
        loop["streams"] = streams.stored(self._weigh_new)
        replayed = {*streams.walk.iterators, *streams.walk.visits}
        sources = Sources(walk, self.baseline.paths_in(walk), keys, leaks, replayed)
        saved = Snapshot(changes.changed, undone, at_pass_start, loop)
        snapshot.write(path, trainer.world_size, self._facts(walk, changes), saved, self.nodes, sources)

    def _facts(self, walk: Walk, changes: Changes) -> Facts:
        trainer = self._trainer
        loggers = self._loggers.state()  # first, since it flushes them
        savers = [str(folder) for saver in trainer.checkpoint_callbacks if (folder := getattr(saver, "dirpath", None))]
        places = Places([*savers, *self._loggers.folders(), trainer.default_root_dir, *current.written_paths()])
        assert self.baseline is not None
        paths = self.baseline.paths_in(walk)
        names = {}
        for key, path in paths.items():
            for label, token in changes.unchanged.get(path, {}).items():
                value = walk.visits[key].fields[label]
                if tokens.is_text(token) and (place := places.named_by(value)):
                    names[token] = (value, place)
        # A checkpoint of the user's may still be on its way, on a thread.
        files = current.files_state(is_guards_save=lightning_saving.async_writer(trainer) is None)
        return Facts(changes.unchanged, names, same_start.script_names(places), files, loggers)

    def _check_place(self, place: Place) -> None:
        if self._data.with_own_state and lightning_saving.is_in_step(self._trainer):
            raise CannotSave("it was saved in mid-step, when the loader had moved past that step's batches.")
        if place.is_last or place.is_between_epochs:
            return
        if obstacle := self._data.obstacle:
            raise CannotSave(f"{obstacle}, so its data cannot be taken back to the middle of an epoch.")
        if self._data.with_own_state and self._data.tracked and math.isinf(self._trainer.num_training_batches):
            raise CannotSave(
                "only some of its loaders have a state_dict, and one has no length. Give each of them one."
            )

    def _check_failed_step(self, walk: Walk, changes: Changes) -> None:
        """A step can be run again only if it is known to have changed nothing, and so if no step ever has."""
        if lightning_metrics.epoch_sums(self._trainer):
            raise CannotSave("it was saved in mid-step, when self.log may have counted that step already.")
        weights = {id(part) for weight in self._trainer.lightning_module.parameters() for part in _with_storage(weight)}
        for node, _ in changes.changed:
            path = walk.visits[id(node)].path
            root = walk.roots.get(path.partition(".")[0])
            is_lightnings = root is not None and lightning_state.is_lightnings(root)
            if not (id(node) in weights or is_lightnings or path.startswith(_ONLY_CHANGED_BETWEEN_STEPS)):
                raise CannotSave(f"it was saved in mid-step, when that step may have changed {readable(path)} already.")

    def _changes_to_before_validation(self, place: Place) -> list[Change]:
        memento = self._before_validation
        if memento is None or place.next != "validation":
            return []
        if lost := memento.lost():
            raise CannotSave(f"it was saved in a validation run, which had changed {readable(lost)} already.")
        return memento.changes()

    def _has_pending_gradients(self) -> bool:
        """Tell whether the next step may add to the gradients, and does not begin by clearing them."""
        model = self._trainer.lightning_module
        clears_its_own_way = not lightning_state.is_lightnings_method(model, "optimizer_zero_grad")
        return not model.automatic_optimization or clears_its_own_way or lightning.is_accumulating(self._trainer)

    def _drop_gradients(self, changes: Changes) -> None:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        cleared = {id(parameter) for group in groups for parameter in group["params"]}
        for node, fields in changes.changed:
            if id(node) in cleared:
                fields.pop(tensors.GRADIENT, None)


def _with_storage(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor, *(tensors.data_of(tensor) or ())[:1]


def _whole_storages(value: Any, key: Key) -> Iterator[tuple[Key, torch.UntypedStorage]]:
    """Give the storage of each tensor in plain containers that is all of its storage, with the way to it."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        data = tensors.data_of(value)
        if data is not None and value.is_contiguous() and 0 < value.nbytes == data[0].nbytes():
            yield key, data[0]
    elif issubclass(kind, dict):
        for name, part in dict.items(value):
            yield from _whole_storages(part, (*key, name)) if type(name) in (str, int) else ()
    elif kind is list and value and not isinstance(value[0], int | float | str):
        for index, part in enumerate(value):
            yield from _whole_storages(part, (*key, index))


def _unchanged(in_checkpoint: list[InCheckpoint]) -> Iterator[tuple[int, Key]]:
    for reference, key, digest in in_checkpoint:
        storage = reference()
        if storage is not None and (digest is None or digest == Buffer(storage).digest()):
            yield id(storage), key
