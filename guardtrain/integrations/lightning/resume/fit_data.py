"""Following a Trainer's training loaders and generators, so that a checkpoint can say where they were."""

import contextlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain.common.faults import Faults, Feature
from guardtrain.integrations.lightning.internals import loading as lightning_loading
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import metrics as lightning_metrics
from guardtrain.integrations.lightning.internals import position as lightning_position
from guardtrain.patching.wrapping import wrap
from guardtrain.resume.position.digests import digest
from guardtrain.resume.position.generators import Encoded, Generators, States, encode
from guardtrain.resume.position.loader import TrackedLoader
from guardtrain.resume.position.selections import index_lists
from guardtrain.resume.position.stored import Place, RankPosition
from guardtrain.resume.position.validation_workers import ValidationWorkers
from guardtrain.resume.position.workers import WorkerStates
from guardtrain.torch_internals import dataloader as loader_internals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class _Moment(NamedTuple):
    states: States
    workers: list[WorkerStates]


class FitData:
    """One fit's, from its `setup` on: a scheduler's `estimated_stepping_batches` may make the loaders at any time.

    Args:
        is_thorough: Whether it also keeps the generators of workers, and those before each batch.

    Attributes:
        loaders: None for each that keeps its own state.
        at_loading: The generators' states as the loaders were made. If set before that, they are made under these.
        left_out: The epoch's batches that a resume counted as done, with no data taken for them.
        on_epoch_batches: Called once, just before an epoch's first batch is fetched.
        before_pass: That of each `TrackedLoader`.
    """

    def __init__(self, trainer: "Trainer", faults: Faults, *, is_thorough: bool) -> None:
        self._trainer, self._faults, self._is_thorough = trainer, faults, is_thorough
        self.generators = Generators({}, trainer.strategy.root_device)
        self.loaders: list[TrackedLoader | None] = []
        self.at_loading: States = {}
        self.left_out = 0
        self.on_epoch_batches: Callable[[], None] | None = None
        self.before_pass: Callable[[TrackedLoader, bool], None] | None = None
        self._iterables: list[Any] = []
        self._before_fetch: deque[tuple[int, _Moment]] = deque()
        self._before_validation: States = {}
        self._workers_before_validation: dict[int, dict[int, Encoded]] = {}
        self._swapped = contextlib.ExitStack()
        self._undo = lightning_position.hook_into_data(
            trainer, load=self._load, before_iterating=self._track, run_epoch=self._run_epoch
        )

        self._validators: dict[int, ValidationWorkers] = {}
        if is_thorough:
            self._undo.append(lightning_position.after_loading_validation_data(trainer, self._follow_validators))

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._validators = {}
        self._forget_loaders()

    def unload(self) -> None:
        """Have the loaders made again, under the generators' states that `at_loading` has by then."""
        if lightning.train_loaders(self._trainer):
            lightning_loading.unload_training_data(self._trainer)
            self._forget_loaders()

    def stop(self) -> None:
        """End the pass that Lightning has begun, so that none of its code runs once the fit's state is restored."""
        for loader in self._all_trackers:
            loader.stop()
        self._before_fetch.clear()

    def _forget_loaders(self) -> None:
        for loader in self._all_trackers:
            loader.close()
        self.loaders, self._iterables = [], []

    @property
    def _all_trackers(self) -> list[TrackedLoader]:
        """Also those that no longer follow their loaders."""
        return [loader for loader in self._iterables if isinstance(loader, TrackedLoader)]

    @property
    def tracked(self) -> list[TrackedLoader]:
        return [each for each in self.loaders if each is not None]

    @property
    def obstacle(self) -> str | None:
        """Why the loaders that keep no state cannot be taken to a position, if so."""
        trainer = self._trainer
        if lightning_position.hands_over_the_iterator(trainer):
            return "training_step fetches its own batches"
        if len(self.with_own_state) == len(lightning.train_loaders(trainer)):
            return None
        is_followed = lightning_position.is_iterating_over(trainer, self._iterables)
        if self._faults.is_off(Feature.POSITION) or not (
            is_followed and all(each.is_replayable for each in self.tracked)
        ):
            return "the guard did not see the DataLoader begin"
        return None if all(each.is_in_order for each in self.tracked) else "the DataLoader has in_order=False"

    @property
    def has_other_loaders(self) -> bool:
        """Whether the fit's loaders are no longer those that are followed."""
        followed = (loader.loader if isinstance(loader, TrackedLoader) else loader for loader in self._iterables)
        return list(map(id, followed)) != list(map(id, lightning.train_loaders(self._trainer)))

    def beginning_epoch(self) -> contextlib.ExitStack:
        """Within it, an `iter` of Lightning's begins the epoch's data."""
        if self.has_other_loaders:
            self._faults.isolate(Feature.POSITION, self._make_trackers)
        if self.tracked and not self._faults.is_off(Feature.POSITION):
            self._swapped.callback(lightning_position.iterate_over(self._trainer, self._iterables))
            for each in self.tracked:
                each.is_epoch_start = True
                self._swapped.callback(setattr, each, "is_epoch_start", False)
        return self._swapped

    def note_validation(self) -> None:
        """Call before each of the fit's validation runs."""
        self._before_validation = self.generators.read()
        self._workers_before_validation = {index: validator.stored() for index, validator in self._validators.items()}

    def position_at(self, place: Place) -> RankPosition:
        trainer, taken = self._trainer, place.batches - self.left_out
        is_over, is_ahead = place.is_last or place.is_between_epochs, lightning_position.fetches_ahead(trainer)
        earlier = {} if is_over else dict(self._before_fetch)
        now = _Moment(self.generators.read(), [each.worker_states(is_over=is_over) for each in self.tracked])
        at_fetch, moment = earlier.get(taken, now), earlier.get(taken + is_ahead, now)
        states = self._before_validation if place.next == "validation" and trainer.validating else moment.states
        workers = dict(zip(self.tracked, at_fetch.workers, strict=True))
        is_known = self.obstacle is None
        validators = enumerate(lightning.evaluation_loaders(trainer, "fit"))
        return RankPosition(
            sizes=[None if each is None else each.size for each in self.loaders],
            passes=[
                None if each is None or not is_known else each.stored(taken, workers[each]) for each in self.loaders
            ],
            selection=self.selection(),
            taken=taken,
            states=encode(states),
            at_loading=encode(self.at_loading),
            at_prefetch=encode(at_fetch.states) if is_ahead and at_fetch is not now else {},
            is_exact=moment is not now or not lightning_position.is_step_unfinished(trainer),
            waiting_validators=[at for at, each in validators if loader_internals.has_waiting_workers(each)],
            sums={} if place.is_between_epochs else lightning_metrics.epoch_sums(trainer),
        )

    def before_last_fetch(self, place: Place) -> Encoded:
        """Return the generators' states as the last batch that is done was fetched, if they are still known."""
        moment = dict(self._before_fetch).get(place.batches - self.left_out - 1)
        return encode(moment.states) if moment else {}

    def selection(self) -> str:
        """A digest of the indices that pick the training samples out of their datasets."""
        return digest([digest(indices) for indices in index_lists([each.loader for each in self.tracked])])

    def can_recycle(self) -> bool:
        return not lightning_position.hands_over_the_iterator(self._trainer) and (
            any(each.can_recycle for each in self.tracked) or bool(self._waiting_validators())
        )

    def recycle(self) -> bool:
        """Replace the workers. Returns whether the new ones carry on the random streams of the old."""
        followed = [validator for validator in self._validators.values() if validator.stored()]
        for validator in followed:
            validator.restore(validator.stored())
        waiting = self._waiting_validators()
        for each in waiting:
            loader_internals.stop_workers(each)
        for each in self.tracked:
            if each.can_recycle and lightning_position.is_iterating_over(self._trainer, self._iterables):
                each.recycle(salt=1 + lightning.current_step(self._trainer))
        self.start_validators(waiting)
        return self._is_thorough and not waiting

    def start_validators(self, loaders: list[Any]) -> None:
        """Or else the next validation run would draw a seed for them, and shift all later random numbers."""
        with self.generators.kept():
            for each in loaders:
                iter(each)

    def _follow_validators(self) -> None:
        trained = lightning.train_loaders(self._trainer)
        for index, loader in enumerate(lightning.evaluation_loaders(self._trainer, "fit")):
            is_followed = index in self._validators and self._validators[index].loader is loader
            is_new = not is_followed and not any(loader is other for other in trained)
            if is_new and loader_internals.would_keep_workers(loader):
                self._validators[index] = ValidationWorkers(loader)
                self._undo.append(wrap(loader, loader_internals.MAKE_ITERATOR, self._validators[index].start))

    def forget_sanity_check(self) -> None:
        for validator in self._validators.values():
            validator.forget()

    def validation_workers(self) -> dict[int, dict[int, Encoded]]:
        """Return the states of each validation loader's persistent workers, as the last whole run has left them."""
        if self._trainer.validating:
            return self._workers_before_validation
        return {index: validator.stored() for index, validator in self._validators.items()}

    def restore_validation_workers(self, stored: dict[int, dict[int, Encoded]]) -> None:
        self._follow_validators()
        for index in stored.keys() & self._validators.keys():
            self._validators[index].restore(stored[index])

    def _waiting_validators(self) -> list[Any]:
        loaders, trained = lightning.evaluation_loaders(self._trainer, "fit"), lightning.train_loaders(self._trainer)
        waiting = filter(loader_internals.has_waiting_workers, loaders)
        return [each for each in waiting if not any(each is other for other in trained)]

    def _load(self, load: Callable[[], object]) -> None:
        if self.loaders or not self.at_loading:
            self.at_loading = self._faults.isolate(Feature.POSITION, Generators({}).read) or {}
        else:
            self._faults.isolate(Feature.POSITION, self.generators.write, self.at_loading)
        with self._swapped:
            load()

    def _track(self) -> None:
        self._iterables = []
        self.beginning_epoch()  # `_load` ends it

    @property
    def with_own_state(self) -> list[Any]:
        """The loaders that are left to their `state_dict`."""
        pairs = zip(lightning.train_loaders(self._trainer), self.loaders, strict=False)
        return [loader for loader, tracked in pairs if tracked is None]

    def leave_to_itself(self, tracked: TrackedLoader) -> None:
        """Rely on the loader's own state from now on, if it has one and no workers."""
        if tracked.if_nothing_drawn is not None:
            tracked.stop_following()
            self.loaders[self.loaders.index(tracked)] = None
            self._watch_fetches()

    def _is_left_to_itself(self, loader: object) -> bool:
        """Tell whether it is from the start. If a resume has to be exact, a loader has to earn that.

        Its state has no global generator, and none of its workers'. So it must be seen to need neither.
        """
        return not self._is_thorough and lightning.is_stateful(loader)

    def follow_loaders(self) -> None:
        """Look for the generators again, and follow the loaders that the fit has now."""
        if self.has_other_loaders:
            self._forget_loaders()
            self._make_trackers()
        else:
            self.generators.look_in(self._owners())

    def _owners(self) -> dict[str, object]:
        loaders = enumerate(lightning.train_loaders(self._trainer))
        plain = {f"loader{index}": loader for index, loader in loaders if not self._is_left_to_itself(loader)}
        return {"model": self._trainer.lightning_module, **plain}

    def _make_trackers(self) -> None:
        trainer, loaders = self._trainer, lightning.train_loaders(self._trainer)
        self.generators = Generators(self._owners(), trainer.strategy.root_device)
        track = partial(TrackedLoader, generators=self.generators, is_thorough=self._is_thorough)
        self.loaders = [None if self._is_left_to_itself(loader) else track(loader) for loader in loaders]
        for loader in self.tracked:
            loader.before_pass = self.before_pass
            if lightning.is_stateful(loader.loader) and not getattr(loader.loader, "num_workers", 0):
                loader.if_nothing_drawn = self.leave_to_itself
        self._iterables = [loader if own is None else own for own, loader in zip(self.loaders, loaders, strict=True)]
        self._watch_fetches()

    def _watch_fetches(self) -> None:
        draws_here = any(loader.is_stream and not loader.worker_count for loader in self.tracked)
        if self.tracked and (self._is_thorough or draws_here):
            self.tracked[0].before_fetch = self._note_fetch

    def _run_epoch(self, begin: Callable[[], object]) -> None:
        self.left_out = lightning.batches_this_epoch(self._trainer)
        with self.beginning_epoch():
            begin()
        action, self.on_epoch_batches = self.on_epoch_batches, None
        if action is not None:
            action()

    def _note_fetch(self, taken: int) -> None:
        kept = self._before_fetch
        if kept and kept[-1][0] >= taken:
            kept.clear()
        if len(kept) > self._trainer.accumulate_grad_batches + 1:
            kept.popleft()
        kept.append((taken, _Moment(self.generators.read(), [each.worker_states() for each in self.tracked])))
