"""Summarize the memory use and the leaks of a run, from its event files, even after a crash or while it runs."""

import argparse
import json
import os
import sys
from typing import TYPE_CHECKING

from guardtrain.cli.errors import CommandError
from guardtrain.common.text import terminal_text

if TYPE_CHECKING:
    from guardtrain.report.runs import Runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        nargs="?",
        default="lightning_logs",
        help="a run's folder, or a folder of runs, where the newest is shown (default: %(default)s)",
    )
    parser.add_argument("--all", action="store_true", help="show every run under PATH, as a table or a JSON list")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", metavar="FILE", help="also write TensorBoard's Memory tab as one file")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a leak remains or memory ran out")
    parser.epilog = "The exit status is 2 if no run is found."


def run(arguments: argparse.Namespace) -> int:
    """Print the report, and return the exit status."""
    # The report is imported only within functions, so that `doctor` still starts where TensorBoard is broken.
    from guardtrain.report.runs import NoRun, find_runs

    _check_paths(arguments)
    try:
        runs = find_runs(arguments.path, of_all=arguments.all)
        text = _as_text(runs, arguments)
        if arguments.html is not None:
            _write_page(arguments.html, _as_page(runs, text, of_all=arguments.all))
    except NoRun as error:
        raise CommandError(str(error)) from None
    except OSError as error:
        raise CommandError(f"{arguments.path} cannot be read: {error}") from None
    _print(text)
    if arguments.all and arguments.json:
        for log in runs.unread:
            print(f"guardtrain report: {terminal_text(log.why)}", file=sys.stderr)
    return _status_of_check(runs, of_all=arguments.all) if arguments.check else 0


def _check_paths(arguments: argparse.Namespace) -> None:
    if not arguments.path.strip():
        raise CommandError("PATH is empty. Give the folder of a run, or a folder of runs such as lightning_logs.")
    if arguments.html is not None and "tfevents" in os.path.basename(arguments.html):
        raise CommandError(f"--html {arguments.html} would overwrite an event file. Use a name such as report.html.")


def _as_text(runs: "Runs", arguments: argparse.Namespace) -> str:
    from guardtrain.report import printout, table

    if arguments.all and arguments.json:
        return json.dumps([printout.as_data(summary) for summary in runs.read_all()], indent=2)
    if arguments.all:
        return table.as_text([*map(table.row_of, runs.read_all()), *map(table.row_of_unreadable, runs.unread)])
    if arguments.json:
        return json.dumps(printout.as_data(runs.newest()), indent=2)
    return printout.as_text(runs.newest())


def _as_page(runs: "Runs", text: str, *, of_all: bool) -> str:
    from guardtrain.report.tab.page import as_html

    if of_all:
        return as_html(runs.read_all(), len(runs.found), text, runs.unread)
    return as_html([runs.newest()], 1, text)


def _status_of_check(runs: "Runs", *, of_all: bool) -> int:
    from guardtrain.report.headline import passes_check

    checked = runs.read_all() if of_all else [runs.newest()]
    if not all(map(passes_check, checked)):
        return 1
    return 2 if of_all and runs.unread else 0


def _write_page(path: str, content: str) -> None:
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise CommandError(f"--html {path} cannot be written: {error.strerror}. Give the name of a file.") from None


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # `| head` has had enough, and the exit status must still be the check's
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
