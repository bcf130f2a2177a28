"""Judging one attempt of `guardtrain run` from its exit status and what its processes have told."""

import signal
from collections import defaultdict
from dataclasses import dataclass

from guardtrain.checkpoint import find
from guardtrain.resume import records
from guardtrain.supervisor.protocol import StageReport

_IN_WORDS = {"stop": "stopped at its memory limit", "oom": "failed to allocate memory"}
_KILLED = "was killed while its memory grew"
SIGNALLED = 128  # a shell adds the signal's number to it


@dataclass(frozen=True)
class Attempt:
    """`returncode` is as `subprocess` has it."""

    pid: int
    returncode: int
    reports: list[StageReport]

    @property
    def status(self) -> int:
        return SIGNALLED - self.returncode if self.returncode < 0 else self.returncode

    @property
    def unfinished(self) -> list[StageReport]:
        """Each process's last stage, if that did not finish."""
        last = {each.pid: each for each in self.reports}
        last_finished = max((at for at, each in enumerate(self.reports) if each.ending == "finished"), default=-1)
        return [each for each in self.reports[last_finished + 1 :] if last[each.pid] is each]

    @property
    def memory_ending(self) -> str | None:
        """How memory ended it, if it did."""
        stages = self.unfinished
        endings = {each.ending for each in stages}
        if self.returncode == 0:
            return None
        if by_itself := [words for ending, words in _IN_WORDS.items() if ending in endings]:
            return by_itself[0]
        if "error" in endings or not any(each.is_growing for each in stages):
            return None
        if self.status == SIGNALLED + signal.SIGKILL:
            return _KILLED
        # A launcher or another rank has a status of its own for a process that it has lost.
        is_another_lost = any(each.ending is None and each.pid != self.pid for each in stages)
        return _KILLED if self.status < SIGNALLED and (is_another_lost or "lost a process" in endings) else None

    @property
    def fits(self) -> list[StageReport]:
        """One rank's report of each fit of a Trainer, in order."""
        return list({each.fit["name"]: each for each in self.reports if each.fit}.values())

    def why_no_restart(self, before: "Attempt | None") -> str | None:
        """None if another attempt would come further."""
        stages = [each for each in self.unfinished if each.stage == "fit"]
        if not stages:
            return "it was in no fit that could be resumed"
        if any(each.is_hopeless for each in stages):
            return "its first steps do not fit"
        if before is not None and self._is_new_start_of(before):
            return "it did not carry on from the last checkpoint"
        return None if any(map(_has_saved, stages)) else "it saved no progress"

    def _is_new_start_of(self, before: "Attempt") -> bool:
        """As when the script gives its model other hyperparameters each time."""
        if len(self.fits) != 1 or len(before.fits) != 1:
            return False
        return self.fits[0].first_step <= before.fits[0].first_step


def steps_redone(attempts: list[Attempt]) -> int:
    furthest, redone = defaultdict[int, int](int), 0
    for attempt in attempts:
        for order, fit in enumerate(attempt.fits):
            redone += max(0, min(fit.next_step, furthest[order]) - fit.first_step)
            furthest[order] = max(furthest[order], fit.next_step)
    return redone


def _has_saved(stage: StageReport) -> bool:
    if stage.fit is None:  # a plain loop, which loads its own
        return stage.checkpoint is not None
    own = (each for each in records.records(stage.folder) if each.name == stage.fit["name"])
    path = next((each.latest(stage.folder) for each in own), None)
    return path is not None and (find.step_of(path) or 0) > stage.first_global_step
