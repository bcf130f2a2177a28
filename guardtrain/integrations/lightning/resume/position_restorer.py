"""Taking a resumed fit back to its checkpoint's position."""

import contextlib
import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import notice
from guardtrain.events import MemoryLimitReached
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.integrations.lightning.internals import metrics as lightning_metrics
from guardtrain.integrations.lightning.internals import position as lightning_position
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.integrations.lightning.resume.fit_data import FitData
from guardtrain.integrations.lightning.resume.restoring import Restoring
from guardtrain.resume import words
from guardtrain.resume.job import JobRefused
from guardtrain.resume.position.generators import decode
from guardtrain.resume.position.loader import Outcome, TrackedLoader
from guardtrain.resume.position.stored import Position, StoredPass
from guardtrain.torch_internals import dataloader as loader_internals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session

_RESTARTS = "For the rest of this epoch, the data starts again from its first batch"
_STREAM_LEAKS = "the stream takes more memory the further it is read. Reading up to the saved position would not fit"
_GIVE_IT_A_STATE = (
    "Mend the stream. Or give the loader a state_dict and a load_state_dict, as torchdata's StatefulDataLoader has"
)


class PositionRestorer:
    """Restores a resumed fit's loaders and random generators.

    Args:
        session: Gives the fit's, once training has started.
        restoring: What has restored the rest of the program, if the resume has to be exact. Whatever cannot be
            restored is then refused. Otherwise a notice says so, and the fit goes on as it would without the guard.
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
        restoring: Restoring | None = None,
        stops_if_endless: bool = False,
    ) -> None:
        self._trainer = trainer
        self._data = data
        self._faults = Faults() if restoring else faults
        self._session = session
        self._restoring = restoring
        self._stops_if_endless = stops_if_endless
        self._place = position.place
        self._world_size = len(position.ranks)
        own = position.ranks[trainer.global_rank] if self._world_size == trainer.world_size else None
        # Another rank's tells the order of a DistributedSampler too.
        self._stored = own or next(filter(None, position.ranks))
        self._is_own = own is not None
        self._missing = [rank for rank, stored in enumerate(position.ranks) if stored is None]
        self._all_sums = [stored.sums for stored in position.ranks if stored]
        self._is_endless = False
        self._has_drifted = False
        self._undo: list[Callable[[], None]] = []
        if restoring is None:
            if self._is_own and not data.loaders:
                data.at_loading = faults.isolate(Feature.POSITION, decode, self._stored.at_loading) or {}
            self._undo.append(lightning_position.hook_into_reset(trainer, self._reset))

    @property
    def steps_done(self) -> int:
        """Lightning counts a step only after its hooks, in one of which a `ModelCheckpoint` saves."""
        is_uncounted = self._place.next in ("validation", "step_end")
        return self._place.steps + 1 if is_uncounted else self._place.steps

    def begin(self) -> None:
        """Call just before the first epoch."""
        self.close()
        for loader, size in zip(list(self._data.loaders), self._stored.sizes, strict=False):
            if loader is not None and size is None:
                self._data.leave_to_itself(loader)
        if self._place.is_between_epochs:
            self._restore(self._pass_over_data)
            return
        self._data.on_epoch_batches = self._within_epoch
        if self._restoring is not None:
            lightning_position.finish_last_epoch(self._trainer)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _reset(self, usual: Callable[[], object]) -> None:
        if lightning_saving.is_tuning(None):
            usual()
        else:
            lightning_position.reset_to(self._trainer, self._place)

    def _within_epoch(self) -> None:
        trainer, place = self._trainer, self._place
        if self._restoring is None:
            lightning_position.follow_accumulation_schedule(trainer)
        if not place.is_last and (change := self._what_has_changed()):
            self._tell(change, ", so this epoch starts again. No sample is lost, but some come twice.")
            with self._data.beginning_epoch():
                lightning_position.begin_epoch_again(trainer, place)
            return
        move = self._pass_over_data if place.is_last else self._move_data
        self._data.left_out = place.batches
        self._restore(move)
        if not place.is_last:
            self._check_streams()
        lightning_position.set_batches_done(trainer, place.batches, is_last=place.is_last)
        if self._restoring is None:
            self._faults.isolate(Feature.POSITION, self._restore_sums)
        if self._is_endless:
            raise MemoryLimitReached(
                f"{_STREAM_LEAKS}, so this epoch would never end. {_GIVE_IT_A_STATE}.",
                str(trainer.ckpt_path),
            )
        if place.next != "batch":
            lightning_position.end_step(trainer, has_validated=place.next == "step_end")

    def _restore(self, move_data: Callable[[], None]) -> None:
        # A generator that the checkpoint does not have is best left where the replay takes it.
        with self._data.generators.kept(self._stored.states.keys()):
            with self._replaying():
                move_data()
            self._faults.isolate(Feature.POSITION, self._start_validators)
        self._faults.isolate(Feature.POSITION, self._restore_generators)

    def _replaying(self) -> contextlib.AbstractContextManager[None]:
        if self._restoring is None:
            return contextlib.nullcontext()
        return self._restoring.replaying(is_in_a_pass=not (self._place.is_last or self._place.is_between_epochs))

    def _restore_sums(self) -> None:
        if self._place.is_last:
            lightning_metrics.conclude(self._trainer, self._stored.sums, self._all_sums)
        elif self._stored.sums:
            self._undo.append(lightning_metrics.add_on_to(self._trainer, self._stored.sums))

    def _start_validators(self) -> None:
        if self._restoring is None and (waiting := self._stored.waiting_validators):
            lightning_position.load_validation_data(self._trainer)
            due = (each for at, each in enumerate(lightning.evaluation_loaders(self._trainer, "fit")) if at in waiting)
            self._data.start_validators([each for each in due if loader_internals.would_keep_workers(each)])

    def _restore_generators(self) -> None:
        trainer, data, stored = self._trainer, self._data, self._stored
        if self._is_own:
            data.generators.write(decode(stored.states))
        if self._restoring is not None:
            return  # it has compared all of the data
        is_reloaded = getattr(trainer, "reload_dataloaders_every_n_epochs", 0) and self._place.is_between_epochs
        if self._is_own and not is_reloaded and stored.selection != data.selection():
            advice = ". Validation samples may have been trained on. Seed the script before it splits its data."
            self._tell("the dataset is split differently than before the resume", advice)
        if self._world_size != trainer.world_size:
            self._tell(str(self._what_has_changed()), ", so the random generators are not restored.")
        elif self._missing:
            self._tell(
                f"rank {self._missing[0]} took no part in that save", ", so its random generators are not restored."
            )
        elif not stored.is_exact:
            self._tell("that save was in mid-step", ". The step is run again, with other random numbers.")

    def _what_has_changed(self) -> str | None:
        if (before := self._world_size) != (now := self._trainer.world_size):
            return f"the checkpoint is from a world size of {before}, not {now}"
        sizes = [None if loader is None else loader.size for loader in self._data.loaders]
        then = self._stored.sizes
        pairs = zip(sizes, then, strict=False)
        is_alike = len(sizes) == len(then) and all(None in (now, before) or now == before for now, before in pairs)
        has_changed = bool(sizes and then) and self._is_own and not is_alike
        is_shared = self._on_any_rank("changed", has_changed)
        return "the dataset's length or the loader has changed since the checkpoint" if is_shared else None

    def _pass_over_data(self) -> None:
        if len(self._data.loaders) == len(self._stored.passes):
            for loader, stored in zip(self._data.loaders, self._stored.passes, strict=True):
                if loader is not None and stored is not None:
                    self._faults.isolate(Feature.POSITION, loader.go_past, self._for_this_rank(stored), self._salt)

    def _move_data(self) -> None:
        trainer, data, stored, session = self._trainer, self._data, self._stored, self._session()
        if not data.tracked if self._restoring else lightning.has_stateful_loaders(trainer):
            return
        pairs = [(each, at) for each, at in zip(data.loaders, stored.passes, strict=False) if each is not None]
        is_known = bool(pairs) and all(at is not None for _, at in pairs)
        obstacle = data.obstacle or (None if is_known else "the checkpoint does not have the loader's position")
        if obstacle is not None or session is None:
            self._tell(str(obstacle), f". {_RESTARTS}.")
            return
        with session.reading_forward() as may_read_on:
            outcomes = [self._replay(each, at, may_read_on) for each, at in pairs if at is not None]
            has_leaked = self._on_any_rank("leaks", "given up" in outcomes)
        if self._restoring is not None and self._on_any_rank("begins", "differs" in outcomes):
            self._tell_of_other_data()
        if has_leaked or self._on_any_rank("ends", "ends" in outcomes):
            self._start_again(has_leaked=has_leaked)
            return
        data.left_out = self._place.batches - stored.taken
        data.generators.write(decode(stored.at_prefetch or stored.states))
        lightning_position.refetch(trainer, [each is not None and each.is_repeat for each in stored.passes])
        self._has_drifted = "differs" in outcomes or "drifts" in outcomes

    def _check_streams(self) -> None:
        if self._restoring is None:
            is_other = self._is_own and self._has_drifted
        else:
            is_other = not self._restoring.mend_streams(has_drifted=self._has_drifted)
        if self._on_any_rank("differs", is_other):
            self._tell_of_other_data()

    def _tell_of_other_data(self) -> None:
        advice = "Draw its order from a seeded generator of its own, or give the loader a state_dict"
        outcome = ". The rest of this epoch may repeat some samples and miss others"
        self._tell("the data comes differently than before the resume", f"{outcome}. {advice}.", advice)

    def _replay(self, loader: TrackedLoader, stored: StoredPass, may_read_on: Callable[[int, int], bool]) -> Outcome:
        """An error from the user's own data goes through, as it would have when that batch was first loaded."""
        try:
            own = self._for_this_rank(stored)
            at_last = self._restoring.before_last_fetch if self._restoring else None
            return loader.go_to(own, self._stored.taken, self._salt, may_read_on, at_last)
        except Exception as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if isinstance(error, JobRefused) or not str(frame.f_globals.get("__name__")).startswith("guardtrain."):
                raise
            self._faults.fail(Feature.POSITION, error)
            return "ends"

    def _start_again(self, *, has_leaked: bool) -> None:
        trainer = self._trainer
        has_no_end = math.isinf(trainer.num_training_batches) and trainer.max_steps < 0
        self._is_endless = has_leaked and has_no_end and self._stops_if_endless
        why = _STREAM_LEAKS if has_leaked else "the data does not reach the checkpoint's position"
        self._tell(why, "." if self._is_endless else f". {_RESTARTS}.", _GIVE_IT_A_STATE)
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
        return is_so if session is None else bool(session.first_not_none(topic, is_so or None))

    def _tell(self, problem: str, outcome: str, advice: str | None = None) -> None:
        """Refuse for the problem if the resume has to be exact. Otherwise say how the fit goes on."""
        if self._restoring is not None:
            self._restoring.refuse(words.inexact(f"{problem}. {advice}." if advice else f"{problem}."))
        if (session := self._session()) is not None:
            session.tell(notice(problem + outcome, on_all_ranks=True))
