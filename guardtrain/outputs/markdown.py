"""The cards and the summary, as Markdown for TensorBoard's Text tab."""

import re

from guardtrain.events import Event
from guardtrain.outputs.story import Story
from guardtrain.outputs.text import markdown_text, terminal_text

MOST_LISTED = 50
_ROW = re.compile(r"  ([A-Z][A-Za-z ]{1,11}): +(.*)")
_CODE_ROWS = ("Held by", "Made at", "Kept at", "Resume")


def split_card(message: str) -> tuple[str, list[tuple[str, str]]]:
    """The headline and rows that `cards.card` was given. A line that is no row continues the one before."""
    rows = [("", "")]
    for line in message.split("\n"):
        if rows[0][1] and (match := _ROW.fullmatch(line)):
            rows.append((match[1], match[2]))
        else:
            rows[-1] = (rows[-1][0], f"{rows[-1][1]} {line.strip()}".strip())
    return rows[0][1], rows[1:]


def event_card(event: Event, *, shows_rank: bool) -> str:
    """A table, since unlike a block of code it wraps to the width of the page."""
    headline, rows = split_card(event.message)
    where = f"step {event.step:,}" + (f", rank {event.rank}" if shows_rank or event.rank else "")
    lines = [f"| {markdown_text(event.kind)} | {where}: {markdown_text(headline)} |", "|:--|:--|"]
    for name, value in rows:
        shown = _code(value) if name in _CODE_ROWS else markdown_text(value)
        lines.append(f"| **{name.replace(' ', '&nbsp;')}** | {shown} |")
    return "\n".join(lines) if rows else f"**{markdown_text(event.kind)}** at {where}: {markdown_text(headline)}"


def summary(story: Story) -> str:
    """The verdict, the levels, the card of each leak, and the events, numbered as on the chart."""
    part, events = story.decisive, story.events
    ending = f"The {markdown_text(part.stage)} {markdown_text(part.ending)}."
    blocks = [f"### {markdown_text(story.verdict)}", ending]
    blocks += [f"**{name}:** {level}." for name, level in story.levels]
    blocks += [event_card(event, shows_rank=part.world_size > 1) for event in story.leaks[:3]]
    if events:
        rows = [
            f"| {at} | {each.step:,} | {markdown_text(each.kind)} | {markdown_text(split_card(each.message)[0])} |"
            for at, each in enumerate(events[:MOST_LISTED], start=1)
        ]
        blocks += ["#### Events", "\n".join(["| No. | Step | Kind | What happened |", "|--:|--:|:--|:--|", *rows])]
    if len(events) > MOST_LISTED:
        blocks.append(f"{len(events) - MOST_LISTED:,} more are under `guard/events`.")
    return "\n\n".join(blocks)


def _code(text: str) -> str:
    # Tables are split before code is found, and Markdown's releases differ on what then becomes of these.
    return markdown_text(text) if re.search(r"[`|\\]", text) or not text.strip() else f"`{terminal_text(text)}`"
