"""Turning a trace into an event for TensorBoard, with its tables and a bar chart of the bytes that each module made."""

import io
import time
from typing import Any

from PIL import Image, ImageDraw
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard.summary import text

from guardtrain.common.sizes import format_size
from guardtrain.profiling.allocations import GROUPINGS, PHASES, Totals, tabulate, totals_by
from guardtrain.profiling.tracing import TraceRecorder

_MOST_BARS = 30
_COLOURS = dict(zip(PHASES, ("#0072b2", "#e69f00", "#009e73", "#999999"), strict=True))
_RGB = 3  # TensorBoard's number for that colour space

# The chart's layout, in pixels. Each row has a label, a bar and a figure.
_ROW_HEIGHT = 22
_LABEL_WIDTH = 330
_BAR_WIDTH = 480
_FIGURE_WIDTH = 90
_LEGEND_ENTRY_WIDTH = 110
_LONGEST_LABEL = 44  # the characters that fit into a label's width


def profile_event(recorder: TraceRecorder, step: int) -> Any:
    """Return the TensorBoard event that shows a trace under ``profile/``."""
    summary = Summary()
    summary.MergeFrom(text("profile/summary", recorder.usage_table().markdown()))
    for by in GROUPINGS:
        summary.MergeFrom(text(f"profile/by_{by}", tabulate(recorder.allocations, by).markdown()))
    summary.value.add(tag="profile/modules", image=_bar_chart(totals_by(recorder.allocations, "module")))
    return Event(wall_time=time.time(), step=step, summary=summary)


def _bar_chart(modules: dict[str, Totals]) -> Summary.Image:
    """Draw a bar for each of the largest modules, split by phase."""
    shown = list(modules.items())[:_MOST_BARS]
    pixels_per_byte = _BAR_WIDTH / max((totals.nbytes for _, totals in shown), default=1)
    size = (_LABEL_WIDTH + _BAR_WIDTH + _FIGURE_WIDTH, _ROW_HEIGHT * (len(shown) + 2))
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    _draw_legend(draw)
    for index, (name, totals) in enumerate(shown):
        _draw_row(draw, name, totals, top=_ROW_HEIGHT * (index + 1.5), pixels_per_byte=pixels_per_byte)
    png = io.BytesIO()
    image.save(png, format="PNG")
    return Summary.Image(height=image.height, width=image.width, colorspace=_RGB, encoded_image_string=png.getvalue())


def _draw_legend(draw: ImageDraw.ImageDraw) -> None:
    for index, (phase, colour) in enumerate(_COLOURS.items()):
        left = _LABEL_WIDTH + _LEGEND_ENTRY_WIDTH * index
        draw.rectangle((left, 8, left + 10, 18), fill=colour)
        draw.text((left + 16, 7), phase, fill="black")


def _draw_row(draw: ImageDraw.ImageDraw, name: str, totals: Totals, *, top: float, pixels_per_byte: float) -> None:
    label = ascii(name)[1:-1]  # the built-in font has few glyphs
    if len(label) > _LONGEST_LABEL:
        label = "..." + label[3 - _LONGEST_LABEL :]
    draw.text((_LABEL_WIDTH - 8 - draw.textlength(label), top + 2), label, fill="black")
    left = float(_LABEL_WIDTH)
    for phase, colour in _COLOURS.items():
        length = totals.bytes_by_phase[phase] * pixels_per_byte
        if length:
            draw.rectangle((left, top, left + length, top + _ROW_HEIGHT - 6), fill=colour)
            left += length
    draw.text((left + 6, top + 2), format_size(totals.nbytes), fill="black")
