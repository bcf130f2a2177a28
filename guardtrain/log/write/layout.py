"""The charts of TensorBoard's Custom Scalars tab. A run has one layout, so ours is added to the user's."""

from collections.abc import Collection
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.plugins.custom_scalar import layout_pb2

from guardtrain.log.format import event_files
from guardtrain.log.format.curves import SPILLED, devices

LAYOUT_TAG = "custom_scalars__config__"
_TITLE = "Memory (guardtrain)"
_SEARCHED_BYTES = 16 * 2**20  # layouts are written as a run starts


def _our_category(tags: Collection[str]) -> Any:
    charts = {
        "Host: used (MiB)": "memory/host/(used|used_worst_rank)_mib",
        "Host: used against limit (MiB)": "memory/host/(used|limit)_mib",
    }
    if SPILLED in tags:
        charts["Host: spilled to disk (MiB)"] = SPILLED
    for device in devices(tags)[1:]:
        charts[f"{device.upper()}: allocated against reserved (MiB)"] = f"memory/{device}/(allocated|reserved)_mib"
        charts[f"{device.upper()}: peak against limit (MiB)"] = f"memory/{device}/(peak|limit)_mib"
    charts["Compile: place in the fallback list, and graphs"] = "compile/(rung|graphs)"
    category = layout_pb2.Category(title=_TITLE)
    for title, pattern in charts.items():
        category.chart.add(title=title).multiline.tag.append(f"^{pattern}$")
    return category


def layout_to_write(folder: str, tags: Collection[str], *, is_first: bool) -> bytes | None:
    """Return the user's layout with our charts, or None if the folder has that already, or it cannot be known."""
    system, root = event_files.locate(folder)
    layouts: list[Any] = []
    try:
        files = event_files.list_event_files(system, root, depth=1)
    except OSError:
        return None  # a bucket may be open to writing only, and then the user's layout cannot be known
    for path, size in reversed(files.items()):
        if size > _SEARCHED_BYTES and not is_first:
            return None  # a later one of the user's may lie beyond
        layouts = _read_layouts(system, path, min(size, _SEARCHED_BYTES))
        if layouts:
            break
    wanted = layout_pb2.Layout(category=[*_users_categories(layouts), _our_category(tags)])
    if layouts and layouts[-1] == wanted:
        return None
    return bytes(wanted.SerializeToString())


def _users_categories(layouts: list[Any]) -> list[Any]:
    """Return the categories of the user's last layout, or else those that our own last layout has kept of theirs."""
    if not layouts:
        return []
    users = [layout for layout in layouts if all(category.title != _TITLE for category in layout.category)]
    latest = users[-1] if users else layouts[-1]
    return [category for category in latest.category if category.title != _TITLE]


def _read_layouts(system: Any, path: str, stop: int) -> list[Any]:
    try:
        with system.open(path, "rb") as file:
            events = [tagged.event for tagged in event_files.find_tagged(file, LAYOUT_TAG, 0, stop)]
        return [layout_pb2.Layout.FromString(event_files.text_of(event)) for event in events if event is not None]
    except (FileNotFoundError, PermissionError, DecodeError):
        return []  # TensorBoard cannot read it either
