"""Advice for holders that belong to a library, which the user cannot just clear.

Each row has a test in tests/diagnosis/test_library_holders.py, which leaks through the real library and mends it.
"""

import re
from typing import Any, NamedTuple

from guardtrain.diagnosis.advice import kept, native_calls
from guardtrain.policy.findings import Finding


class LibraryHolder(NamedTuple):
    """The advice for the holders that match a pattern.

    The pattern is searched for in a text made of the libraries' classes on the way to the holder, a space, and the
    holder's full path. A holder `is_handed_over` if the library gathers a stage's outputs in it, to return them.
    Advice against a `call` is given only to a program whose source has that word.
    """

    pattern: str
    advice: str
    call: str | None = None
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
        call="submit",
    ),
    "executor map": LibraryHolder(
        r"\.fs$",
        "Executor.map submits all of its input at once, and keeps the results until they are read. "
        "Give it a few items at a time",
        call=".map(",
    ),
    "imap": LibraryHolder(
        r"multiprocessing\.IMap\w*Iterator\b",
        "Pool.imap runs ahead of its reader with no bound, and keeps the results. Give it a few items at a time",
        call="imap",
    ),
    "queue": LibraryHolder(
        r"(queue\.Queue\b.*\.queue|multiprocessing\.Queue\b.*\._buffer)$",
        "the queue is filled faster than it is read. Give it a maxsize, so that put() waits, and see that it is read",
        call="Queue",
    ),
    "summary writers": LibraryHolder(
        r"\.SummaryWriter\b.*\.all_writers",
        "SummaryWriter.add_scalars opens a writer for each new tag. Keep the tags fixed, or use add_scalar",
        call="add_scalars",
    ),
    "sparse momentum": LibraryHolder(
        r'\.SGD\b.*\["momentum_buffer"\]$',
        "SGD adds each sparse gradient to its momentum without merging them. Use SparseAdam, or momentum=0",
    ),
    "optimizer state": LibraryHolder(
        r"torch\.Optimizer\b.*\.state$",
        "the optimizer keeps its state for parameters that you have replaced. "
        "Remove each old one with optimizer.state.pop(parameter), or reset its values in place",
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
    "artists": LibraryHolder(
        r"matplotlib\.\w*Axes\w*\b.*\._children$",
        "the axes keep all that is drawn on them. Call ax.clear() or plt.clf() before you draw again",
    ),
    "loggers": LibraryHolder(
        r"\.manager\.loggerDict$",
        "logging keeps each logger forever. Give logging.getLogger a fixed name, and put what varies in the message",
        call="getLogger",
    ),
    "cycle": LibraryHolder(
        r"itertools\.cycle\b",
        "itertools.cycle keeps every item of its first pass. Use `while True: yield from loader`",
        call="cycle",
    ),
    "cache": LibraryHolder(
        r"functools\._lru_cache_wrapper \S+$",
        "give the cache a small maxsize, or remove it. Arguments that hash by identity, as tensors do, never hit",
        call="cache",
    ),
    "hooks": LibraryHolder(
        r"\._(\w+_)?hooks$", "register the hook once, or call .remove() on its handle", call="register_"
    ),
    "threads": LibraryHolder(
        r" threading\._active$", "threads are started and never end. Let each finish, or reuse one"
    ),
}

_BEHIND_A_HOOK = re.compile(r"\._(\w+_)?hooks\[")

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


def calls_blamed_for(finding: Finding) -> list[str]:
    """List the calls that the rows for a finding's holder advise against."""
    calls = [row.call for row in _matching_rows(finding) if row.call]
    return calls + native_calls.calls_blamed_for(_owners_package(finding))


def advice_for(finding: Finding) -> str | None:
    """Return the advice for a holder that a library fills, or None for any other finding.

    Details:
        classes: The libraries' classes on the way to the holder. Only a holder that a census found has them.
        library_owner: The library's object that fills the holder.
        is_attached: Whether the holder was put on that object from outside, so that its class knows nothing of it.
        emptied_by: The name of that object's method for emptying the holder.
        gains_entries: Whether the holder gets longer.
        calls: Those of its `calls_blamed_for` that the user's source has.
        maker: The library whose functions the holder has gained.
    """
    if finding.path is None or "classes" not in finding.details:
        return None
    row = _row_for(finding)
    if finding.is_gathered:  # the other advice is for a holder that nothing empties
        return row.advice if row and row.is_handed_over else None
    if row:
        return row.advice
    if maker := finding.details.get("maker"):
        return _advise_on_functions(finding, str(maker))
    owner = finding.details.get("library_owner")
    if not owner or finding.details.get("is_attached"):
        return None
    if finding.cause == "compile":  # the compiler has made the library's object, which is out of the user's reach
        return None
    if finding.cause == "autograd_graph":
        return _advise_on_graphs(finding, str(owner))
    return native_calls.advice_of_row(finding, _owners_package(finding)) or _advise_on_owner(finding, str(owner))


def _advise_on_owner(finding: Finding, owner: str) -> str:
    if _BEHIND_A_HOOK.search(str(finding.path)):  # a new one would only add its hook to the old one's
        undo = "Remove its hooks when you have used it, or give it a copy of the model"
        return f"{owner} has left a hook on the model, and keeps what passes through that. {undo}"
    if method := finding.details.get("emptied_by"):
        return f"{owner} keeps this data internally. Call its {method}() now and then, or make a new one"
    return f"{owner} keeps this data internally. Switch that off if it has a setting, or make a new one now and then"


def _advise_on_graphs(finding: Finding, owner: str) -> str:
    """Advise on graphs that a library stores, where the user cannot edit the line that stores them."""
    if finding.details.get("gains_entries"):
        return f"{_advise_on_owner(finding, owner)}. Or give it detached tensors, if it needs no gradient"
    detach = f"After each step, replace {kept.name_of(finding)} by its .detach()"
    return f"{owner} updates this with gradients on. {detach}, and do the same for each other tensor that it updates"


def _owners_package(finding: Finding) -> str | None:
    package = str(finding.details.get("library_owner")).partition(".")[0]
    return None if package == "torch" else package  # an object of torch's says nothing of the call that its row blames


def _advise_on_functions(finding: Finding, library: str) -> str:
    adds = f"{library} adds its functions here again and again, and never removes them"
    if finding.line is not None:
        return f"{adds}. Run this line once, and not in a loop, or undo it after each use"
    return f"{adds}. Leave out the callback or the option of {library} that does so, or try another version"


def _row_for(finding: Finding) -> LibraryHolder | None:
    return next((row for row in _matching_rows(finding) if _fits_program(row, finding)), None)


def _matching_rows(finding: Finding) -> list[LibraryHolder]:
    text = f"{finding.details['classes']} {finding.path}"
    return [row for row in ROWS.values() if re.search(row.pattern, text)]


def _fits_program(row: LibraryHolder, finding: Finding) -> bool:
    """Tell whether the user's own code makes the call that a row blames."""
    if row.call is None:
        return True
    return row.call in str(finding.details.get("calls", "")).split() and not finding.details.get("maker")
