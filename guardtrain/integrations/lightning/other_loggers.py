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
from guardtrain.integrations.lightning.internals import loops
from guardtrain.log.write.csv_table import CsvTable
from guardtrain.log.write.writers import EventFile, scalars_event

_MOST_ROWS = 2000  # that are kept for a W&B run in which the script logs nothing
_MOST_CARDS = 50  # in W&B's panel of events
_LONGEST_TAG = 5000  # MLflow's


class _Target:
    """Passes scalars to any logger, through its `log_metrics`. It has no place for events."""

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
    """Also gives an MLflow run each event, as a tag and as a text file."""

    _count = 0  # two events may have the same step and kind

    def add_event(self, event: Event) -> None:
        client = self._logger.experiment
        run = self._logger.run_id
        text = _describe(event)
        client.set_tag(run, f"guard/{event.kind}", text[:_LONGEST_TAG])
        self._count += 1
        client.log_text(run, text, f"guard/step-{event.step:08d}-event-{self._count}-{event.kind}.txt")


class _Wandb(_Target):
    """Adds everything to the user's next row in W&B, since each row that is committed moves W&B's own step on."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._rows: list[dict[str, float]] = []
        self._cards: deque[str] = deque(maxlen=_MOST_CARDS)

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        row = loops.wandb_row(self._logger, scalars, step)
        self._rows.append(row)
        if len(self._rows) > _MOST_ROWS:
            del self._rows[1:-1:2]
        self._logger.experiment.log(dict(row), commit=False)

    def add_event(self, event: Event) -> None:
        import wandb

        run = self._logger.experiment
        text = _describe(event)
        run.summary[f"guard/{event.kind}"] = text
        self._cards.appendleft(f"<pre>{html.escape(text)}</pre>")  # a row keeps only the last panel that it is given
        run.log({"guard/events": wandb.Html("".join(self._cards), inject=False)}, commit=False)

    def finish(self) -> None:
        """Commit the guard's rows to a run that has none. It has no step to disturb, and would have no curve."""
        run = self._logger.experiment
        if self._rows and run.settings.mode not in ("shared", "disabled") and run.step == 0:
            for row in self._rows:
                run.log(row)


_TARGETS = {"CSVLogger": _Csv, "MLFlowLogger": _MLflow, "TensorBoardLogger": _TensorBoard, "WandbLogger": _Wandb}


class OtherLoggers:
    """Passes one stage's curves and events on, on rank 0. If a logger fails, the guard does without it.

    Args:
        events: The guard's own list, of which the first `earlier` are another stage's.
    """

    def __init__(self, loggers: Sequence[Any], session: Session, events: list[Event], earlier: int) -> None:
        self._targets = [_target_for(logger) for logger in loggers]
        self._session = session
        self._isolate = session.faults.isolate
        self._events = events
        self._sent = set(map(id, events[:earlier]))

    def end_step(self, step: int, *, is_logged: bool) -> None:
        """Send the new events, and the curves if Lightning logs this step."""
        if is_logged:
            self._isolate(Feature.USERS_LOGGER, self._send_scalars, step)
        self.send_events()

    def send_events(self) -> None:
        """Send the events that have not been sent yet."""
        if len(self._events) == len(self._sent):
            return
        # Another rank's event is put in its place by step, so the new ones need not be the last.
        new = [event for event in self._events if id(event) not in self._sent]
        for event in new:
            self._sent.add(id(event))
            for target in self._targets:
                self._isolate(Feature.EVENTS_TO_USERS_LOGGER, target.add_event, event)

    def finish(self) -> None:
        """Send and flush what is left, as the session has closed."""
        self.send_events()
        for target in self._targets:
            self._isolate(Feature.USERS_LOGGER, target.finish)

    def _send_scalars(self, step: int) -> None:
        scalars = self._session.scalars()
        for target in self._targets:
            target.add_scalars(dict(scalars), step)


def _target_for(logger: Any) -> _Target:
    kind = next((kind for name, kind in _TARGETS.items() if loops.is_a(logger, name)), _Target)
    return kind(logger)


def _describe(event: Event) -> str:
    rank = f" on rank {event.rank}" if event.rank else ""
    return terminal_text(f"step {event.step:,}{rank}: {event.message}")
