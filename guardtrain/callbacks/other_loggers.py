"""Passing the curves and the events on to the Trainer's loggers other than TensorBoard's."""

import csv
import html
import posixpath
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import fsspec

from guardtrain.callbacks import lightning_internals as lightning
from guardtrain.events import Event
from guardtrain.faults import Part
from guardtrain.outputs.text import terminal_text
from guardtrain.session import Session

_MOST_ROWS, _MOST_CARDS = 2000, 50
_LONGEST_TAG = 5000  # MLflow's


class _Target:
    """Any logger takes scalars, at the step that it is given."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._logger.log_metrics(scalars, step=step)

    def add_event(self, event: Event) -> None:
        pass

    def finish(self) -> None:
        pass


class _Csv(_Target):
    def add_event(self, event: Event) -> None:
        system, folder = fsspec.core.url_to_fs(self._logger.experiment.log_dir)
        is_new = not system.exists(path := posixpath.join(folder, "guard_events.csv"))
        rows = [("step", "rank", "kind", "message")] * is_new
        with system.open(path, "a", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([*rows, (event.step, event.rank, event.kind, terminal_text(event.message))])


class _MLflow(_Target):
    _count = 0  # two events may have the same step and kind

    def add_event(self, event: Event) -> None:
        client, run, text = self._logger.experiment, self._logger.run_id, _describe(event)
        client.set_tag(run, f"guard/{event.kind}", text[:_LONGEST_TAG])
        self._count += 1
        client.log_text(run, text, f"guard/step-{event.step:08d}-event-{self._count}-{event.kind}.txt")


class _Wandb(_Target):
    """Each committed row moves W&B's own step on, so everything joins the user's next row instead."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._rows: list[dict[str, float]] = []
        self._cards: deque[str] = deque(maxlen=_MOST_CARDS)

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._rows.append(row := lightning.wandb_row(self._logger, scalars, step))
        if len(self._rows) > _MOST_ROWS:
            del self._rows[1:-1:2]
        self._logger.experiment.log(dict(row), commit=False)

    def add_event(self, event: Event) -> None:
        import wandb

        run, text = self._logger.experiment, _describe(event)
        run.summary[f"guard/{event.kind}"] = text
        self._cards.appendleft(f"<pre>{html.escape(text)}</pre>")  # a row keeps only the last panel that it is given
        run.log({"guard/events": wandb.Html("".join(self._cards), inject=False)}, commit=False)

    def finish(self) -> None:
        """A run that has logged no row has no counter to disturb, and would have no curve."""
        run = self._logger.experiment
        if self._rows and run.settings.mode not in ("shared", "disabled") and run.step == 0:
            for row in self._rows:
                run.log(row)


_TARGETS = {"CSVLogger": _Csv, "MLFlowLogger": _MLflow, "WandbLogger": _Wandb}


class OtherLoggers:
    """For one stage, on rank 0. If a logger fails, the guard goes on without it.

    Args:
        events: The guard's own list, of which the first `earlier` are another stage's.
    """

    def __init__(self, loggers: Sequence[Any], session: Session, events: list[Event], earlier: int) -> None:
        self._targets = [_kind_of(each)(each) for each in loggers]
        self._session, self._attempt = session, session.faults.attempt
        self._events, self._sent = events, set(map(id, events[:earlier]))

    def end_step(self, step: int, *, is_logged: bool) -> None:
        if is_logged:
            self._attempt(Part.USERS_LOGGER, self._send_scalars, step)
        self.send_events()

    def send_events(self) -> None:
        # Another rank's event is put in its place by step, so the new ones need not be the last.
        if len(self._events) != len(self._sent):
            for event in [each for each in self._events if id(each) not in self._sent]:
                self._sent.add(id(event))
                for target in self._targets:
                    self._attempt(Part.EVENTS_TO_USERS_LOGGER, target.add_event, event)

    def finish(self) -> None:
        self.send_events()
        for target in self._targets:
            self._attempt(Part.USERS_LOGGER, target.finish)

    def _send_scalars(self, step: int) -> None:
        scalars = self._session.scalars()
        for target in self._targets:
            target.add_scalars(dict(scalars), step)


def _kind_of(logger: Any) -> type[_Target]:
    return next((target for name, target in _TARGETS.items() if lightning.is_a(logger, name)), _Target)


def _describe(event: Event) -> str:
    return terminal_text(f"step {event.step:,}{f' on rank {event.rank}' if event.rank else ''}: {event.message}")
