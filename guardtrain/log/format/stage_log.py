"""What the log has of one stage: a fit, a validate, a test or a predict."""

import math
from dataclasses import dataclass, field, replace

from guardtrain.common.liveness import ProcessIdentity
from guardtrain.events import Diagnosis
from guardtrain.log.format.curves import UNSEEN_SHARE, VALIDATION, Curve, main_tag
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.format.series import EPOCH_END, SANITY_CHECK, TRAINING, InterimReading, Series

ENDINGS = ("finished", "stopped", "crashed", "unfinished")
_SIGNALS = {"SIGTERMException": "SIGTERM", "EndedBySignal": "a signal"}  # by the error that stands for the signal


@dataclass(eq=False)
class StageLog:
    """One stage, from its start record to its end. Times are seconds since 1970.

    Attributes:
        job: What a checkpoint passes on to each fit that starts from it.
        attempt: The name of this stage alone. `follows` is that of the stage which wrote the checkpoint it resumes.
        fit: The name of the fit, if the guard itself carries that over its restarts.
        name: What the user's logger calls the run, if the log is not in that logger's folder.
        kind: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``.
        rank: The rank that wrote it.
        run: The name of its `guardtrain run`, if that only watched it. Then each rank has written a stage.
        ended: One of `ENDINGS`.
        alive: Whether the stage still runs, or None if that cannot be told.
        error: The type of the exception that ended the stage.
        other_ranks: The stages that the job's other ranks have written, once a reader has joined them to this one.
    """

    folder: str = ""
    job: str = ""
    attempt: str = ""
    follows: str = ""
    fit: str = ""
    process: str = ""
    name: str = ""
    author: ProcessIdentity = field(default_factory=ProcessIdentity)
    kind: str = "fit"
    resumed: bool = False
    diagnosing: bool = True
    world_size: int = 1
    rank: int = 0
    run: str = ""
    first_step: int = 0
    last_step: int = 0
    first_time: float = 0.0
    last_time: float = 0.0
    ended: str = "unfinished"
    alive: bool | None = False
    error: str | None = None
    events: list[LoggedEvent] = field(default_factory=list)
    diagnoses: list[Diagnosis] | None = None
    series: Series = field(default_factory=Series)
    other_ranks: list["StageLog"] = field(default_factory=list)

    def note_write(self, step: int, wall_time: float) -> None:
        """Move the stage's last step and time on to those of something that it wrote."""
        self.last_step = max(self.last_step, step)
        if wall_time < math.inf:
            self.last_time = max(self.last_time, wall_time)

    @property
    def ranks(self) -> set[int]:
        """The ranks that the log has a series of."""
        return {self.rank, *self.series.relayed, *(other.rank for other in self.other_ranks)}

    def of_rank(self, rank: int) -> "StageLog":
        """Return the stage as that rank had it. Its series is empty if the log has nothing of that rank."""
        if rank == self.rank:
            return self
        for other in self.other_ranks:
            if other.rank == rank:
                return other
        relayed = self.series.relayed.get(rank)
        series = relayed.complete(self.series, self.last_step) if relayed else Series()
        return replace(self, rank=rank, series=series, other_ranks=[])

    def since_last_point(self, device: str) -> list[InterimReading]:
        """Return the interim readings that no point has followed, if the stage still runs or has died."""
        if device != "host" or self.ended not in ("unfinished", "crashed"):
            return []
        return [reading for reading in self.series.interim if reading.time > self.series.points_time]

    def curve(self, tag: str) -> Curve:
        """Return the curve with that tag. A main curve also gets, at the last step, what was read after that step."""
        device = tag.removeprefix("memory/").partition("/")[0]
        curve = self.series.curves.get(tag, Curve())
        later = self.after_last_step(device) if tag == main_tag(device) else []
        return curve.with_points([self.last_step] * len(later), later) if later else curve

    def after_last_step(self, device: str) -> list[float]:
        """Return the levels that no step's point covers: of a validation run, an epoch's end, or a long step."""
        series = self.series
        tag = main_tag(device)
        by_step = series.curves.get(tag, Curve())
        last_point = by_step.last.step if by_step else 0
        levels = []
        validation = series.last_validation(device)
        if validation and series.validations[-1][0] >= last_point:
            levels += [validation.first.value, validation.peak.value, validation.last.value]
        step, resting = series.resting or (0, {})
        if by_step and tag in resting and step >= last_point and not series.is_validating:
            before = levels[-1] if levels else by_step.last.value
            if abs(resting[tag] - before) > UNSEEN_SHARE * before:
                levels.append(resting[tag])
        return levels + [reading.used for reading in self.since_last_point(device)]

    def level_at(self, event: LoggedEvent, device: str) -> float | None:
        """Return the height of the main curve when an event came, or None if there is no such curve."""
        by_batch = self.series.curves.get(VALIDATION + main_tag(device))
        if event.batch is not None and by_batch:
            return by_batch.at(event.batch)
        curve = self.curve(main_tag(device))
        return curve.at(event.step) if curve else None

    @property
    def is_fit(self) -> bool:
        return self.kind == "fit"

    @property
    def phase(self) -> str | None:
        """The last phase of a fit, or else the kind of the stage. A fit validates for as long as any rank does."""
        if not self.is_fit:
            return self.kind
        others = (relayed.series for relayed in self.series.relayed.values())
        return next((other for other in others if other.is_validating_after(self.last_step)), self.series).phase

    @property
    def state(self) -> str:
        """The word for how the stage stands, which tells more cases apart than `ended` does."""
        if self.ended == "unfinished":
            return {True: "running", False: "killed", None: "silent"}[self.alive]
        if self.ended == "finished" and self.error:
            return "pruned"
        if self.ended == "crashed" and self.error in _SIGNALS:
            return "terminated"
        return "interrupted" if self.error == "KeyboardInterrupt" else self.ended

    @property
    def ending(self) -> str:
        """The stage's state in words, as the predicate of a sentence."""
        step = "before its first step" if self.phase == SANITY_CHECK else f"after step {self.last_step:,}"
        preposition = "at" if self.phase == EPOCH_END else "in"
        phase = f" {preposition} {self.phase}" if self.phase else ""
        unusual_phase = "" if self.phase == TRAINING else phase
        return {
            "running": f"is running{phase}, {step}",
            "killed": f"was killed{phase} {step}",
            "silent": f"stopped logging{phase} {step} (it was killed, or is in a long step)",
            "crashed": f"crashed with {self.error or 'an error'}{unusual_phase} {step}",
            "terminated": f"was ended by {_SIGNALS.get(self.error or '')}{unusual_phase} {step}",
            "interrupted": f"was interrupted {step}",
            "stopped": f"was stopped by the guard {step}",
            "pruned": f"was pruned by its tuner {step}",
            "finished": f"finished {step}",
        }[self.state]
