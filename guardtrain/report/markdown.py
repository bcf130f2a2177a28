"""The cards and the summary, as Markdown for TensorBoard's Text tab."""

from guardtrain.common.text import markdown_text, terminal_text
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.report.headline import verdict_of
from guardtrain.report.summary import RunSummary

_MOST_LISTED = 50
CODE_ROWS = ("Held by", "Made at", "Kept at", "Line", "File", "Resume")  # logs of 0.1.0 have "Kept at"


def event_card(event: LoggedEvent, *, shows_rank: bool) -> str:
    """A list: TensorBoard does not wrap a block of code, and breaks the words of a table's narrow column."""
    headline, rows = event.card.headline, event.card.rows
    where = f"step {event.step:,}" + (f" on rank {event.rank}" if shows_rank or event.rank else "")
    items = [f"- **{name}:** {_code(value) if name in CODE_ROWS else markdown_text(value)}" for name, value in rows]
    return "\n".join([f"**{markdown_text(event.kind)}** at {where}: {markdown_text(headline)}", "", *items]).rstrip()


def at_a_glance(summary: RunSummary) -> str:
    """The verdict, the levels, the card of each leak, and the events, numbered as on the chart."""
    part, events = summary.decisive, summary.events
    levels = [f"**{name}:** {level}." for name, level in summary.levels]
    ending = f"The {markdown_text(part.stage)} {markdown_text(part.ending)}."
    blocks = [f"### {markdown_text(verdict_of(summary).text)}", " ".join([ending, *levels])]
    blocks += [event_card(event, shows_rank=part.world_size > 1) for event in summary.leaks[:3]]
    if events:
        items = [
            f"{at}. **{markdown_text(each.kind)}** at step {each.step:,}: {markdown_text(each.card.headline)}"
            for at, each in enumerate(events[:_MOST_LISTED], start=1)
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
