"""The cards and the summary, as Markdown for TensorBoard's Text tab."""

import re

from guardtrain.events import Event
from guardtrain.outputs.story import Story
from guardtrain.outputs.text import markdown_text, terminal_text

_MOST_LISTED = 50
_ROW = re.compile(r"  ([A-Z][A-Za-z ]{1,11}): +(.*)")
_STEP_AGAIN = re.compile(r"^stopped after step [\d,]+: ")
CODE_ROWS = ("Held by", "Made at", "Kept at", "Line", "Resume")


def split_card(message: str) -> tuple[str, list[tuple[str, str]]]:
    """The headline and rows that `cards.card` was given. A line that is no row continues the one before."""
    rows = [("", "")]
    for line in _STEP_AGAIN.sub("", message).split("\n"):  # the step is always shown beside it
        if rows[0][1] and (match := _ROW.fullmatch(line)):
            rows.append((match[1], match[2]))
        else:
            rows[-1] = (rows[-1][0], f"{rows[-1][1]} {line.strip()}".strip())
    return rows[0][1], rows[1:]


def event_card(event: Event, *, shows_rank: bool) -> str:
    """A list: TensorBoard does not wrap a block of code, and breaks the words of a table's narrow column."""
    headline, rows = split_card(event.message)
    where = f"step {event.step:,}" + (f" on rank {event.rank}" if shows_rank or event.rank else "")
    items = [f"- **{name}:** {_code(value) if name in CODE_ROWS else markdown_text(value)}" for name, value in rows]
    return "\n".join([f"**{markdown_text(event.kind)}** at {where}: {markdown_text(headline)}", "", *items]).rstrip()


def summary(story: Story) -> str:
    """The verdict, the levels, the card of each leak, and the events, numbered as on the chart."""
    part, events = story.decisive, story.events
    levels = [f"**{name}:** {level}." for name, level in story.levels]
    ending = f"The {markdown_text(part.stage)} {markdown_text(part.ending)}."
    blocks = [f"### {markdown_text(story.verdict)}", " ".join([ending, *levels])]
    blocks += [event_card(event, shows_rank=part.world_size > 1) for event in story.leaks[:3]]
    if events:
        items = [
            f"{at}. **{markdown_text(each.kind)}** at step {each.step:,}: {markdown_text(split_card(each.message)[0])}"
            for at, each in enumerate(events[:_MOST_LISTED], start=1)
        ]
        blocks += ["#### Events", "\n".join(items)]
    if len(events) > _MOST_LISTED:
        blocks.append(f"{len(events) - _MOST_LISTED:,} more are under `guard/events`.")
    return "\n\n".join(blocks)


def _code(text: str) -> str:
    return markdown_text(text) if "`" in text or "\\" in text or not text.strip() else f"`{terminal_text(text)}`"
