"""Tell what happened in a run, from its event files, even after a crash or while it runs."""

import argparse
import json
import os
import sys

from guardtrain.cli.errors import CommandError
from guardtrain.common.text import terminal_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        nargs="?",
        default="lightning_logs",
        help="a run, or a folder of runs, of which the newest is taken (default: %(default)s)",
    )
    parser.add_argument("--all", action="store_true", help="every run under PATH, as a table or a JSON list")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", metavar="FILE", help="also write TensorBoard's Memory tab as one file")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 if there is a leak, unless it has levelled off"
    )
    parser.epilog = "The exit status is 2 if there is no run to tell of."


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that `doctor` still starts where TensorBoard or protobuf is broken.
    from guardtrain.report import forms as report
    from guardtrain.report import runs

    if not arguments.path.strip():
        raise CommandError("PATH is empty. Give the folder of a run, or a folder of runs such as lightning_logs.")
    if arguments.html is not None and "tfevents" in os.path.basename(arguments.html):
        raise CommandError(f"--html {arguments.html} would overwrite an event file. Use a name such as report.html.")
    try:
        found = runs.find_runs(arguments.path)
        summaries = found.each if arguments.all else lambda: iter([found.newest()])
        if arguments.json:
            told = [report.as_data(each) for each in summaries()]
            text = json.dumps(told if arguments.all else told[0], indent=2)
        elif arguments.all:
            text = report.as_table(summaries())
        else:
            text = report.as_text(next(summaries()))
        if arguments.html is not None:
            from guardtrain.report.tab.page import as_html

            _write_page(arguments.html, as_html(summaries(), len(found.found) if arguments.all else 1, text))
    except runs.NoRun as error:
        raise CommandError(str(error)) from None
    except OSError as error:
        raise CommandError(f"{arguments.path} cannot be read: {error}") from None
    _print(text)
    unread = found.unread if arguments.all else []
    for why in unread:
        print(f"guardtrain report: {terminal_text(why)}", file=sys.stderr)
    if arguments.check and any(each.leaks for each in found.found[: None if arguments.all else 1]):
        return 1
    return 2 if arguments.check and unread else 0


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
