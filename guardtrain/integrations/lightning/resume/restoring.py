"""Putting a fit's state back, in a process that has run the script up to the fit's first epoch.

Nothing is loaded sooner. So `setup`, `on_fit_start`, a search for the learning rate and the sanity check all run as
they did in the first attempt, and none of them can undo what is restored.
"""

import contextlib
import math
import posixpath
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch.utils.data import Dataset

from guardtrain.common.file_tree import list_folder, locate
from guardtrain.integrations.lightning.internals import loading as lightning_loading
from guardtrain.integrations.lightning.internals import position as lightning_position
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.integrations.lightning.internals import state as lightning_state
from guardtrain.integrations.lightning.resume.fit_data import FitData
from guardtrain.integrations.lightning.resume.fit_state import FitState
from guardtrain.integrations.lightning.resume.logger_runs import LoggerRuns
from guardtrain.resume import same_start, snapshot, state_files, words
from guardtrain.resume.attempt import current
from guardtrain.resume.journal import Journal
from guardtrain.resume.position.generators import States, decode
from guardtrain.resume.position.stored import Position, read_position
from guardtrain.resume.same_start import Kinship
from guardtrain.resume.snapshot import Facts, Snapshot
from guardtrain.resume.state.baseline import Change
from guardtrain.resume.state.containers import Removed
from guardtrain.resume.state.hidden import load_unseen
from guardtrain.resume.state.left_behind import LeftBehind, reason_of
from guardtrain.resume.state.memento import Memento
from guardtrain.resume.state.tokens import Tokens
from guardtrain.resume.state.walk import Walk, readable

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Postponed(NamedTuple):
    """A checkpoint that has a state file, and is to be loaded just before the first epoch."""

    path: str
    weights_only: bool | None


