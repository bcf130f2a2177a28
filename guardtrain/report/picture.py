"""Drawing a run's headline and plots as a PNG. Pillow is slow to import, so only a run with an event imports this."""

import io
import math
import textwrap

from PIL import Image, ImageDraw, ImageFont

from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.report import plots
from guardtrain.report.headline import headline_of
from guardtrain.report.summary import RunSummary

# TensorBoard shows a picture at about 360 by 215 pixels, so this one has few words, in large type.
_WIDTH = 400
_PLOT_HEIGHT = 190
_SCALE = 2  # the image has this many pixels for each one of the layout
_MARGIN = 12
_TEXT_SIZE = 13
_HEADING_SIZE = 16
_HEADING_LINE_HEIGHT = 20
_MOST_HEADING_HEIGHT = 60
_KEY_COLUMNS = 4
_KEY_COLUMN_WIDTH = 96
_KEY_ROW_HEIGHT = 22
_MOST_IN_KEY = 12  # the summary's text lists more
_PILLOW_ANCHORS = {"start": "lm", "middle": "mm", "end": "rm"}


def draw_summary(summary: RunSummary) -> tuple[bytes, tuple[int, int]]:
    """Draw the headline, the curves with each event marked, and a key to the marks. Return the PNG and its size."""
    memory_plots = plots.memory_plots(summary, (_WIDTH, _PLOT_HEIGHT))
    events = summary.events[:_MOST_IN_KEY]
    headline = headline_of(summary)
    canvas = _Canvas(_MOST_HEADING_HEIGHT + len(memory_plots) * _PLOT_HEIGHT + _key_height(events))
    canvas.add_heading(headline.text, plots.RED if headline.tone == "bad" else plots.INK)
    for plot in memory_plots:
        canvas.add_plot(plot)
    canvas.add_key(events)
    return canvas.png()


def _key_height(events: list[LoggedEvent]) -> int:
    return math.ceil(len(events) / _KEY_COLUMNS) * _KEY_ROW_HEIGHT


class _Canvas:
    """An image that is filled from the top down, and cut to length at the end."""

    def __init__(self, most_height: int) -> None:
        self._top = 4
        self._image = Image.new("RGB", (_WIDTH * _SCALE, most_height * _SCALE), "white")
        self._draw = ImageDraw.Draw(self._image)
        self._fonts = {size: ImageFont.load_default(size * _SCALE) for size in (_TEXT_SIZE, _HEADING_SIZE)}

    def add_heading(self, text: str, colour: str) -> None:
        """Add up to two lines of text. The built-in font has few glyphs, so other letters are spelled out."""
        shown = "".join(letter if " " <= letter <= "~" else ascii(letter)[1:-1] for letter in text[:200])
        room = (_WIDTH - 2 * _MARGIN) * _SCALE
        for letters_a_line in range(70, 0, -2):
            lines = textwrap.wrap(shown, letters_a_line, max_lines=2, placeholder="...")
            if all(self._fonts[_HEADING_SIZE].getlength(line) <= room for line in lines):
                break
        for line in lines:
            self._write(plots.PlotLabel((_MARGIN, _HEADING_LINE_HEIGHT / 2), line, colour, "start"), _HEADING_SIZE)
            self._top += _HEADING_LINE_HEIGHT

    def add_plot(self, plot: plots.Plot) -> None:
        for line in plot.lines:
            pixels = [self._pixel(point) for point in line.points]
            self._draw.line(pixels, fill=line.colour, width=round(line.width * _SCALE) + 1)
        for label in plot.labels:
            self._write(label)
        for mark in plot.marks:
            self._draw_mark(mark)
        self._top += _PLOT_HEIGHT

    def add_key(self, events: list[LoggedEvent]) -> None:
        """Add each event's mark, with its kind beside it."""
        for index, event in enumerate(events):
            row, column = divmod(index, _KEY_COLUMNS)
            left = _MARGIN + column * _KEY_COLUMN_WIDTH
            middle = row * _KEY_ROW_HEIGHT + plots.MARK_RADIUS
            self._draw_mark(plots.EventMark((left + plots.MARK_RADIUS, middle), index + 1, event))
            self._write(plots.PlotLabel((left + 23, middle), event.kind, plots.INK, "start"))
        self._top += _key_height(events)

    def png(self) -> tuple[bytes, tuple[int, int]]:
        """Return what has been drawn as a PNG, and its size."""
        image = self._image.crop((0, 0, self._image.width, self._top * _SCALE))
        encoded = io.BytesIO()
        image.save(encoded, format="PNG")
        return encoded.getvalue(), image.size

    def _write(self, label: plots.PlotLabel, size: int = _TEXT_SIZE) -> None:
        x, y = self._pixel(label.point)
        anchor = _PILLOW_ANCHORS[label.anchor]
        for shift in (0.0, 0.5):  # thin strokes would vanish, as TensorBoard shrinks a picture by dropping pixels
            self._draw.text((x + shift, y + shift), label.text, label.colour, self._fonts[size], anchor)

    def _draw_mark(self, mark: plots.EventMark) -> None:
        x, y = self._pixel(mark.centre)
        radius = plots.MARK_RADIUS * _SCALE
        self._draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=plots.kind_colour(mark.event.kind))
        self._write(plots.PlotLabel(mark.centre, str(mark.number), "white", "middle"))

    def _pixel(self, point: plots.Point) -> plots.Point:
        x, y = point
        return x * _SCALE, (y + self._top) * _SCALE
