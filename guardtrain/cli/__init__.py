"""The `guardtrain` command, with a module or a package for each subcommand. Start at `main`.

The command starts without torch. Whatever needs torch runs in another process, through `child`.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from guardtrain import __version__
from guardtrain.cli.errors import CommandError
from guardtrain.common.text import terminal_text

# Each module has a docstring, `add_arguments(parser)`, and `run(arguments)`, which returns the exit status.
_COMMANDS = {
    "run": "guardtrain.cli.run",
    "report": "guardtrain.cli.report",
    "compare": "guardtrain.cli.compare.command",
    "doctor": "guardtrain.cli.doctor.command",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return the exit status."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except CommandError as error:
        message = terminal_text(" ".join(str(error).splitlines()))
        print(f"guardtrain {arguments.command}: error: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="guardtrain", description="Find, explain and survive memory leaks in PyTorch training."
    )
    parser.add_argument("--version", action="version", version=f"guardtrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, home in _COMMANDS.items():
        module = import_module(home)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
