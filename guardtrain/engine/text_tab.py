"""Showing the events and the summary as text, for a TensorBoard that lacks the Memory tab."""

from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.write.run_log import RunLog
from guardtrain.report import markdown
from guardtrain.report.summary import RunSummary


def add_event(log: RunLog, event: LoggedEvent) -> None:
    """Log an event, both as a card and as a record."""
    log.add_card(event.step, markdown.event_card(event, shows_rank=log.world_size > 1))
    log.add_event(event)


def add_summary(log: RunLog, step: int) -> None:
    """Log the summary of a stage that has ended, with a chart if it has events."""
    with log.stage_so_far() as stage:
        summary = RunSummary([stage])
        text = markdown.at_a_glance(summary)
        chart = None
        if summary.events:
            from guardtrain.report.picture import draw_summary  # Pillow is slow to import

            chart = draw_summary(summary)
    log.add_summary(step, text)
    if chart is not None:
        log.add_chart(step, *chart)
