"""Run a training command with the guard on, and restart it whenever it runs out of memory."""

import argparse
import os
import sys
import tempfile

from guardtrain.autoload.switch import named_file
from guardtrain.cli.errors import CommandError
from guardtrain.common.job_names import check_name, new_name
from guardtrain.common.sizes import parse_size

_DEFAULT_RESTARTS = 100
_STATUSES = (
    "Exit status: 0 if the command and its fits finished; 75 if the job ran out of memory, and starting it again under "
    "the same name would get further; 70 if it would not, or the resume was refused; 128 + N if signal N ended the "
    "job. Any other status is the command's own."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--name NAME] [--host-limit SIZE] [--config FILE] [--dirpath DIR] [--max-restarts N] -- COMMAND"
    )
    parser.add_argument("--name", help="the job's name; a later run with the same name resumes it (default: a new job)")
    parser.add_argument(
        "--host-limit",
        metavar="SIZE",
        help="a RAM limit, such as 8GiB. The guard acts to stay under it while a Trainer or a guarded loop runs. "
        "Other code can pass it, and nothing kills the job there (default: the detected limit)",
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a YAML file of the guard's options; not used if the script has its own guard"
    )
    parser.add_argument(
        "--dirpath",
        metavar="DIR",
        help="the folder for the guard's checkpoints, and for its log if no logger takes that",
    )
    parser.add_argument(
        "--max-restarts",
        metavar="N",
        type=int,
        default=_DEFAULT_RESTARTS,
        help="how often the job may be restarted (default: %(default)s)",
    )
    parser.add_argument(
        "words", metavar="COMMAND", nargs=argparse.REMAINDER, help="the training command, such as: python train.py"
    )
    parser.epilog = _STATUSES


def run(arguments: argparse.Namespace) -> int:
    """Run the command under supervision, and return the exit status."""
    command = arguments.words
    if command[:1] == ["--"]:  # argparse leaves it in a remainder.
        command = command[1:]
    if not command:
        raise CommandError("COMMAND is missing. Give it after --, as in: guardtrain run -- python train.py")
    if arguments.max_restarts < 0:
        raise CommandError(f"--max-restarts {arguments.max_restarts} is negative. Use 0 or more.")
    if sys.platform != "linux":
        raise CommandError(
            "this command needs Linux. Elsewhere, use MemoryGuard(resume='NAME') and restart it yourself."
        )
    # These need Linux, and the other commands should not wait for them.
    from guardtrain.supervisor import slurm
    from guardtrain.supervisor.process_tree import ProcessTree
    from guardtrain.supervisor.protocol import Supervision
    from guardtrain.supervisor.restart import Restarter

    tree = ProcessTree()
    temporary = tempfile.TemporaryDirectory(prefix="guardtrain-run-", ignore_cleanup_errors=True)
    with tree.receiving_signals(), temporary as folder:
        supervision = Supervision(
            run=new_name(),
            root=folder,
            name=_checked_name(arguments.name),
            dirpath=_checked_dirpath(arguments.dirpath),
            config=_checked_config(arguments.config),
            host_limit=_checked_limit(arguments.host_limit),
            slurm_job=slurm.note_run(command),
        )
        return Restarter(tree, command, supervision, arguments.max_restarts).run()


def _checked_name(given: str | None) -> str | None:
    if given is None:
        return None
    try:
        return check_name(given, "--name ")
    except ValueError as error:
        raise CommandError(str(error)) from None


def _checked_config(given: str | None) -> str | None:
    """Return the absolute path of the config file to use, which by default is the one that GUARDTRAIN names."""
    from guardtrain.autoload.config_file import read_config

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
    if given is None:
        return None
    try:
        parse_size(given, "--host-limit")
    except ValueError as error:
        raise CommandError(str(error)) from None
    return given


def _checked_dirpath(given: str | None) -> str | None:
    from guardtrain.common.dirpaths import check_dirpath

    try:
        return check_dirpath(given)
    except ValueError as error:
        raise CommandError(f"--{error}") from None
