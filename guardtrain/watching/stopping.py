"""Saving a checkpoint and stopping, on every rank."""

import uuid
from typing import Any

from guardtrain import checkpoints
from guardtrain.events import MemoryLimitReached
from guardtrain.outputs.cards import card
from guardtrain.outputs.text import terminal_text
from guardtrain.watching.journal import Journal
from guardtrain.watching.limits import Alarm
from guardtrain.watching.ranks import Ranks
from guardtrain.watching.run import Run

_KEPT = 2


class Stopper:
    """Saves and prunes the checkpoints of one job.

    Attributes:
        job: Names this job across its restarts.
        saved: The checkpoints that the guard wrote for it, oldest first. Only these are ever pruned.
    """

    def __init__(self, run: Run, ranks: Ranks, journal: Journal, state: dict[str, Any]) -> None:
        self._run, self._ranks, self._journal = run, ranks, journal
        self.job: str = state.get("job") or uuid.uuid4().hex[:8]
        self.saved: list[str] = list(state.get("saved", ()))
        if self.saved:
            self._point_to_user_checkpoints()

    def stop(self, alarms: list[Alarm]) -> MemoryLimitReached:
        """Save, record the `stop`, and return the exception to raise."""
        run, alarm = self._run, alarms[0]
        caveat = run.resume_caveat()
        path, outcome = None, "nothing, since no `save` was given"
        if run.save is not None and all(each.can_save for each in alarms):
            path, outcome = self._save()
        elif run.save is not None:
            outcome = "nothing, since a checkpoint no longer fits in memory; resume from your last one"
        self._journal.attempt("preparing the restart", self._ranks.prepare_restart)
        where = f" on rank {alarm.rank}" if run.world_size > 1 else ""
        rows = [*alarm.rows, ("Saved", outcome)]
        if path is not None:
            rows += [("Resume", run.resume_hint.format(folder=run.folder)), ("Data", caveat)]
        message = card(f"stopped after step {self._journal.step:,}:{where} {alarm.reason}", rows)
        self._journal.emit("stop", message, alarm.diagnosis, checkpoint=path, on_all_ranks=True)
        return MemoryLimitReached(terminal_text(message), path)

    def _save(self) -> tuple[str | None, str]:
        run, is_first = self._run, self._run.rank == 0
        assert run.save is not None
        path = self._ranks.gather(
            checkpoints.checkpoint_path(run.folder, self._journal.step + 1, uuid.uuid4().hex[:8])
        )[0]
        outdated = [each for each in self.saved[: 1 - _KEPT] if each.startswith(run.folder)]
        self.saved = [*self.saved[1 - _KEPT :], path]
        failure = self._on_every_rank(checkpoints.begin_save if is_first else None, path)
        failure = failure or self._on_every_rank(run.save, path)
        failure = failure or self._on_every_rank(checkpoints.end_save if is_first else None, path)
        if is_first:
            for each in [path] if failure else outdated:
                self._journal.attempt("pruning checkpoints", checkpoints.remove, each)
        if failure:
            return None, f"nothing, since the save failed ({failure}); earlier checkpoints are intact"
        self._point_to_user_checkpoints()
        return path, path

    def _on_every_rank(self, action: Any, path: str) -> str | None:
        """Run this rank's part of a save, and return any rank's failure."""
        failure = None
        try:
            if action is not None:
                action(path)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        return next(filter(None, self._ranks.gather(failure)), None)

    def _point_to_user_checkpoints(self) -> None:
        if self._run.rank == 0 and self._run.stage == "fit":
            part = "noting the folders of your checkpoints"
            self._journal.attempt(part, checkpoints.point_to, self._run.folder, self.job, self._run.user_folders)
