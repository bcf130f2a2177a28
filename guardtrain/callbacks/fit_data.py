"""Following a Trainer's training loaders and generators, so that a checkpoint can say where they were."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from guardtrain.callbacks import lightning_internals as lightning
from guardtrain.callbacks import lightning_loading, lightning_metrics, lightning_position
from guardtrain.faults import Faults, Part
from guardtrain.position import loader_internals
from guardtrain.position.digests import digest
from guardtrain.position.generators import Generators, States, encode
from guardtrain.position.loader import TrackedLoader
from guardtrain.position.selections import index_lists
from guardtrain.position.stored import Place, RankPosition
from guardtrain.position.workers import WorkerStates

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
    """

    def __init__(self, trainer: "Trainer", faults: Faults, *, is_thorough: bool) -> None:
        self._trainer, self._faults, self._is_thorough = trainer, faults, is_thorough
        self.generators = Generators({}, trainer.strategy.root_device)
        self.loaders: list[TrackedLoader | None] = []
        self.at_loading: States = {}
        self.left_out = 0
        self.on_epoch_batches: Callable[[], None] | None = None
        self._iterables: list[Any] = []
        self._before_fetch: deque[tuple[int, _Moment]] = deque()
        self._before_validation: States = {}
        self._swapped = contextlib.ExitStack()
        self._undo = lightning_position.hook_into_data(
            trainer, load=self._load, before_iterating=self._track, run_epoch=self._run_epoch
        )

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._forget_loaders()

    def unload(self) -> None:
        """Have the loaders made again, under the generators' states that `at_loading` has by then."""
        if lightning.train_loaders(self._trainer):
            lightning_loading.unload_training_data(self._trainer)
            self._forget_loaders()

    def _forget_loaders(self) -> None:
        for each in self.tracked:
            each.close()
        self.loaders, self._iterables = [], []

    @property
    def tracked(self) -> list[TrackedLoader]:
        return [each for each in self.loaders if each is not None]

    @property
    def obstacle(self) -> str | None:
        """Why the loaders that keep no state cannot be taken to a position, if so."""
        trainer = self._trainer
        if lightning.has_stateful_loaders(trainer):
            return None
        if lightning_position.hands_over_the_iterator(trainer):
            return "training_step fetches its own batches"
        is_followed = lightning_position.is_iterating_over(trainer, self._iterables)
        if self._faults.is_off(Part.POSITION) or not (is_followed and all(each.is_replayable for each in self.tracked)):
            return "the guard did not see the DataLoader begin"
        return None if all(each.is_in_order for each in self.tracked) else "the DataLoader has in_order=False"

    def beginning_epoch(self) -> contextlib.ExitStack:
        """Within it, an `iter` of Lightning's begins the epoch's data."""
        followed = (each.loader if isinstance(each, TrackedLoader) else each for each in self._iterables)
        if list(map(id, followed)) != list(map(id, lightning.train_loaders(self._trainer))):
            self._faults.attempt(Part.POSITION, self._make_trackers)
        if self.tracked and not self._faults.is_off(Part.POSITION):
            self._swapped.callback(lightning_position.iterate_over(self._trainer, self._iterables))
            for each in self.tracked:
                each.is_epoch_start = True
                self._swapped.callback(setattr, each, "is_epoch_start", False)
        return self._swapped

    def note_validation(self) -> None:
        """Call before each of the fit's validation runs."""
        self._before_validation = self.generators.read()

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

    def selection(self) -> str:
        """A digest of the indices that pick the training samples out of their datasets."""
        return digest([digest(indices) for indices in index_lists([each.loader for each in self.tracked])])

    def can_recycle(self) -> bool:
        return not lightning_position.hands_over_the_iterator(self._trainer) and (
            any(each.can_recycle for each in self.tracked) or bool(self._waiting_validators())
        )

    def recycle(self) -> bool:
        """Replace the workers. Returns whether the new ones carry on the random streams of the old."""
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

    def _waiting_validators(self) -> list[Any]:
        loaders, trained = lightning.evaluation_loaders(self._trainer, "fit"), lightning.train_loaders(self._trainer)
        waiting = filter(loader_internals.has_waiting_workers, loaders)
        return [each for each in waiting if not any(each is other for other in trained)]

    def _load(self, load: Callable[[], object]) -> None:
        if self.loaders or not self.at_loading:
            self.at_loading = self._faults.attempt(Part.POSITION, Generators({}).read) or {}
        else:
            self._faults.attempt(Part.POSITION, self.generators.write, self.at_loading)
        with self._swapped:
            load()

    def _track(self) -> None:
        self._iterables = []
        self.beginning_epoch()  # `_load` ends it

    def _make_trackers(self) -> None:
        trainer, loaders = self._trainer, lightning.train_loaders(self._trainer)
        plain = {f"loader{at}": each for at, each in enumerate(loaders) if not lightning.is_stateful(each)}
        self.generators = Generators({"model": trainer.lightning_module, **plain}, trainer.strategy.root_device)
        self.loaders = [
            None if lightning.is_stateful(each) else TrackedLoader(each, self.generators, is_thorough=self._is_thorough)
            for each in loaders
        ]
        self._iterables = [loader if own is None else own for own, loader in zip(self.loaders, loaders, strict=True)]
        if self.tracked and (
            self._is_thorough or any(each.is_stream and not each.worker_count for each in self.tracked)
        ):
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
