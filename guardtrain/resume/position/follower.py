"""Following all of a fit's loaders and generators, so that a checkpoint can say where they were."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from guardtrain.patching.patches import Patches
from guardtrain.resume.position.digests import digest
from guardtrain.resume.position.generators import Encoded, Generators, States, encode
from guardtrain.resume.position.loader import TrackedLoader
from guardtrain.resume.position.selections import index_lists
from guardtrain.resume.position.stored import EpochSums, Place, RankPosition
from guardtrain.resume.position.workers import ValidationWorkers, WorkerStates
from guardtrain.torch_internals import dataloader

ValidatorStates = dict[int, dict[int, Encoded]]  # by the validation loader's index, and then by the worker's
# What is noted before a fetch: the batches taken so far, and the makings of a `_Moment`. A plain tuple is cheapest.
_Fetch = tuple[int, Callable[[], States], dict[TrackedLoader, WorkerStates]]


class _Moment(NamedTuple):
    """The states of the generators at one moment: this process's, and those of each followed loader's workers."""

    states: States
    workers: dict[TrackedLoader, WorkerStates]


def is_stateful(loader: object) -> bool:
    """Tell whether a loader can save and load its own position."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class DataFollower(ABC):
    """Follows the loaders and the random generators of one fit, on one rank.

    A subclass says where the training loop keeps its loaders, and has the loop iterate over `iterables` instead.

    Args:
        patches: Takes the patches of the validation loaders.
        is_thorough: Whether it also keeps the generators of workers, and those before each batch.

    Attributes:
        loaders: The tracker of each training loader, or None for a loader that keeps its own state.
        iterables: What the loop iterates over: a tracker, or else the loader itself.
        at_loading: The generators' states as the loaders were made. If set before that, they are made under these.
        left_out: The epoch's batches that a resume counted as done, with no data taken for them.
        before_pass: Given to each `TrackedLoader`, which calls it before a pass.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device, patches: Patches, *, is_thorough: bool) -> None:
        self._model = model
        self._device = device
        self._patches = patches
        self._is_thorough = is_thorough
        self.generators = Generators({}, device)
        self.loaders: list[TrackedLoader | None] = []
        self.iterables: list[Any] = []
        self.at_loading: States = {}
        self.left_out = 0
        self.before_pass: Callable[[TrackedLoader, bool], None] | None = None
        self._before_fetch: deque[_Fetch] = deque()
        self._with_workers: list[TrackedLoader] = []
        self._before_validation: States = {}
        self._validators: dict[int, ValidationWorkers] = {}
        self._validators_before_validation: ValidatorStates = {}

    @abstractmethod
    def training_loaders(self) -> list[Any]:
        """List the training loaders that the fit has now."""

    @abstractmethod
    def validation_loaders(self) -> list[Any]:
        """List the validation loaders that the fit has now."""

    @abstractmethod
    def _batches_a_step(self) -> int:
        """Return how many batches go into one optimizer step."""

    # The training loaders

    @property
    def tracked(self) -> list[TrackedLoader]:
        """The trackers that follow a loader."""
        return [tracker for tracker in self.loaders if tracker is not None]

    @property
    def with_own_state(self) -> list[Any]:
        """The loaders that are left to their `state_dict`."""
        pairs = zip(self.training_loaders(), self.loaders, strict=False)
        return [loader for loader, tracker in pairs if tracker is None]

    @property
    def sizes(self) -> list[list[int | None] | None]:
        """The sizes on which each loader's passes depend, or None for a loader that keeps its own state."""
        return [None if tracker is None else tracker.size for tracker in self.loaders]

    @property
    def has_other_loaders(self) -> bool:
        """Tell whether the fit's loaders are no longer those that are followed."""
        followed = (loader.loader if isinstance(loader, TrackedLoader) else loader for loader in self.iterables)
        return list(map(id, followed)) != list(map(id, self.training_loaders()))

    def selection(self) -> str:
        """Digest the indices that pick the training samples out of their datasets."""
        return digest([digest(indices) for indices in index_lists([tracker.loader for tracker in self.tracked])])

    def follow_loaders(self) -> None:
        """Look for the generators again, and follow the loaders that the fit has now."""
        if self.has_other_loaders:
            self._forget_loaders()
            self._make_trackers()
        else:
            self.generators.look_in(self._owners())

    def leave_to_itself(self, tracker: TrackedLoader) -> None:
        """Rely on the loader's own state from now on, if it has one and no workers."""
        if tracker.if_nothing_drawn is not None:
            tracker.stop_following()
            self.loaders[self.loaders.index(tracker)] = None
            self._watch_fetches()

    def stop(self) -> None:
        """End the pass that the loop has begun, so that none of its code runs once the fit's state is restored."""
        for tracker in self._all_trackers:
            tracker.stop()
        self._before_fetch.clear()

    def close(self) -> None:
        """Let go of all loaders, so that their workers can end."""
        self._validators = {}
        self._forget_loaders()

    @property
    def _all_trackers(self) -> list[TrackedLoader]:
        """The trackers, with those that no longer follow their loaders."""
        return [loader for loader in self.iterables if isinstance(loader, TrackedLoader)]

    def _forget_loaders(self) -> None:
        for tracker in self._all_trackers:
            tracker.close()
        self.loaders = []
        self.iterables = []
        self._with_workers = []
        self._before_fetch.clear()

    def _is_left_to_itself(self, loader: object) -> bool:
        """Tell whether a loader's own state is relied on from the start.

        That state has no global generator, and none of the workers'. So if a resume has to be exact, the loader is
        followed until it has been seen to need neither.
        """
        return not self._is_thorough and is_stateful(loader)

    def _owners(self) -> dict[str, object]:
        """Name the objects in which generators are looked for."""
        owners: dict[str, object] = {"model": self._model}
        for index, loader in enumerate(self.training_loaders()):
            if not self._is_left_to_itself(loader):
                owners[f"loader{index}"] = loader
        return owners

    def _make_trackers(self) -> None:
        loaders = self.training_loaders()
        self.generators = Generators(self._owners(), self._device)
        self.loaders = [self._tracker_for(loader) for loader in loaders]
        pairs = zip(self.loaders, loaders, strict=True)
        self.iterables = [loader if tracker is None else tracker for tracker, loader in pairs]
        self._watch_fetches()

    def _tracker_for(self, loader: object) -> TrackedLoader | None:
        if self._is_left_to_itself(loader):
            return None
        tracker = TrackedLoader(loader, generators=self.generators, is_thorough=self._is_thorough)
        tracker.before_pass = self.before_pass
        if is_stateful(loader) and not getattr(loader, "num_workers", 0):
            tracker.if_nothing_drawn = self.leave_to_itself
        return tracker

    def _watch_fetches(self) -> None:
        self._with_workers = [tracker for tracker in self.tracked if tracker.worker_count]
        draws_here = any(tracker.is_stream and not tracker.worker_count for tracker in self.tracked)
        if self.tracked and (self._is_thorough or draws_here):
            self.tracked[0].before_fetch = self._note_fetch

    def _note_fetch(self, taken: int) -> None:
        """Keep the generators' states before each batch of the step under way, which may have to be run again."""
        kept = self._before_fetch
        if kept and kept[-1][0] >= taken:
            kept.clear()
        if len(kept) > self._batches_a_step() + 1:
            kept.popleft()
        workers = {}
        for tracker in self._with_workers:
            workers[tracker] = tracker.worker_states()
        kept.append((taken, self.generators.read_later(), workers))

    def _moment_before_fetch(self, taken: int) -> _Moment | None:
        """Return the generators' states as the batch after so many was fetched, if they are still known."""
        for noted, read_states, workers in self._before_fetch:
            if noted == taken:
                return _Moment(read_states(), workers)
        return None

    # The position

    def _position_at(
        self,
        place: Place,
        sums: EpochSums,
        *,
        is_replayable: bool,
        fetches_ahead: bool,
        is_validating: bool,
        is_step_unfinished: bool,
    ) -> RankPosition:
        """Describe the data and the generators as they were at the place, which may lie a few batches back."""
        taken = place.batches - self.left_out
        is_over = place.is_last or place.is_between_epochs
        workers = {tracker: tracker.worker_states(is_over=is_over) for tracker in self._with_workers}
        now = _Moment(self.generators.read(), workers)
        at_fetch = now if is_over else self._moment_before_fetch(taken) or now
        at_place = at_fetch
        if fetches_ahead and not is_over:  # such a loop runs a batch only once it has fetched the next
            at_place = self._moment_before_fetch(taken + 1) or now
        states = at_place.states
        if place.next == "validation" and is_validating:
            states = self._before_validation
        passes = [
            tracker.stored(taken, at_fetch.workers.get(tracker, {})) if tracker is not None and is_replayable else None
            for tracker in self.loaders
        ]
        validators = enumerate(self.validation_loaders())
        return RankPosition(
            sizes=self.sizes,
            passes=passes,
            selection=self.selection(),
            taken=taken,
            states=encode(states),
            at_loading=encode(self.at_loading),
            at_prefetch=encode(at_fetch.states) if fetches_ahead and at_fetch is not now else {},
            is_exact=at_place is not now or not is_step_unfinished,
            waiting_validators=[index for index, loader in validators if dataloader.has_waiting_workers(loader)],
            sums=sums,
        )

    def before_last_fetch(self, place: Place) -> Encoded:
        """Return the generators' states as the last batch that is done was fetched, if they are still known."""
        moment = self._moment_before_fetch(place.batches - self.left_out - 1)
        return encode(moment.states) if moment else {}

    # The validation loaders

    def note_validation(self) -> None:
        """Remember the generators as a validation run begins, since one that is interrupted is run again."""
        self._before_validation = self.generators.read()
        self._validators_before_validation = self.validation_workers(is_validating=False)

    def validation_workers(self, *, is_validating: bool) -> ValidatorStates:
        """Return the states of each validation loader's persistent workers, as the last whole run has left them."""
        if is_validating:
            return self._validators_before_validation
        return {index: validator.stored() for index, validator in self._validators.items()}

    def restore_validation_workers(self, stored: ValidatorStates) -> None:
        """Give the validation loaders' persistent workers the states that `validation_workers` has returned."""
        self._follow_validators()
        for index in stored.keys() & self._validators.keys():
            self._validators[index].restore(stored[index])

    def forget_sanity_check(self) -> None:
        """Drop what the validation workers have reported so far, since every start runs the sanity check."""
        for validator in self._validators.values():
            validator.forget()

    def start_validators(self, loaders: list[Any]) -> None:
        """Start these loaders' workers now. A validation run would draw a seed for them, and shift all later draws."""
        with self.generators.kept():
            for loader in loaders:
                iter(loader)

    def _follow_validators(self) -> None:
        for index, loader in enumerate(self.validation_loaders()):
            is_followed = index in self._validators and self._validators[index].loader is loader
            if not is_followed and not self._is_trained_on(loader) and dataloader.would_keep_workers(loader):
                self._validators[index] = ValidationWorkers(loader)
                self._patches.wrap(loader, dataloader.MAKE_ITERATOR, self._validators[index].start)

    def _is_trained_on(self, loader: object) -> bool:
        return any(loader is other for other in self.training_loaders())

    def _waiting_validators(self) -> list[Any]:
        waiting = filter(dataloader.has_waiting_workers, self.validation_loaders())
        return [loader for loader in waiting if not self._is_trained_on(loader)]

    # New workers

    def _has_workers_to_recycle(self) -> bool:
        return any(tracker.can_recycle for tracker in self.tracked) or bool(self._waiting_validators())

    def _recycle(self, salt: int, *, is_iterated: bool) -> bool:
        """Replace the workers. Return whether the new ones continue the random streams of the old.

        Args:
            is_iterated: Whether the loop takes its batches from the trackers. If not, only validation gets new workers.
        """
        for validator in self._validators.values():
            if validator.stored():
                validator.restore(validator.stored())
        waiting = self._waiting_validators()
        for loader in waiting:
            dataloader.stop_workers(loader)
        for tracker in self.tracked:
            if tracker.can_recycle and is_iterated:
                tracker.recycle(salt=salt)
        self.start_validators(waiting)
        return self._is_thorough and not waiting