class Restoring:
    """Restores one rank's program from a checkpoint and its state file, or refuses on every rank.

    Attributes:
        accepted: The paths of values that differ from the first start's, and stay as they are now.
        dropped: The paths of saved state for which the script no longer has a place.
    """

    def __init__(
        self, trainer: "Trainer", state: FitState, data: FitData, loggers: LoggerRuns, journal: Journal
    ) -> None:
        self._trainer = trainer
        self._state = state
        self._data = data
        self._loggers = loggers
        self._journal = journal
        self._kinship = journal.kinship
        self._saved = Snapshot([], [], [], {})
        self._has_other_loaders = False
        self.accepted: list[str] = []
        self.dropped: list[str] = []

    def restore(self, start: Walk, checkpoint: Postponed) -> Position:
        """Restore all but the data's position, and return that. `start` is the walk that made the baseline."""
        trainer = self._trainer
        path = self._journal.state_to_load(trainer.global_rank)
        self.refuse_if_any(self._why_unusable(path))
        with snapshot.reading(str(path)) as reader:
            self._take_first_start(start, reader.facts)
            self._data.stop()
            at_start = Memento(self._state.walk(), self._state.nodes)
            with lightning_loading.mapping_into_memory(trainer, checkpoint.path, copies_optimizers=self._is_replicated):
                loaded = lightning_state.read_checkpoint(trainer, *checkpoint)
            by_path = {visit.path: visit.node for visit in start}
            self._saved = reader.load(self._state.nodes, by_path, loaded, self._journal.refuse)
            self._let_lightning_load(loaded, start, at_start)
            position = read_position(self._saved.loop["position"])
            lightning_state.load_counters(trainer, self._saved.loop)
            lightning_position.reset_to(trainer, position.place)
            if self._journal.is_retry:
                self._write(_without_later_attributes(start, reader.facts, self._saved.changes))
            self._write([*self._saved.changes, *self._saved.undone_validation])
            self._saved = self._saved._replace(changes=[], undone_validation=[])
        self.refuse_if_any(words.differs(self.dropped) if self.dropped and self._kinship is Kinship.SAME_RUN else None)
        if self._kinship is Kinship.EDITED or not self._is_replicated:
            lightning_state.load_optimizer_settings(trainer, self._saved.loop)
        lightning_state.load_clocks(trainer, self._saved.loop)
        lightning_state.follow_loaders(trainer)
        self._has_other_loaders = self._data.has_other_loaders
        self._data.follow_loaders()
        self._data.restore_validation_workers(self._saved.loop["validation_workers"])
        self.refuse_if_any(self._lost_best_model())
        lightning_state.release_checkpoint(trainer, self._journal.choice.origin if self._journal.choice else None)
        return position

    @contextlib.contextmanager
    def replaying(self, *, is_in_a_pass: bool) -> Iterator[None]:
        """Enclose the replay of the data. It starts from the state of the pass's start, and leaves no trace."""
        state, saved = self._state, self._saved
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
        return decode(self._saved.loop["before_last_fetch"])

    def mend_streams(self, *, has_drifted: bool) -> bool:
        """Return whether the replayed streams go on as they would have. Call it after `replaying`."""
        loop = self._saved.loop
        streams = self._state.streams(self._state.walk())
        return streams.mend(loop.pop("streams"), loop.pop("fetched_ahead"), has_drifted=has_drifted)

    def refuse_if_any(self, reason: str | None) -> None:
        """Raise `JobRefused` on every rank, if any has a reason. Every rank has to call it."""
        reasons = [reason]
        if self._trainer.world_size > 1:
            reasons = [None] * self._trainer.world_size
            torch.distributed.all_gather_object(reasons, reason)
        for found in filter(None, reasons):
            self.refuse(found)

    def refuse(self, reason: str) -> NoReturn:
        self._journal.refuse(reason)

    @property
    def _is_replicated(self) -> bool:
        return lightning_saving.is_replicated(self._trainer)

    def _why_unusable(self, path: str | None) -> str | None:
        trainer = self._trainer
        header = state_files.read_header(path)
        if header.world_size not in (0, trainer.world_size):
            return words.inexact(f"it is from a world size of {header.world_size}, not {trainer.world_size}.")
        if header.flaw is not None:
            return words.inexact(f"on rank {trainer.global_rank}, {header.flaw}")
        if trainer.global_rank and not state_files.is_undamaged(str(path)):
            return words.inexact(f"{path} is damaged.")
        return None

    def _take_first_start(self, start: Walk, facts: Facts) -> None:
        """Check this start against the first, and give it that one's files, folders and runs."""
        assert self._state.baseline is not None
        comparison = same_start.compare(
            self._state.baseline.differences(start, facts.start), self._kinship, facts.names
        )
        self.refuse_if_any(words.differs(comparison.refused) if comparison.refused else None)
        self.accepted = comparison.accepted
        self.refuse_if_any(self._put_back_files(facts))
        self._loggers.carry_on(facts.loggers, is_latest=not self._journal.had_finished)
        self._write(comparison.repairs)
        same_start.give_script_names(facts.script_names, self._kinship)

    def _lost_best_model(self) -> str | None:
        """Name a folder of checkpoints that has been emptied, as by the top of the script."""
        for saver in self._trainer.checkpoint_callbacks if self._trainer.is_global_zero else ():
            best = getattr(saver, "best_model_path", "")
            if best and getattr(saver, "monitor", None) and not list_folder(*locate(posixpath.dirname(best))):
                return words.inexact(f"its best model, {best}, has gone. Do not clear or move that folder.")
        return None

    def _put_back_files(self, facts: Facts) -> str | None:
        try:
            barrier = self._trainer.strategy.barrier
            current.put_back_files(facts.files, is_finished_fit=self._journal.had_finished, wait_for_ranks=barrier)
        except current.FilesDiffer as error:
            return str(error)
        return None

    def _let_lightning_load(self, checkpoint: dict[str, Any], start: Walk, at_start: Memento) -> None:
        """Call the hooks that load a checkpoint, for the sake of state that only its owner can see.

        An uninterrupted run never calls them. So whatever else they have changed is undone.
        """
        trainer, nodes = self._trainer, self._state.nodes
        lightning_state.call_load_hooks(trainer, checkpoint)
        if self._is_replicated:
            load_unseen(trainer.lightning_module, checkpoint["state_dict"], start)
        for node, fields in at_start.changes():
            now = nodes.read(node)
            nodes.write(node, {label: value for label, value in fields.items() if not nodes.is_opaque(now.get(label))})
        if self._kinship is Kinship.EDITED or not self._is_replicated:
            lightning_state.load_weights(trainer, checkpoint)  # which also says if the layers no longer fit
        if not self._is_replicated:
            lightning_state.load_optimizers(trainer)

    def _write(self, changes: list[Change]) -> None:
        nodes = self._state.nodes
        for node, fields in changes:
            if type(node) is LeftBehind:
                self.dropped.append(readable(_path_of(node)))
                continue
            if issubclass(type(node), Dataset):
                # A dataset that opens a file when it first needs it, as each of its workers does, opens it again.
                now = nodes.read(node)
                unopened = {
                    label for label, value in fields.items() if type(value) is LeftBehind and now.get(label) is None
                }
                fields = {label: value for label, value in fields.items() if label not in unopened}
            nodes.write(node, fields)

    def _begin_pass(self) -> None:
        trainer, state, loop = self._trainer, self._state, self._saved.loop
        with state.load_traces.loading(self._walk_own_states(), loop["load_traces"]):
            for loader, loader_state in zip(self._data.with_own_state, loop["loaders"], strict=True):
                loader.load_state_dict(loader_state)
        if self._has_other_loaders or self._data.with_own_state:
            with self._data.beginning_epoch():
                lightning_state.begin_pass(trainer, loop)

    def _walk_own_states(self) -> Walk:
        return self._state.walk_data(*self._data.with_own_state)

    def _without_what_was_made_again(self, change: Change) -> Change:
        """Keep the replay's own objects where they are as good, since its iterators refer to those."""
        nodes = self._state.nodes
        now = nodes.read(change.node)
        content_of: Callable[[object], str] = Tokens(nodes, lambda key: None).of_content

        def is_made_again(saved: object, made: object) -> bool:
            if saved is Removed or made is Removed or nodes.is_constant(made):
                return False
            return type(saved) is LeftBehind or content_of(saved) == content_of(made)

        fields = change.fields.items()
        return change._replace(fields={k: v for k, v in fields if not is_made_again(v, now.get(k, Removed))})


def _without_later_attributes(start: Walk, facts: Facts, changes: list[Change]) -> list[Change]:
    """Remove what a model that is used again has gained since its checkpoint."""
    changed = {id(node): fields for node, fields in changes}
    removals = []
    for visit in (visit for visit in start if visit.path.startswith("model") and visit.path in facts.start):
        known = {*facts.start[visit.path], *changed.get(id(visit.node), ())}
        later = (label for label in visit.fields if label.startswith(".") and label not in known)
        removals.append(Change(visit.node, dict.fromkeys(later, Removed)))
    return removals


def _path_of(missing: LeftBehind) -> str:
    return reason_of(missing).partition(" is used")[0]
