"""Reading what an offline run of W&B has written."""

import json
import struct

WANDB_BLOCK = 32768


def read_wandb(folder):
    """The rows and the summary in the run's file, which is framed as a LevelDB log is."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, data, rows, summary = next(folder.glob("*.wandb")).read_bytes(), 7, b"", [], {}
    while (at := at + (left if (left := -at % WANDB_BLOCK) < 7 else 0)) + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        data, at = data + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            record, data = Record.FromString(data), b""
            items = lambda entries: {e.key or ".".join(e.nested_key): json.loads(e.value_json) for e in entries}  # noqa: E731
            summary |= items(record.summary.update)
            rows += [items(record.history.item) | {"_step": record.history.step.num}] * record.HasField("history")
    return rows, summary
