"""What `guardtrain run` tells each Python of an attempt, before the script's first line."""

import contextlib
import hashlib
import json
import os
from typing import NamedTuple

VARIABLE = "GUARDTRAIN_ATTEMPT"
_FILE_NAME = "setting.json"
_FAULT_NAME = "fault"
_LONGEST_FAULT = 500


class Setting(NamedTuple):
    """How one attempt starts.

    Attributes:
        folder: The attempt's temporary folder, which is in that of the run.
        seed: The job's, from which all of its starting random state follows.
        home: Where the journal is kept from the first save on. With None, it stays in the run's temporary folder.
        pairs_names: Whether a new name may stand for one of an earlier attempt. It may not if the command has changed.
        inputs: The `file_id` of each pipe or terminal that the run was given to read.
    """

    folder: str
    seed: str
    home: str | None = None
    pairs_names: bool = True
    inputs: tuple[str, ...] = ()

    @property
    def root(self) -> str:
        """The run's temporary folder."""
        return os.path.dirname(self.folder)

    def write(self) -> None:
        with open(os.path.join(self.folder, _FILE_NAME), "w") as file:
            json.dump(self._asdict(), file)

    def report_fault(self, text: str) -> None:
        """Say why no restart may follow, where the journal cannot. A symlink holds the text, and only the first."""
        with contextlib.suppress(OSError):
            os.symlink(text[:_LONGEST_FAULT], os.path.join(self.folder, _FAULT_NAME))

    def fault(self) -> str | None:
        """Return the first that any process of the attempt has reported."""
        with contextlib.suppress(OSError):
            return os.readlink(os.path.join(self.folder, _FAULT_NAME))
        return None


def read_setting() -> Setting | None:
    """Return this process's, unless it is under no `guardtrain run`, or has outlived that."""
    try:
        with open(os.path.join(os.environ[VARIABLE], _FILE_NAME)) as file:
            return Setting(**json.load(file))
    except (KeyError, OSError, ValueError, TypeError):
        return None


def digest(*parts: object) -> str:
    """Return 256 bits, in hexadecimal, that follow from plain data."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def new_token() -> str:
    """Return a name that nothing else has, without drawing from any generator."""
    return os.urandom(8).hex()
