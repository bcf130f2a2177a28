"""Holders that belong to a library, where "clear it" is no advice. tests/causes has a test for each row."""

import re
from typing import NamedTuple

from guardtrain.policy.findings import Finding


class Row(NamedTuple):
    """`pattern` is searched for in the libraries' classes on the way to the holder, a space, and its full path."""

    pattern: str
    advice: str


ROWS = {
    "predictions": Row(
        r"\.predict_loop\._predictions",
        "Trainer.predict keeps every output. Pass return_predictions=False, and write them with a BasePredictionWriter",
    ),
    "async checkpoints": Row(
        r"\.AsyncCheckpointIO\b",
        "AsyncCheckpointIO queues a copy of each checkpoint faster than they are written. "
        "Save less often, use faster storage, or leave the plugin out",
    ),
    "executor": Row(
        r"concurrent\.ThreadPoolExecutor\b.*\._work_queue",
        "the ThreadPoolExecutor gets work faster than it can do it. Wait for earlier futures before you submit more",
    ),
    "summary writers": Row(
        r"\.SummaryWriter\b.*\.all_writers",
        "SummaryWriter.add_scalars opens a writer for each new tag. Keep the tags fixed, or use add_scalar",
    ),
    "sparse momentum": Row(
        r'\.SGD\b.*\["momentum_buffer"\]$',
        "SGD adds each sparse gradient to its momentum without merging them. Use SparseAdam, or momentum=0",
    ),
    "csv logger": Row(
        r"\.CSVLogger\b.*\.metrics$",
        "CSVLogger keeps its rows until it writes them. Lower flush_logs_every_n_steps",
    ),
    "tar members": Row(
        r"tarfile\.TarFile\b.*\.members$",
        "TarFile remembers each member that it has read. Set its .members = [] as you go, or use smaller shards",
    ),
    "figures": Row(
        r"matplotlib\b.*\.Gcf\.figs",
        "pyplot keeps each figure until plt.close(figure). Call that, or build it as matplotlib.figure.Figure()",
    ),
    "loggers": Row(
        r"\.manager\.loggerDict$",
        "logging keeps each logger for good. Give logging.getLogger a fixed name, and put what varies in the message",
    ),
    "cycle": Row(
        r"itertools\.cycle\b",
        "itertools.cycle keeps every item of its first pass. Use `while True: yield from loader`",
    ),
    "cache": Row(
        r"functools\._lru_cache_wrapper \S+$",
        "give the cache a small maxsize, or remove it. Arguments that hash by identity, as tensors do, never hit",
    ),
    "hooks": Row(r"\._(\w+_)?hooks$", "register the hook once, or call .remove() on its handle"),
    "threads": Row(r" threading\._active$", "threads are started and never end. Let each finish, or reuse one"),
}


def advice_for(finding: Finding) -> str | None:
    """Details, where a census found the holder: ``classes``; ``library_owner``, if it is in a library's object;
    ``is_attached``, if that object's class knows nothing of it.
    """
    if finding.path is None or "classes" not in finding.details:
        return None
    text = f"{finding.details['classes']} {finding.path}"
    if row := next((each for each in ROWS.values() if re.search(each.pattern, text)), None):
        return row.advice
    owner = finding.details.get("library_owner")
    if owner and not finding.details.get("is_attached") and finding.cause != "autograd_graph":
        return f"{owner} keeps this itself. Look for a way to close, reset or bound it, or make a new one now and then"
    return None
