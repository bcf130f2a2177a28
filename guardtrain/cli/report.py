"""Tell what happened in a run, from its event files, even after a crash or while it runs."""

import argparse
import os
import sys

from guardtrain.cli.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, or a folder of runs, of which the newest is taken")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", metavar="FILE", help="also write one self-contained page with plots")
    parser.add_argument("--check", action="store_true", help="exit with 1 if there is a leak that was not withdrawn")
    parser.epilog = "The exit status is 2 if there is no run to tell of."


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that `doctor` still starts where TensorBoard or protobuf is broken.
    from guardtrain.outputs import html, report, runs

    if not arguments.path.strip():
        raise CommandError("PATH is empty. Give the folder of a run, or a folder of runs such as lightning_logs.")
    if arguments.html is not None and "tfevents" in os.path.basename(arguments.html):
        raise CommandError(f"--html {arguments.html} would overwrite an event file. Use a name such as report.html.")
    try:
        summary = runs.read_summary(arguments.path)
    except runs.NoRun as error:
        raise CommandError(str(error)) from None
    except OSError as error:
        raise CommandError(f"{arguments.path} cannot be read: {error}") from None
    if arguments.html is not None:
        _write_page(arguments.html, html.as_html(summary))
    _print(report.as_json(summary) if arguments.json else report.as_text(summary))
    return 1 if arguments.check and summary.leaks else 0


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
