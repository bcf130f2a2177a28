"""A bar chart of the bytes that each module made, for TensorBoard."""

import io

from PIL import Image, ImageDraw
from tensorboard.compat.proto.summary_pb2 import Summary

from guardtrain.common.sizes import format_size
from guardtrain.profiling.allocations import PHASES, Group

MOST_BARS = 30
_COLOURS = dict(zip(PHASES, ("#0072b2", "#e69f00", "#009e73", "#999999"), strict=True))
_ROW, _LABELS, _BARS, _FIGURES = 22, 330, 480, 90
_LONGEST_NAME = 44


def image_chart(groups: dict[str, Group]) -> Summary.Image:
    """One bar for each of the largest groups, split by phase."""
    shown = list(groups.items())[:MOST_BARS]
    scale = _BARS / max((each.by_phase.total() for _, each in shown), default=1)
    image = Image.new("RGB", (_LABELS + _BARS + _FIGURES, _ROW * (len(shown) + 2)), "white")
    draw = ImageDraw.Draw(image)
    for index, (phase, colour) in enumerate(_COLOURS.items()):
        x = _LABELS + 110 * index
        draw.rectangle((x, 8, x + 10, 18), fill=colour)
        draw.text((x + 16, 7), phase, fill="black")
    for index, (name, each) in enumerate(shown):
        top, left = _ROW * (index + 1.5), float(_LABELS)
        label = ascii(name)[1:-1]  # the built-in font has few glyphs
        label = label if len(label) <= _LONGEST_NAME else "..." + label[3 - _LONGEST_NAME :]
        draw.text((_LABELS - 8 - draw.textlength(label), top + 2), label, fill="black")
        for phase, colour in _COLOURS.items():
            if length := each.by_phase[phase] * scale:
                draw.rectangle((left, top, left + length, top + _ROW - 6), fill=colour)
                left += length
        draw.text((left + 6, top + 2), format_size(each.by_phase.total()), fill="black")
    encoded = io.BytesIO()
    image.save(encoded, format="PNG")
    return Summary.Image(height=image.height, width=image.width, colorspace=3, encoded_image_string=encoded.getvalue())
