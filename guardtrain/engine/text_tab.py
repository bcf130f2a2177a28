"""Showing the events and the summary as text, for a TensorBoard that lacks the Memory tab.

The report's code makes these texts. A fault in it goes to `on_fault`, and costs the log only that text.
"""

from collections.abc import Callable

from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.write.run_log import RunLog
from guardtrain.report import markdown
from guardtrain.report.summary import RunSummary


def _raise(error: Exception) -> None:
    raise error


def add_event(log: RunLog, event: LoggedEvent, *, on_fault: Callable[[Exception], None] = _raise) -> None:
    """Log an event, both as a card and as a record."""
    try:
        card = markdown.event_card(event, shows_rank=log.world_size > 1)
    except Exception as error:
        log.add_event(event)
        on_fault(error)
    else:
        log.add_card(event.step, card)  # first, so that it is written along with the record
        log.add_event(event)


def add_summary(log: RunLog, step: int, *, on_fault: Callable[[Exception], None] = _raise) -> None:
    """Log the summary of a stage that has ended, with a chart if it has events."""
    text = None
    chart = None
    try:
        with log.stage_so_far() as stage:
            summary = RunSummary([stage])
            text = markdown.at_a_glance(summary)
            if summary.events:
                from guardtrain.report.picture import draw_summary  # Pillow is slow to import

                chart = draw_summary(summary)
    except Exception as error:
        on_fault(error)
    if text is not None:
        log.add_summary(step, text)
    if chart is not None:
        log.add_chart(step, *chart)
