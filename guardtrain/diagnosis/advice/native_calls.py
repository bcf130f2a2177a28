"""The advice for memory that a call leaves behind in a library, where no Python object holds it.

Each row has a test in tests/diagnosis/test_native_calls.py, which leaks through the real library and mends it.

Details:
    library: The library that the line calls.
    receiver: The object of that library's that the line uses again and again, as the line spells it.
    library_line: The innermost line of a library's own that leads to the allocation, as a card shows it.
    calls: Those of the `calls_blamed_for` that the user's source has.
    has_memray: Whether memray is installed.
"""

from typing import NamedTuple

from guardtrain.policy.findings import Finding


class NativeCall(NamedTuple):
    """The advice for growth in a library, if the user's source has the word `call`."""

    library: str
    call: str
    advice: str


ROWS = {
    "iterparse": NativeCall(
        "lxml", "iterparse", "iterparse keeps the whole tree. Call .clear() on each element once it has been read"
    ),
    "parquet": NativeCall(
        "pyarrow", "iter_batches", "Arrow keeps the row groups that it has read. Pass pre_buffer=False to ParquetFile"
    ),
    "vocabulary": NativeCall(
        "spacy", "spacy", "spaCy keeps each new word in its vocabulary. Work within `with nlp.vocab.memory_zone():`"
    ),
    "vsimem": NativeCall(
        "rasterio",
        "/vsimem/",
        "a file in /vsimem/ stays in memory after it is closed. Remove it with rasterio.shutil.delete(path)",
    ),
    "database": NativeCall("sqlite3", ":memory:", "a :memory: database keeps every row. Connect to a file"),
    "trace": NativeCall(
        "torch", "jit.trace", "TorchScript never frees what it has compiled. Call torch.jit.trace once, and reuse that"
    ),
}


def calls_blamed_for(library: object) -> list[str]:
    """List the words by which the rows for a library know their calls."""
    return [row.call for row in _rows_of(library)]


def advice_of_row(finding: Finding, library: object) -> str | None:
    """Return the advice of the library's row whose call the program makes, if there is one."""
    calls = str(finding.details.get("calls", "")).split()
    return next((row.advice for row in _rows_of(library) if row.call in calls), None)


def within(finding: Finding) -> str | None:
    """Return the library's line behind the user's, which tells what to avoid or to report."""
    line = finding.details.get("library_line")
    return str(line) if line and finding.path is None else None


def advise(finding: Finding) -> str:
    """Say what to do about a call that leaves memory behind."""
    library = finding.details.get("library")
    if known := advice_of_row(finding, library):
        return known
    release = f". Or try another version of {library}" if library else ""
    if receiver := finding.details.get("receiver"):
        renew = f"replace {receiver}, and what it was built from, with a new one now and then"
        return f"{renew}, since it lasts from step to step. Close the old one if it can be closed{release}"
    if finding.line is not None:
        once = "If it builds the same thing each time, build that once"
        otherwise = "If not, close what it opens, or get its result by other calls"
        return f"each run of this line leaves memory behind. {once}. {otherwise}{release}"
    if not finding.details.get("has_memray", True):
        return "to get the line and the library, pip install memray and run again"
    return f"run the job under memray --native, to see which call allocates{release}"


def _rows_of(library: object) -> list[NativeCall]:
    return [row for row in ROWS.values() if row.library in str(library).split(" or ")]
