"""Putting a fit's state back, in a process that has run the script up to the fit's first epoch.

Nothing is loaded sooner. So the start hooks, a search for the learning rate and the sanity check all run as they did
in the first attempt, and none of them can undo what is restored. Then, in this order:

1. `_usable_state_file` refuses a file that is missing, flawed, damaged, or from another world size.
2. `_take_first_start` compares this start's baseline with the first one's, and refuses a difference that matters. It
   gives this start the first one's files, loggers' runs and folder names. Nothing was changed before this step.
3. The training loop reads its checkpoint, and `_load` the state file, which refers to the checkpoint's tensors.
4. The loop calls its hooks for loading, for the sake of state that only its owner can see. An uninterrupted run never
   calls them, so `_undo` takes back whatever else they have changed.
5. The loop sets its counters, and `_write_changes` writes all that the fit had changed, in place.
6. Later, as the epoch's batches begin, `replaying` takes the data back to how it was at its pass's start, lets the
   loaders replay, and takes back what the replay has changed. `mend_streams` checks the result.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import Dataset

from guardtrain.resume import refusals, state_files
from guardtrain.resume.attempt import current
from guardtrain.resume.exact import same_start
from guardtrain.resume.exact.follower import StateFollower
from guardtrain.resume.exact.streams import is_as_good
from guardtrain.resume.keeper import Kinship, RecordKeeper
from guardtrain.resume.position.follower import DataFollower
from guardtrain.resume.position.generators import States, decode
from guardtrain.resume.snapshot import Facts, Snapshot, SnapshotReader
from guardtrain.resume.state.baseline import Change
from guardtrain.resume.state.containers import Removed
from guardtrain.resume.state.left_behind import LeftBehind, reason_of
from guardtrain.resume.state.memento import Memento
from guardtrain.resume.state.tokens import Tokens
from guardtrain.resume.state.walk import Walk, readable
from guardtrain.sensing.process import USE_PROC


class StateRestorer(ABC):
    """Restores one rank's program from a checkpoint and its state file, or refuses on every rank.

    A subclass takes the steps in their order, and does the training loop's share between them.

    Attributes:
        accepted: The paths of values that differ from the first start's, and stay as they are now.
        dropped: The paths of saved state for which the script no longer has a place.
    """

    def __init__(
        self, state: StateFollower, data: DataFollower, keeper: RecordKeeper, rank: int, world_size: int
    ) -> None:
        self._state = state
        self._data = data
        self.keeper = keeper
        self._rank = rank
        self._world_size = world_size
        self._kinship = keeper.kinship
        self._saved = Snapshot([], [], [], {})
        self._has_other_loaders = False
        self.accepted: list[str] = []
        self.dropped: list[str] = []

    @abstractmethod
    def _iterate_anew(self) -> None:
        """Have the loop iterate over the loaders that the fit has now, and take no batch from them yet."""

    @abstractmethod
    def _fetched_ahead(self) -> list[Any]:
        """Return the loop's own list of the batches that it has fetched to see whether the data ends."""

    def _refuse_on_all_ranks(self, reason: str | None) -> None:
        """Raise `JobRefused` on every rank, if any has a reason. It is an all-gather, so every rank has to call it."""
        reasons = [reason]
        if self._world_size > 1:
            reasons = [None] * self._world_size
            torch.distributed.all_gather_object(reasons, reason)
        for found in filter(None, reasons):
            self.keeper.refuse(found)

    # Before the first epoch

    def _usable_state_file(self) -> str:
        path = self.keeper.state_to_load(self._rank)
        self._refuse_on_all_ranks(self._why_unusable(path))
        return str(path)

    def _why_unusable(self, path: str | None) -> str | None:
        header = state_files.read_header(path)
        if header.world_size not in (0, self._world_size):
            return refusals.other_world_size(header.world_size, self._world_size)
        if header.flaw is not None:
            return refusals.inexact(refusals.on_rank(self._rank, header.flaw))
        if self._rank and not state_files.is_undamaged(str(path)):  # rank 0's was checked as it was chosen
            return refusals.damaged_file(str(path))
        return None

    def _take_first_start(self, start: Walk, facts: Facts, barrier: Callable[[], None]) -> None:
        """Check this start against the first, and give it that one's files, folders and runs."""
        assert self._state.baseline is not None
        differences = self._state.baseline.differences(start, facts.start)
        comparison = same_start.compare(differences, self._kinship, facts.names)
        self._refuse_on_all_ranks(refusals.built_differently(comparison.refused) if comparison.refused else None)
        self.accepted = comparison.accepted
        self._refuse_on_all_ranks(self._put_back_files(facts, barrier))
        self._state.loggers.resume(facts.loggers, is_latest=not self.keeper.had_finished)
        self._write(comparison.repairs)
        same_start.give_script_names(facts.script_names, self._kinship)

    def _put_back_files(self, facts: Facts, barrier: Callable[[], None]) -> str | None:
        """Take the script's files back to the checkpoint. Return the refusal if they cannot go back."""
        try:
            current.put_back_files(facts.files, is_finished_fit=self.keeper.had_finished, wait_for_ranks=barrier)
        except current.FilesDiffer as error:
            return str(error)
        return None

    def _load(self, reader: SnapshotReader, start: Walk, checkpoint: dict[str, Any], spill: bool | str) -> None:
        by_path = {visit.path: visit.node for visit in start}
        to_disk = partial(_spill, spill) if spill and USE_PROC else None
        self._saved = reader.load(self._state.nodes, by_path, checkpoint, self.keeper.refuse, to_disk)

    def _undo(self, before: Memento) -> None:
        """Take back what has changed since the memento, except for values that the guard cannot see into."""
        nodes = self._state.nodes
        for node, fields in before.changes():
            now = nodes.read(node)
            nodes.write(node, {label: value for label, value in fields.items() if not nodes.is_opaque(now.get(label))})

    def _write_changes(self, start: Walk, facts: Facts) -> None:
        if self.keeper.is_retry:
            self._write(_without_later_attributes(start, facts, self._saved.changes))
        self._write([*self._saved.changes, *self._saved.undone_validation])
        self._saved = self._saved._replace(changes=[], undone_validation=[])

    def _refuse_dropped_state(self) -> None:
        """Refuse if saved state has no place, although the script cannot have been edited."""
        is_wrong = bool(self.dropped) and self._kinship is Kinship.SAME_RUN
        self._refuse_on_all_ranks(refusals.built_differently(self.dropped) if is_wrong else None)

    def _follow_loaders(self) -> None:
        """Follow the loaders that the restored fit has, which may be those of a later epoch."""
        self._has_other_loaders = self._data.has_other_loaders
        self._data.follow_loaders()
        self._data.restore_validation_workers(self._saved.loop["validation_workers"])

    def _write(self, changes: list[Change]) -> None:
        nodes = self._state.nodes
        for node, fields in changes:
            if type(node) is LeftBehind:
                self.dropped.append(readable(_path_of(node)))
            elif issubclass(type(node), Dataset):
                nodes.write(node, _without_unopened_files(fields, nodes.read(node)))
            else:
                nodes.write(node, fields)

    # The replay of the data

    @contextlib.contextmanager
    def replaying(self, *, is_in_a_pass: bool) -> Iterator[None]:
        """Enclose the replay of the data. It starts from the state of the pass's start, and leaves no trace."""
        state = self._state
        saved = self._saved
        whole = state.walk()
        moved = {id(change.node) for change in saved.at_pass_start}
        restored = [
            Memento((visit for visit in whole if id(visit.node) not in moved), state.nodes),
            Memento((visit for visit in whole if id(visit.node) in moved), state.nodes, math.inf),
        ]
        if is_in_a_pass:
            self._begin_pass()
        else:
            self._write([Change(node, {label: value}) for node, label, value in saved.loop["load_traces"]])
        self._write(saved.at_pass_start)
        saved.at_pass_start.clear()  # which keeps the state file mapped
        for loader in self._data.tracked:
            state.note_pass(loader, starts_workers=loader.worker_count > 0)
        yield
        # A loader that keeps its own state has just been told where it is.
        spared = self._walk_own_states().visits if is_in_a_pass else {}
        changes = (change for memento in restored for change in memento.changes() if id(change.node) not in spared)
        self._write([self._without_what_was_made_again(change) for change in changes])

    @property
    def before_last_fetch(self) -> States:
        """The generators' states as the last batch before the save was fetched."""
        return decode(self._saved.loop["before_last_fetch"])

    def mend_streams(self, *, has_drifted: bool) -> bool:
        """Return whether the replayed streams continue as they would have. Call it after `replaying`."""
        loop = self._saved.loop
        streams = self._state.streams(self._state.walk())
        has_other_batches = streams.mend_batches(self._fetched_ahead(), saved=loop.pop("fetched_ahead"))
        stored = loop.pop("streams")
        if has_drifted or has_other_batches:
            return streams.mend_variables(stored)
        return True

    def _begin_pass(self) -> None:
        loop = self._saved.loop
        with self._state.load_traces.loading(self._walk_own_states(), loop["load_traces"]):
            for loader, loader_state in zip(self._data.with_own_state, loop["loaders"], strict=True):
                loader.load_state_dict(loader_state)
        if self._has_other_loaders or self._data.with_own_state:
            self._iterate_anew()

    def _walk_own_states(self) -> Walk:
        return self._state.walk_data(*self._data.with_own_state)

    def _without_what_was_made_again(self, change: Change) -> Change:
        """Keep the replay's own objects where they are as good as the saved ones, since its iterators refer to them."""
        nodes = self._state.nodes
        now = nodes.read(change.node)
        tokens = Tokens(nodes, lambda key: None)
        fields = {}
        for label, saved in change.fields.items():
            made = now.get(label, Removed)
            are_objects = saved is not Removed and made is not Removed and not nodes.is_constant(made)
            if not (are_objects and is_as_good(made, saved, tokens)):
                fields[label] = saved
        return change._replace(fields=fields)


def _without_unopened_files(fields: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out what a dataset opens when it first needs it, as each of its workers does. It opens that again."""
    unopened = {label for label, value in fields.items() if type(value) is LeftBehind and now.get(label) is None}
    return {label: value for label, value in fields.items() if label not in unopened}


def _without_later_attributes(start: Walk, facts: Facts, changes: list[Change]) -> list[Change]:
    """Return the changes that remove what a model which is used again has gained since its checkpoint."""
    changed = {id(node): fields for node, fields in changes}
    removals = []
    for visit in start:
        if visit.path.startswith("model") and visit.path in facts.start:
            known = {*facts.start[visit.path], *changed.get(id(visit.node), ())}
            later = (label for label in visit.fields if label.startswith(".") and label not in known)
            removals.append(Change(visit.node, dict.fromkeys(later, Removed)))
    return removals


def _path_of(missing: LeftBehind) -> str:
    return reason_of(missing).partition(" is used")[0]


def _spill(option: bool | str, values: list[Any]) -> None:
    from guardtrain.spill.spiller import spill_new  # it loads only on Linux, and few jobs need it

    spill_new(values, option if isinstance(option, str) else None)
