"""Advice for holders that belong to a library, which the user cannot just clear.

Each row has a test in tests/diagnosis/test_library_holders.py, which leaks through the real library and mends it.
"""

import re
from typing import Any, NamedTuple

from guardtrain.policy.findings import Finding


class LibraryHolder(NamedTuple):
    """The advice for the holders that match a pattern.

    The pattern is searched for in a text made of the libraries' classes on the way to the holder, a space, and the
    holder's full path. A holder `is_handed_over` if the library gathers a stage's outputs in it, to return them.
    """

    pattern: str
    advice: str
    is_handed_over: bool = False


ROWS = {
    "predictions": LibraryHolder(
        r"\.predict_loop\._predictions",
        "Trainer.predict keeps every output. Pass return_predictions=False, and write them with a BasePredictionWriter",
        is_handed_over=True,
    ),
    "async checkpoints": LibraryHolder(
        r"\.AsyncCheckpointIO\b",
        "AsyncCheckpointIO queues a copy of each checkpoint faster than they are written. "
        "Save less often, use faster storage, or leave the plugin out",
    ),
    "executor": LibraryHolder(
        r"concurrent\.ThreadPoolExecutor\b.*\._work_queue",
        "the ThreadPoolExecutor gets work faster than it can do it. Wait for earlier futures before you submit more",
    ),
    "summary writers": LibraryHolder(
        r"\.SummaryWriter\b.*\.all_writers",
        "SummaryWriter.add_scalars opens a writer for each new tag. Keep the tags fixed, or use add_scalar",
    ),
    "sparse momentum": LibraryHolder(
        r'\.SGD\b.*\["momentum_buffer"\]$',
        "SGD adds each sparse gradient to its momentum without merging them. Use SparseAdam, or momentum=0",
    ),
    "csv logger": LibraryHolder(
        r"\.CSVLogger\b.*\.metrics$",
        "CSVLogger keeps its rows until it writes them. Lower flush_logs_every_n_steps",
    ),
    "tar members": LibraryHolder(
        r"tarfile\.TarFile\b.*\.members$",
        "TarFile remembers each member that it has read. Set its .members = [] as you go, or use smaller shards",
    ),
    "figures": LibraryHolder(
        r"matplotlib\b.*\.Gcf\.figs",
        "pyplot keeps each figure until plt.close(figure). Call that, or build it as matplotlib.figure.Figure()",
    ),
    "loggers": LibraryHolder(
        r"\.manager\.loggerDict$",
        "logging keeps each logger for good. Give logging.getLogger a fixed name, and put what varies in the message",
    ),
    "cycle": LibraryHolder(
        r"itertools\.cycle\b",
        "itertools.cycle keeps every item of its first pass. Use `while True: yield from loader`",
    ),
    "cache": LibraryHolder(
        r"functools\._lru_cache_wrapper \S+$",
        "give the cache a small maxsize, or remove it. Arguments that hash by identity, as tensors do, never hit",
    ),
    "hooks": LibraryHolder(r"\._(\w+_)?hooks$", "register the hook once, or call .remove() on its handle"),
    "threads": LibraryHolder(
        r" threading\._active$", "threads are started and never end. Let each finish, or reuse one"
    ),
}

# For each of a Trainer's stages, the hooks that run between its epochs. A fit's validation hooks are not among them:
# a holder that they empty does not grow for a whole epoch.
_EPOCH_HOOKS = {
    "fit": ("on_train_epoch_start", "on_train_epoch_end"),
    "validate": ("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end"),
    "test": ("on_test_start", "on_test_epoch_start", "on_test_epoch_end", "on_test_end"),
    "predict": ("on_predict_start", "on_predict_epoch_start", "on_predict_epoch_end", "on_predict_end"),
}


def epoch_hooks(framework: Any) -> tuple[str, ...]:
    """Return the names of the hooks that run between the epochs of a Trainer's present stage."""
    stage = getattr(getattr(framework, "state", None), "fn", None)
    return _EPOCH_HOOKS.get(getattr(stage, "value", ""), ())


def is_handed_over(finding: Finding) -> bool:
    """Tell whether a finding's holder is a library's own list of the outputs that a stage returns."""
    row = _row_for(finding)
    return row is not None and row.is_handed_over


def advice_for(finding: Finding) -> str | None:
    """Return the advice for a holder that a library fills, or None for any other finding.

    Details:
        classes: The libraries' classes on the way to the holder. Only a holder that a census found has them.
        library_owner: The library's object that fills the holder.
        is_attached: Whether the holder was put on that object from outside, so that its class knows nothing of it.
    """
    if finding.path is None or "classes" not in finding.details:
        return None
    row = _row_for(finding)
    if finding.is_gathered:  # the other advice is for a holder that nothing empties
        return row.advice if row and row.is_handed_over else None
    if row:
        return row.advice
    owner = finding.details.get("library_owner")
    if owner and not finding.details.get("is_attached") and finding.cause != "autograd_graph":
        return f"{owner} keeps this itself. Look for a way to close, reset or bound it, or make a new one now and then"
    return None


def _row_for(finding: Finding) -> LibraryHolder | None:
    text = f"{finding.details['classes']} {finding.path}"
    return next((row for row in ROWS.values() if re.search(row.pattern, text)), None)
