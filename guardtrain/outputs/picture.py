"""The summary's chart, as a PNG. It is imported only by a run that has an event to mark."""

import io

from PIL import Image, ImageDraw, ImageFont

from guardtrain.outputs import plots
from guardtrain.outputs.markdown import split_card
from guardtrain.outputs.story import Story

_SCALE = 2  # Pillow's lines are not smoothed; the browser smooths them as it scales the picture down
_HEADER, _ROW, _MARGIN = 68, 24, 20
_MOST_LISTED = 12
_ANCHORS = {"start": "lm", "middle": "mm", "end": "rm"}


class _Canvas:
    def __init__(self, height: int) -> None:
        self.image = Image.new("RGB", (plots.WIDTH * _SCALE, height * _SCALE), "white")
        self.top = 0
        self._draw = ImageDraw.Draw(self.image)
        self._fonts = {size: ImageFont.load_default(size * _SCALE) for size in (12, 14, 20)}

    def line(self, points: list[plots.Point], colour: str, width: float) -> None:
        self._draw.line([self._at(point) for point in points], fill=colour, width=round(width * _SCALE))

    def text(self, point: plots.Point, text: str, colour: str, anchor: str = "start", size: int = 14) -> None:
        # The built-in font has few glyphs.
        shown = "".join(letter if " " <= letter <= "~" else ascii(letter)[1:-1] for letter in text[:200])
        font, room = self._fonts[size], (plots.WIDTH - _MARGIN - point[0]) * _SCALE
        while anchor == "start" and font.getlength(shown) > room:
            shown = shown[:-6] + "..."
        self._draw.text(self._at(point), shown, fill=colour, font=font, anchor=_ANCHORS[anchor])

    def mark(self, point: plots.Point, number: int, kind: str) -> None:
        (x, y), radius = self._at(point), plots.MARK_RADIUS * _SCALE
        self._draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=plots.kind_colour(kind))
        self.text(point, str(number), "white", "middle", size=12)

    def _at(self, point: plots.Point) -> plots.Point:
        return point[0] * _SCALE, (point[1] + self.top) * _SCALE


def draw_summary(story: Story) -> tuple[bytes, tuple[int, int]]:
    """The verdict, the curves with each event marked, and a key to the marks. Returns the PNG and its size."""
    memory, events = plots.memory_plots(story), story.events
    rows = min(len(events), _MOST_LISTED + 1)
    canvas = _Canvas(_HEADER + len(memory) * plots.HEIGHT + rows * _ROW + _MARGIN)
    canvas.text((_MARGIN, 24), story.verdict, plots.RED if story.is_troubled else plots.INK, size=20)
    canvas.text((_MARGIN, 50), f"The {story.decisive.stage} {story.decisive.ending}.", plots.FAINT)
    canvas.top = _HEADER
    for plot in memory:
        for line in plot.lines:
            canvas.line(*line)
        for label in plot.labels:
            canvas.text(*label)
        for point, number, event in plot.marks:
            canvas.mark(point, number, event.kind)
        canvas.top += plots.HEIGHT
    for number, event in enumerate(events[:_MOST_LISTED], start=1):
        canvas.mark((_MARGIN + plots.MARK_RADIUS, 14), number, event.kind)
        canvas.text((50, 14), event.kind, plots.kind_colour(event.kind))
        canvas.text((115, 14), split_card(event.message)[0], plots.INK)
        canvas.top += _ROW
    if len(events) > _MOST_LISTED:
        canvas.text((50, 14), f"and {len(events) - _MOST_LISTED:,} more, in the Text tab", plots.FAINT)
    encoded = io.BytesIO()
    canvas.image.save(encoded, format="PNG")
    return encoded.getvalue(), canvas.image.size
