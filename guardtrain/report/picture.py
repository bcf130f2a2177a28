"""The summary's chart, as a PNG. It is imported only by a run that has an event to mark."""

import io
import math
import textwrap

from PIL import Image, ImageDraw, ImageFont

from guardtrain.report import plots
from guardtrain.report.headline import verdict_of
from guardtrain.report.summary import RunSummary

# TensorBoard shows a picture at about 360 by 215 pixels, so this one has few words, in large type.
_PLOT_SIZE = (400, 190)
_SCALE = 2
_MARGIN, _KEY_ROW = 12, 22
_MOST_LISTED = 12  # the summary's text lists them all
_ANCHORS = {"start": "lm", "middle": "mm", "end": "rm"}


class _Canvas:
    """Drawn from the top down, and cut to length at the end."""

    def __init__(self, most_height: int) -> None:
        self.top = 0.0
        self._image = Image.new("RGB", (_PLOT_SIZE[0] * _SCALE, most_height * _SCALE), "white")
        self._draw = ImageDraw.Draw(self._image)
        self._fonts = {size: ImageFont.load_default(size * _SCALE) for size in (13, 16)}

    def line(self, points: list[plots.Point], colour: str, width: float) -> None:
        self._draw.line([self._at(point) for point in points], fill=colour, width=round(width * _SCALE) + 1)

    def text(self, point: plots.Point, text: str, colour: str, anchor: str = "start", size: int = 13) -> None:
        x, y = self._at(point)
        for shift in (0, 1):  # thin strokes would vanish, as TensorBoard shrinks a picture by dropping pixels
            self._draw.text((x + shift / 2, y + shift / 2), text, colour, self._fonts[size], _ANCHORS[anchor])

    def heading(self, text: str, colour: str) -> None:
        """Up to two lines. The built-in font has few glyphs, so other letters are spelled out."""
        shown = "".join(letter if " " <= letter <= "~" else ascii(letter)[1:-1] for letter in text[:200])
        room = (_PLOT_SIZE[0] - 2 * _MARGIN) * _SCALE
        for width in range(70, 0, -2):
            lines = textwrap.wrap(shown, width, max_lines=2, placeholder="...")
            if all(self._fonts[16].getlength(line) <= room for line in lines):
                break
        for line in lines:
            self.text((_MARGIN, 10), line, colour, size=16)
            self.top += 20

    def mark(self, point: plots.Point, number: int, kind: str) -> None:
        (x, y), radius = self._at(point), plots.MARK_RADIUS * _SCALE
        self._draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=plots.kind_colour(kind))
        self.text(point, str(number), "white", "middle")

    def png(self) -> tuple[bytes, tuple[int, int]]:
        image, encoded = self._image.crop((0, 0, self._image.width, round(self.top * _SCALE))), io.BytesIO()
        image.save(encoded, format="PNG")
        return encoded.getvalue(), image.size

    def _at(self, point: plots.Point) -> plots.Point:
        return point[0] * _SCALE, (point[1] + self.top) * _SCALE


def draw_summary(summary: RunSummary) -> tuple[bytes, tuple[int, int]]:
    """The verdict, the curves with each event marked, and a key to the marks. Returns the PNG and its size."""
    memory, events = plots.memory_plots(summary, _PLOT_SIZE), summary.events
    key_rows = math.ceil(min(len(events), _MOST_LISTED) / 4)
    canvas = _Canvas(len(memory) * _PLOT_SIZE[1] + key_rows * _KEY_ROW + 60)
    canvas.top = 4
    verdict = verdict_of(summary)
    canvas.heading(verdict.text, plots.RED if verdict.tone == "bad" else plots.INK)
    for plot in memory:
        for line in plot.lines:
            canvas.line(*line)
        for label in plot.labels:
            canvas.text(*label)
        for point, number, event in plot.marks:
            canvas.mark(point, number, event.kind)
        canvas.top += _PLOT_SIZE[1]
    for at, event in enumerate(events[:_MOST_LISTED]):
        left, middle = _MARGIN + at % 4 * 96, at // 4 * _KEY_ROW + plots.MARK_RADIUS
        canvas.mark((left + plots.MARK_RADIUS, middle), at + 1, event.kind)
        canvas.text((left + 23, middle), event.kind, plots.INK)
    canvas.top += key_rows * _KEY_ROW
    return canvas.png()
