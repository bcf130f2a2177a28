"""Run a training command with the guard on, and start it again whenever memory has ended it."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import uuid
from typing import TYPE_CHECKING

from guardtrain.callbacks.switch import named_file
from guardtrain.cli.errors import CommandError
from guardtrain.outputs.cards import Card, format_count
from guardtrain.outputs.text import terminal_text
from guardtrain.sizes import format_size, parse_size
from guardtrain.supervisor import protocol

if TYPE_CHECKING:
    from guardtrain.supervisor.judge import Attempt
    from guardtrain.supervisor.process_tree import ProcessTree

OUT_OF_MEMORY = 75  # EX_TEMPFAIL
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
_DEFAULT_RESTARTS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--host-limit SIZE] [--config FILE] [--dirpath DIR] [--max-restarts N] -- COMMAND"
    parser.add_argument("--host-limit", metavar="SIZE", help="such as 8GiB (default: the limit that is detected)")
    parser.add_argument(
        "--config", metavar="FILE", help="the guard's options, unless the script has a guard of its own"
    )
    parser.add_argument("--dirpath", metavar="DIR", help="where the guard keeps its checkpoints")
    parser.add_argument(
        "--max-restarts", metavar="N", type=int, default=_DEFAULT_RESTARTS, help="(default: %(default)s)"
    )
    parser.add_argument("words", metavar="COMMAND", nargs=argparse.REMAINDER, help="such as: python train.py")
    parser.epilog = f"The exit status is the command's, or {OUT_OF_MEMORY} if memory ended its last attempt."


def run(arguments: argparse.Namespace) -> int:
    command = arguments.words[arguments.words[:1] == ["--"] :]
    if not command:
        raise CommandError("COMMAND is missing. Give it after --, as in: guardtrain run -- python train.py")
    if arguments.max_restarts < 0:
        raise CommandError(f"--max-restarts {arguments.max_restarts} is negative. Use 0 or more.")
    if sys.platform != "linux":
        raise CommandError("it needs Linux. Elsewhere, use MemoryGuard(resume=True) and a loop of your own.")
    from guardtrain.supervisor.process_tree import ProcessTree

    tree = ProcessTree()
    with tree.receiving_signals(), tempfile.TemporaryDirectory(prefix="guardtrain-run-") as folder:
        config = _checked_config(arguments.config)
        supervision = protocol.Supervision(uuid.uuid4().hex, folder, _checked_dirpath(arguments.dirpath), config)
        supervision = supervision._replace(host_limit=_checked_limit(arguments.host_limit))
        return _run_attempts(tree, command, supervision, arguments.max_restarts)


def _run_attempts(tree: "ProcessTree", command: list[str], supervision: protocol.Supervision, most: int) -> int:
    from guardtrain.supervisor.judge import Attempt

    done: list[Attempt] = []
    while True:
        earlier = list(dict.fromkeys(each.folder for attempt in reversed(done) for each in attempt.fits))
        own = supervision._replace(folder=os.path.join(supervision.folder, str(len(done))), earlier_folders=earlier)
        os.makedirs(own.folder)
        switches = {"GUARDTRAIN": supervision.config or "1", protocol.VARIABLE: own.as_variable()}
        try:
            pid, returncode = tree.run(command, os.environ | switches)
        except OSError as error:
            _say(f"{command[0]} cannot be started: {error.strerror}. Give a command such as: python train.py")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        done.append(attempt := Attempt(pid, returncode, protocol.read_reports(own.folder)))
        if (ending := None if tree.ended_by else attempt.memory_ending) is None:
            _sum_up(_describe_end(attempt, tree.ended_by), done)
            return attempt.status
        why_not = attempt.why_no_restart(done[-2] if len(done) > 1 else None)
        if why_not or len(done) > most:
            _sum_up(f"the job {ending}, and is not started again: {why_not or f'--max-restarts is {most}'}", done)
            return OUT_OF_MEMORY
        _say(f"the job {ending}. Restart {len(done)} of at most {most}.")


def _describe_end(attempt: "Attempt", signalled: signal.Signals | None) -> str:
    if signalled or attempt.status:
        return f"the command ended{f' after {signalled.name}' if signalled else ''} with status {attempt.status}"
    if any(each.ending in ("stop", "oom") for each in attempt.reports):
        hint = "For a restart, let that error through. In a shell script, use `set -e -o pipefail`"
        return f"the command ended with status 0, though a stage of it had stopped for lack of memory. {hint}"
    return "the command finished"


def _sum_up(headline: str, done: "list[Attempt]") -> None:
    from guardtrain.supervisor.judge import steps_redone

    restarts, redone = len(done) - 1, steps_redone(done)
    rows: list[tuple[str, str | None]] = [("Restarts", f"{restarts:,}, with {format_count(redone, 'step')} redone")]
    stages = [stage for attempt in reversed(done) for stage in attempt.reports]
    needed_help = restarts or done[-1].memory_ending
    if stage := next((each for each in stages if each.diagnoses and (needed_help or each.has_leaked)), None):
        # A growth that was cured has no steps left, and may be the largest.
        leak = next((each for each in stage.diagnoses if each.steps_left is not None), stage.diagnoses[0])
        what = f"{format_size(leak.bytes_per_step)} a step in {leak.holder or leak.cause.replace('_', ' ')}"
        rows += [("Leak", f"{what}, at {leak.location}" if leak.location else what), ("Fix", leak.advice)]
    elif any(each.ending == "oom" and each.stage == "fit" for each in done[-1].unfinished):
        rows.append(("Fix", "lower the batch size. If only a few are too large, put `on_oom: skip` in --config"))
    if not stages:
        rows.append(("Guard", "none ran. It needs a Lightning Trainer, and guardtrain in the command's own Python"))
    _say(Card.of(f"{headline}.", rows).text)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have gone
        print(terminal_text(f"guardtrain run: {text}"), file=sys.stderr, flush=True)


def _checked_config(given: str | None) -> str | None:
    """The file to use, which may be the one that GUARDTRAIN names."""
    from guardtrain.config import read_config

    path = named_file() if given is None else given
    if path is None:
        return None
    try:
        config = read_config(path)
    except ValueError as error:
        raise CommandError(f"--config {path!r}: {error}") from None
    if config.callback != "MemoryGuard":
        raise CommandError(
            f"--config {path!r} has a {config.callback}, which neither saves nor resumes. Use MemoryGuard."
        )
    return os.path.abspath(os.path.expanduser(path))


def _checked_limit(given: str | None) -> str | None:
    try:
        if given is not None:
            parse_size(given, "--host-limit")
    except ValueError as error:
        raise CommandError(str(error)) from None
    return given


def _checked_dirpath(given: str | None) -> str | None:
    from guardtrain.dirpaths import check_dirpath

    try:
        return check_dirpath(given)
    except ValueError as error:
        raise CommandError(f"--{error}") from None
