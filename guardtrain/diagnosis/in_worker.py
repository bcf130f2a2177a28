"""A DataLoader worker's diagnosis of itself. Each of its batches is a step."""

import contextlib
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.user_code import frame_variables
from guardtrain.diagnosis.census.nodes import Root
from guardtrain.diagnosis.census.user_source import stack_of
from guardtrain.diagnosis.context import DiagnosisContext, Gauge
from guardtrain.diagnosis.program import Program
from guardtrain.diagnosis.runner import DiagnosisRunner
from guardtrain.policy.findings import Finding
from guardtrain.resume.position.workers import WorkerStreams
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.resources import host


def start(request: bytes, path: str) -> None:
    """Call within the worker's loop. It ends by itself: with its findings in `path`, or once that folder is gone."""
    queue = _loop_variables()[0]
    if earlier := vars(queue).get("get"):
        earlier.close()
    queue.get = _WorkerDiagnosis(queue, request, Path(path))


class _WorkerDiagnosis:
    """Stands in for the `get` of the worker's queue, which is called between batches."""

    def __init__(self, queue: Any, request: bytes, path: Path) -> None:
        self._queue, self._path, self._sensor = queue, path, HostSensor()
        gauge = Gauge(self._level, self._exact, self._sensor.allocated, self._sensor.allocated)
        self._runner = DiagnosisRunner(DiagnosisContext(_program(), pickle.loads(request), host.SPEC, gauge, 0))
        self._has_fetched = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._advance()
        except Exception:  # the main process then tells what it knows without this
            self._answer(())
        self._has_fetched = False  # if it times out
        message = type(self._queue).get(self._queue, *args, **kwargs)
        self._has_fetched = True
        return message

    def close(self) -> None:
        if vars(self._queue).pop("get", None):
            self._runner.close()
            self._sensor.close()

    def _advance(self) -> None:
        if not self._path.parent.exists():
            self.close()
        elif self._has_fetched:
            self._runner.context.program = _program()  # a persistent worker has a new fetcher in each epoch
            if (diagnosed := self._runner.advance()) is not None:
                self._answer(tuple(replace(each, release=None) for each in diagnosed.findings))

    def _answer(self, findings: tuple[Finding, ...]) -> None:
        self.close()
        with contextlib.suppress(OSError):  # nobody waits for it any more
            draft = self._path.with_suffix(".draft")
            draft.write_bytes(pickle.dumps(findings))
            draft.replace(self._path)

    def _level(self) -> float:
        self._sensor.read()
        return self._sensor.anonymous

    def _exact(self) -> Any:
        self._sensor.read(exact=True)
        return host.exact(self._sensor)


def _loop_variables() -> list[Any]:
    loop = next(each for each in stack_of(sys._getframe()) if each.f_code.co_name == internals.WORKER_LOOP)
    variables = dict(frame_variables(loop))
    return [variables[name] for name in internals.WORKER_VARIABLES]


def _program() -> Program:
    _, dataset, collate_fn, fetcher = _loop_variables()
    collate_fn = collate_fn.collate_fn if isinstance(collate_fn, WorkerStreams) else collate_fn
    roots = [Root("data", "dataset", dataset), Root("data", "collate_fn", collate_fn)]
    return Program(torch.nn.Module(), lambda: roots, list, fetcher, is_worker=True)
