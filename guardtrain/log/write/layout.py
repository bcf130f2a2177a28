"""The charts of TensorBoard's Custom Scalars tab. A run has one layout, so ours is added to the user's."""

from collections.abc import Collection
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.plugins.custom_scalar import layout_pb2

from guardtrain.log.format import event_files
from guardtrain.log.format.curves import devices

LAYOUT_TAG = "custom_scalars__config__"
_TITLE = "Memory (guardtrain)"
_SEARCHED_BYTES = 16 * 2**20  # layouts are written as a run starts


def _our_category(tags: Collection[str]) -> Any:
    charts = {
        "Host: used (MiB)": "memory/host/(used|used_worst_rank)_mib",
        "Host: used against limit (MiB)": "memory/host/(used|limit)_mib",
    }
    for device in devices(tags)[1:]:
        charts[f"{device.upper()}: allocated against reserved (MiB)"] = f"memory/{device}/(allocated|reserved)_mib"
        charts[f"{device.upper()}: peak against limit (MiB)"] = f"memory/{device}/(peak|limit)_mib"
    charts["Compile: rung and graphs"] = "compile/(rung|graphs)"
    category = layout_pb2.Category(title=_TITLE)
    for title, pattern in charts.items():
        category.chart.add(title=title).multiline.tag.append(f"^{pattern}$")
    return category


def layout_to_write(folder: str, tags: Collection[str], *, is_first: bool) -> bytes | None:
    """The user's layout with our charts, or None if that is what the folder has already."""
    system, root = event_files.locate(folder)
    layouts: list[Any] = []
    try:
        files = event_files.list_event_files(system, root, depth=1)
    except OSError:
        return None  # a bucket may be open to writing only, and then the user's layout cannot be known
    for path, size in reversed(files.items()):
        if size > _SEARCHED_BYTES and not is_first:
            return None  # a later one of the user's may lie beyond
        if layouts := _read_layouts(system, path, min(size, _SEARCHED_BYTES)):
            break
    users = [each for each in layouts if all(category.title != _TITLE for category in each.category)] or layouts
    theirs = [category for each in users[-1:] for category in each.category if category.title != _TITLE]
    wanted = layout_pb2.Layout(category=[*theirs, _our_category(tags)])
    return None if layouts[-1:] == [wanted] else bytes(wanted.SerializeToString())


def _read_layouts(system: Any, path: str, stop: int) -> list[Any]:
    try:
        with system.open(path, "rb") as file:
            events = [each.event for each in event_files.find_tagged(file, LAYOUT_TAG, 0, stop)]
        return [layout_pb2.Layout.FromString(event_files.text_of(each)) for each in events if each is not None]
    except (FileNotFoundError, PermissionError, DecodeError):
        return []  # TensorBoard cannot read it either
