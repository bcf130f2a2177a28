"""Resuming the runs of W&B and MLflow. Neither can take a row back, so a step that is redone is logged twice."""

import atexit
import contextlib
import os
import shutil
import weakref
from typing import Any

import psutil

from guardtrain.resume.loggers import private_names
from guardtrain.resume.loggers.base import LoggerRun, State

_opened_by_lightning: weakref.WeakSet[Any] = weakref.WeakSet()  # MLflow loggers that the script had not used by then


class WandbRun(LoggerRun):
    """A WandbLogger's run. A resume finishes the second run, and opens the first by its id."""

    def state(self) -> State | None:
        if (run := self._run) is None:
            return None
        return {"id": run.id, "name": run.name, "project": run.project, "entity": run.entity, "start": self._start}

    def resume(self, earlier: State, *, is_latest: bool) -> None:
        second = self._run
        if second is None or self._is_spawned:  # the parent of a spawned rank owns the run
            return
        if second.id != earlier["id"]:
            self._move(second, earlier)
        self._start = earlier["start"]

    def folder(self) -> str | None:
        return None if self._run is None else os.path.abspath(self._run.settings.wandb_dir)

    @property
    def _run(self) -> Any:
        run = private_names.experiment_of(self._logger) if self._writes else None
        return None if run is None or run.settings.mode in ("disabled", "shared") else run

    def _extent(self) -> int:
        return 0 if self._run is None else int(self._run.step)

    def _move(self, second: Any, earlier: State) -> None:
        import wandb

        is_repeat = self._repeats(earlier) and not second.resumed
        path = second.path
        folder = os.path.dirname(second.dir)
        settings = _settings_of(second)
        identity = {key: earlier[key] or None for key in ("id", "name", "project", "entity")}
        second.finish()
        try:
            first = private_names.reopen_wandb(self._logger, settings | identity)
        except Exception:  # the user may have deleted the first run
            second.__dict__ = vars(private_names.reopen_wandb(self._logger, settings))
            raise
        second.__dict__ = vars(first)  # the script may be holding it, and a finished run refuses to log
        if is_repeat:
            shutil.rmtree(folder, ignore_errors=True)
        if is_repeat and not first.offline:
            wandb.Api().run(path).delete()


def _settings_of(run: Any) -> dict[str, Any]:
    """Return the arguments that resume a W&B run. The script may have opened it with some that the logger lacks."""
    names = ("id", "name", "project", "entity", "tags", "group", "job_type", "notes")
    return {name: getattr(run, name) or None for name in names} | {
        "mode": run.settings.mode,
        "dir": run.settings.root_dir,
        "config": dict(run.config),
        "resume": "allow",
        "allow_val_change": True,
    }


class MLflowRun(LoggerRun):
    """An MLFlowLogger's run. A resume opens the first run, and marks the second as deleted, which MLflow can undo."""

    @staticmethod
    def before_opening(logger: Any) -> None:
        if private_names.has_mlflow_run(logger):
            _opened_by_lightning.discard(logger)
        else:
            _opened_by_lightning.add(logger)

    def state(self) -> State | None:
        if not self._writes:
            return None
        self._flush()
        return {"id": self._logger.run_id, "start": self._start}

    def resume(self, earlier: State, *, is_latest: bool) -> None:
        if not self._writes:
            return
        self._flush()
        client = self._logger.experiment
        second = self._logger.run_id
        first = client.get_run(earlier["id"]).info
        client.update_run(first.run_id, status="RUNNING")  # which fails if the user has deleted it
        private_names.set_mlflow_run(self._logger, first.run_id, first.experiment_id)
        if second != first.run_id:
            self._leave(client, second, is_repeat=self._repeats(earlier))
        self._start = earlier["start"]

    def folder(self) -> str | None:
        folder = self._logger.save_dir
        return os.path.abspath(str(folder)) if folder else None

    def _extent(self) -> int:
        self._flush()
        return len(self._logger.experiment.get_run(self._logger.run_id).data.metrics)

    def _flush(self) -> None:
        import mlflow

        if private_names.logs_in_background(self._logger):
            mlflow.flush_async_logging()

    def _leave(self, client: Any, second: str, *, is_repeat: bool) -> None:
        import mlflow

        active = mlflow.active_run()
        if active is not None and active.info.run_id == second:
            return  # the script has started it, and will end it
        client.set_terminated(second)
        has_begun_here = client.get_run(second).info.start_time / 1000 >= psutil.Process().create_time()
        if self._logger in _opened_by_lightning:
            client.delete_run(second)
        elif is_repeat and has_begun_here:  # the script may have noted its id, and a deleted run refuses to log
            atexit.register(_delete_if_unused, client, second, _contents(client, second))


def _contents(client: Any, run_id: str) -> object:
    data = client.get_run(run_id).data
    return data.to_dictionary(), [artifact.path for artifact in client.list_artifacts(run_id)]


def _delete_if_unused(client: Any, run_id: str, contents: object) -> None:
    with contextlib.suppress(Exception):  # the job is over, and an empty run does no harm
        if _contents(client, run_id) == contents:
            client.delete_run(run_id)
