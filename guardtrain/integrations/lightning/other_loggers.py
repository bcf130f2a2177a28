"""Passing the curves and the events on to the Trainer's loggers, besides the one whose run has the guard's log."""

import html
import posixpath
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from guardtrain.common.faults import Feature
from guardtrain.common.text import terminal_text
from guardtrain.engine.session import Session
from guardtrain.events import Event
from guardtrain.integrations.lightning.internals import loops as lightning
from guardtrain.log.write.csv_table import CsvTable
from guardtrain.log.write.writers import EventFile, scalars_event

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
    """Writes two files beside the logger's ``metrics.csv``, which stays as it is without the guard."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        # A row for each value, since curves may begin at any step and a new column would mean rewriting the file.
        self._metrics = CsvTable(posixpath.join(logger.log_dir, "guard_metrics.csv"), ("step", "tag", "value"))
        self._events = CsvTable(posixpath.join(logger.log_dir, "guard_events.csv"), ("step", "rank", "kind", "message"))

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._metrics.add((step, tag, value) for tag, value in scalars.items())

    def add_event(self, event: Event) -> None:
        self._events.add([(event.step, event.rank, event.kind, terminal_text(event.message))])
        self._events.flush()

    def finish(self) -> None:
        self._metrics.flush()


class _TensorBoard(_Target):
    """Gives a further TensorBoardLogger the curves. As with the first, they stay out of the logger's own file."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._folder = logger.log_dir
        self._file: EventFile | None = None

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        if self._file is None or self._file.is_full:
            self._file = EventFile(self._folder, is_beside_logger=True)
        self._file.write([scalars_event(time.time(), step, scalars)])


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


_TARGETS = {"CSVLogger": _Csv, "MLFlowLogger": _MLflow, "TensorBoardLogger": _TensorBoard, "WandbLogger": _Wandb}


class OtherLoggers:
    """For one stage, on rank 0. If a logger fails, the guard goes on without it.

    Args:
        events: The guard's own list, of which the first `earlier` are another stage's.
    """

    def __init__(self, loggers: Sequence[Any], session: Session, events: list[Event], earlier: int) -> None:
        self._targets = [_kind_of(each)(each) for each in loggers]
        self._session, self._isolate = session, session.faults.isolate
        self._events, self._sent = events, set(map(id, events[:earlier]))

    def end_step(self, step: int, *, is_logged: bool) -> None:
        if is_logged:
            self._isolate(Feature.USERS_LOGGER, self._send_scalars, step)
        self.send_events()

    def send_events(self) -> None:
        # Another rank's event is put in its place by step, so the new ones need not be the last.
        if len(self._events) != len(self._sent):
            for event in [each for each in self._events if id(each) not in self._sent]:
                self._sent.add(id(event))
                for target in self._targets:
                    self._isolate(Feature.EVENTS_TO_USERS_LOGGER, target.add_event, event)

    def finish(self) -> None:
        self.send_events()
        for target in self._targets:
            self._isolate(Feature.USERS_LOGGER, target.finish)

    def _send_scalars(self, step: int) -> None:
        scalars = self._session.scalars()
        for target in self._targets:
            target.add_scalars(dict(scalars), step)


def _kind_of(logger: Any) -> type[_Target]:
    return next((target for name, target in _TARGETS.items() if lightning.is_a(logger, name)), _Target)


def _describe(event: Event) -> str:
    return terminal_text(f"step {event.step:,}{f' on rank {event.rank}' if event.rank else ''}: {event.message}")
