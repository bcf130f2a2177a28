"""Taking a resumed fit back to its checkpoint's position."""

import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from guardtrain import messages
from guardtrain.callbacks import lightning_internals as lightning
from guardtrain.callbacks import lightning_metrics, lightning_position, lightning_saving
from guardtrain.callbacks.fit_data import FitData
from guardtrain.events import MemoryLimitReached
from guardtrain.faults import Faults, Part
from guardtrain.position import loader_internals
from guardtrain.position.generators import decode
from guardtrain.position.loader import Outcome, TrackedLoader
from guardtrain.position.stored import Position, StoredPass

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.session import Session

_RESTARTS = "For the rest of this epoch, the data starts again from its first batch"
_STREAM_LEAKS = "the stream takes more memory the further it is read. Reading up to the saved position would not fit"


class CarryOn:
    """One resumed fit's.

    Args:
        session: Gives the fit's, once training has started.
        stops_if_endless: Whether a stream whose end cannot be reached ends the job.
    """

    def __init__(
        self,
        trainer: "Trainer",
        data: FitData,
        position: Position,
        faults: Faults,
        session: "Callable[[], Session | None]",
        *,
        stops_if_endless: bool,
    ) -> None:
        self._trainer, self._data, self._faults, self._session = trainer, data, faults, session
        self._place, self._world_size, self._stops_if_endless = position.place, len(position.ranks), stops_if_endless
        own = position.ranks[trainer.global_rank] if self._world_size == trainer.world_size else None
        # Another rank's tells the order of a DistributedSampler too.
        self._stored, self._is_own = own or next(filter(None, position.ranks)), own is not None
        self._missing = [at for at, each in enumerate(position.ranks) if each is None]
        self._all_sums = [each.sums for each in position.ranks if each]
        self._is_due = self._is_endless = False
        if self._is_own and not data.loaders:
            data.at_loading = faults.attempt(Part.POSITION, decode, self._stored.at_loading) or {}
        self._undo = lightning_position.hook_into_start(trainer, reset=self._reset, begin_epoch=self._begin_epoch)

    @property
    def steps_done(self) -> int:
        """Lightning counts a step only after its hooks, in one of which a `ModelCheckpoint` saves."""
        is_uncounted = self._place.next in ("validation", "step_end")
        return self._place.steps + 1 if is_uncounted else self._place.steps

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _reset(self, usual: Callable[[], object]) -> None:
        self._is_due = not lightning_saving.is_tuning(None)
        if self._is_due:
            lightning_position.reset_to(self._trainer, self._place)
        else:
            usual()

    def _begin_epoch(self, begin: Callable[[], object]) -> None:
        if self._is_due:
            self.close()
            if self._place.is_between_epochs:
                self._restore(self._pass_over_data)
            else:
                self._data.on_epoch_batches = self._within_epoch
        begin()

    def _within_epoch(self) -> None:
        trainer, place = self._trainer, self._place
        lightning_position.follow_accumulation_schedule(trainer)
        if not place.is_last and (change := self._what_has_changed()):
            self._tell(f"{change}, so this epoch starts again. No sample is lost, but some come twice.")
            with self._data.beginning_epoch():
                lightning_position.begin_epoch_again(trainer, place)
            return
        move = self._pass_over_data if place.is_last else self._move_data
        self._data.left_out = place.batches
        self._restore(move)
        lightning_position.set_batches_done(trainer, place.batches, is_last=place.is_last)
        self._faults.attempt(Part.POSITION, self._restore_sums)
        if self._is_endless:
            raise MemoryLimitReached(
                f"{_STREAM_LEAKS}, so this epoch would never end. Mend that leak. Or give the loader a state_dict "
                "and a load_state_dict, as torchdata's StatefulDataLoader has.",
                str(trainer.ckpt_path),
            )
        if place.next != "batch":
            lightning_position.end_step(trainer, has_validated=place.next == "step_end")

    def _restore(self, move_data: Callable[[], None]) -> None:
        # A generator that the checkpoint does not have is best left where the replay takes it.
        with self._data.generators.kept(self._stored.states.keys()):
            move_data()
            self._faults.attempt(Part.POSITION, self._start_validators)
        self._faults.attempt(Part.POSITION, self._restore_generators)

    def _restore_sums(self) -> None:
        if self._place.is_last:
            lightning_metrics.conclude(self._trainer, self._stored.sums, self._all_sums)
        elif self._stored.sums:
            self._undo.append(lightning_metrics.add_on_to(self._trainer, self._stored.sums))

    def _start_validators(self) -> None:
        if waiting := self._stored.waiting_validators:
            lightning_position.load_validation_data(self._trainer)
            due = (each for at, each in enumerate(lightning.evaluation_loaders(self._trainer, "fit")) if at in waiting)
            self._data.start_validators([each for each in due if loader_internals.would_keep_workers(each)])

    def _restore_generators(self) -> None:
        trainer, data, stored = self._trainer, self._data, self._stored
        if self._is_own:
            data.generators.write(decode(stored.states))
        is_reloaded = getattr(trainer, "reload_dataloaders_every_n_epochs", 0) and self._place.is_between_epochs
        if self._is_own and not is_reloaded and stored.selection != data.selection():
            self._tell(
                "the dataset is split differently than before the resume. Validation samples may have been "
                "trained on. Seed the script before it splits its data."
            )
        if self._world_size != trainer.world_size:
            self._tell(f"{self._what_has_changed()}, so the random generators are not restored.")
        elif self._missing:
            self._tell(f"rank {self._missing[0]} took no part in that save, so its random generators are not restored.")
        elif not stored.is_exact:
            self._tell("that save was in mid-step. The step is run again, with other random numbers.")

    def _what_has_changed(self) -> str | None:
        if (before := self._world_size) != (now := self._trainer.world_size):
            return f"the checkpoint is from a world size of {before}, not {now}"
        sizes = [None if each is None else each.size for each in self._data.loaders]
        has_changed = bool(sizes and self._stored.sizes) and self._is_own and sizes != self._stored.sizes
        is_shared = self._on_any_rank("changed", has_changed)
        return "the dataset's length or the loader has changed since the checkpoint" if is_shared else None

    def _pass_over_data(self) -> None:
        if len(self._data.loaders) == len(self._stored.passes):
            for loader, stored in zip(self._data.loaders, self._stored.passes, strict=True):
                if loader is not None and stored is not None:
                    self._faults.attempt(Part.POSITION, loader.go_past, self._for_this_rank(stored), self._salt)

    def _move_data(self) -> None:
        trainer, data, stored, session = self._trainer, self._data, self._stored, self._session()
        if lightning.has_stateful_loaders(trainer):
            return
        pairs = [(each, at) for each, at in zip(data.loaders, stored.passes, strict=False) if each is not None]
        is_known = bool(pairs) and all(at is not None for _, at in pairs)
        obstacle = data.obstacle or (None if is_known else "the checkpoint does not have the loader's position")
        if obstacle is not None or session is None:
            self._tell(f"{obstacle}. {_RESTARTS}.")
            return
        with session.reading_forward() as may_read_on:
            outcomes = [self._replay(each, at, may_read_on) for each, at in pairs if at is not None]
            has_leaked = self._on_any_rank("leaks", "given up" in outcomes)
        if has_leaked or self._on_any_rank("ends", "ends" in outcomes):
            self._start_again(has_leaked=has_leaked)
            return
        data.left_out = self._place.batches - stored.taken
        data.generators.write(decode(stored.at_prefetch or stored.states))
        lightning_position.refetch(trainer, [each is not None and each.is_repeat for each in stored.passes])
        if self._on_any_rank("differs", self._is_own and "differs" in outcomes):
            self._tell(
                "the data comes differently than before the resume. The rest of this epoch may repeat some samples "
                "and miss others. Draw its order from a seeded generator of its own, or give the loader a state_dict."
            )

    def _replay(self, loader: TrackedLoader, stored: StoredPass, may_read_on: Callable[[int, int], bool]) -> Outcome:
        """An error from the user's own data goes through, as it would have when that batch was first loaded."""
        try:
            return loader.go_to(self._for_this_rank(stored), self._stored.taken, self._salt, may_read_on)
        except Exception as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not str(frame.f_globals.get("__name__")).startswith("guardtrain."):
                raise
            self._faults.fail(Part.POSITION, error)
            return "ends"

    def _start_again(self, *, has_leaked: bool) -> None:
        trainer = self._trainer
        has_no_end = math.isinf(trainer.num_training_batches) and trainer.max_steps < 0
        self._is_endless = has_leaked and has_no_end and self._stops_if_endless
        why = _STREAM_LEAKS if has_leaked else "the data does not reach the checkpoint's position"
        self._tell(f"{why}." if self._is_endless else f"{why}. {_RESTARTS}.")
        if not self._is_endless:
            for each in self._data.tracked:
                each.begin_again()
            lightning_position.refetch(trainer, [False] * len(self._data.loaders))

    def _for_this_rank(self, stored: StoredPass) -> StoredPass:
        return stored if self._is_own else replace(stored, workers=None)

    @property
    def _salt(self) -> int:
        return 1 + self._place.steps

    def _on_any_rank(self, topic: str, is_so: bool) -> bool:
        session = self._session()
        return is_so if session is None else bool(session.first(topic, is_so or None))

    def _tell(self, text: str) -> None:
        if (session := self._session()) is not None:
            session.tell(messages.notice(text, on_all_ranks=True))
