"""The cards and the summary, as Markdown for TensorBoard's Text tab."""

from dataclasses import replace

from guardtrain.common.text import markdown_text, terminal_text
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.read import old_logs
from guardtrain.report.headline import headline_of
from guardtrain.report.levels import level_rows
from guardtrain.report.present import card_of
from guardtrain.report.summary import RunSummary

CODE_ROWS = ("Held by", "Made at", "Line", "File", "Resume", *old_logs.CODE_ROWS)  # the rows that are set as code

_MOST_LEAK_CARDS = 3
_MOST_LISTED = 50  # as many events as the picture marks


def event_card(event: LoggedEvent, *, shows_rank: bool) -> str:
    """Return an event's card as a list, since TensorBoard neither wraps a block of code nor sets a table well."""
    where = f"step {event.step:,}"
    if shows_rank or event.rank:
        where += f" on rank {event.rank}"
    lines = [f"**{markdown_text(event.kind)}** at {where}: {markdown_text(event.card.headline)}", ""]
    for name, value in event.card.rows:
        shown = _code(value) if name in CODE_ROWS else markdown_text(value)
        lines.append(f"- **{name}:** {shown}")
    return "\n".join(lines).rstrip()


def at_a_glance(summary: RunSummary) -> str:
    """Return the headline, the levels, the card of each leak, and the events, numbered as in the picture."""
    stage = summary.decisive
    events = summary.events
    ending = f"The {markdown_text(stage.kind)} {markdown_text(stage.ending)}."
    levels = [f"**{name}:** {level}." for name, level in level_rows(summary, summary.rank)]
    blocks = [f"### {markdown_text(headline_of(summary).text)}", " ".join([ending, *levels])]
    for leak in summary.leaks[:_MOST_LEAK_CARDS]:
        blocks.append(event_card(replace(leak, card=card_of(leak)), shows_rank=stage.world_size > 1))
    if events:
        items = [
            f"{number}. **{markdown_text(event.kind)}** at step {event.step:,}: {markdown_text(event.card.headline)}"
            for number, event in enumerate(events[:_MOST_LISTED], start=1)
        ]
        blocks += ["#### Events", "\n".join(items)]
    if len(events) > _MOST_LISTED:
        blocks.append(f"{len(events) - _MOST_LISTED:,} more are under `guard/events`.")
    return "\n\n".join(blocks)


def _code(text: str) -> str:
    if "\n" in text:  # a line of source under its place
        return ": ".join(map(_code, text.split("\n")))
    is_plain = text.strip() and not any(letter in text for letter in "`\\")
    return f"`{terminal_text(text)}`" if is_plain else markdown_text(text)
