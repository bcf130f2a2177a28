"""What `guardtrain run` tells each Python of an attempt, before the script's first line."""

import contextlib
import hashlib
import json
import os
from typing import NamedTuple

VARIABLE = "GUARDTRAIN_ATTEMPT"  # has the attempt's folder
PARENT_VARIABLE = "GUARDTRAIN_PROCESS"  # has the name of the nearest Python among a process's ancestors
_FILE_NAME = "setting.json"
_FAULT_NAME = "fault"
_LONGEST_FAULT = 500  # characters, which have to fit into a symlink


class Setting(NamedTuple):
    """How one attempt starts.

    Attributes:
        folder: The attempt's temporary folder, which is in that of the run.
        seed: The job's seed, from which all of its starting random state follows.
        home: Where the journal is kept from the first save on. With None, it stays in the run's temporary folder.
        pairs_names: Whether a new name may stand for one of an earlier attempt. It may not if the command has changed.
        inputs: The `paths.file_id` of each pipe or terminal that the run was given to read.
    """

    folder: str
    seed: str
    home: str | None = None
    pairs_names: bool = True
    inputs: tuple[str, ...] = ()

    @property
    def root(self) -> str:
        """Return the run's temporary folder."""
        return os.path.dirname(self.folder)

    def training_flag(self, process: str) -> str:
        """Return the path of the file that exists while the process of that name trains."""
        return os.path.join(self.folder, f"{process}.training")

    def write(self) -> None:
        """Store this in the attempt's folder, where `read_setting` finds it."""
        with open(os.path.join(self.folder, _FILE_NAME), "w") as file:
            json.dump(self._asdict(), file)

    def report_fault(self, text: str) -> None:
        """Say why no restart may follow, where the journal cannot be written. Only the first report is kept.

        The text is stored as a symlink's target, since making a symlink is atomic, and fails if there is one.
        """
        with contextlib.suppress(OSError):
            os.symlink(text[:_LONGEST_FAULT], os.path.join(self.folder, _FAULT_NAME))

    def fault(self) -> str | None:
        """Return the first fault that any process of the attempt has reported."""
        with contextlib.suppress(OSError):
            return os.readlink(os.path.join(self.folder, _FAULT_NAME))
        return None


def read_setting() -> Setting | None:
    """Return this process's setting, or None if it is under no `guardtrain run`, or has outlived that."""
    try:
        with open(os.path.join(os.environ[VARIABLE], _FILE_NAME)) as file:
            return Setting(**json.load(file))
    except (KeyError, OSError, ValueError, TypeError):
        return None


def digest(*values: object) -> str:
    """Return 256 bits, in hexadecimal, that follow from plain data."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def short_digest(*values: object) -> str:
    """Return the first 64 bits of the `digest`, which serve as a name."""
    return digest(*values)[:16]


def new_token() -> str:
    """Return a name for a mark or a copy, without drawing from any generator.

    It is longer than a job's name, since a journal may have thousands of these and no two may be equal.
    """
    return os.urandom(8).hex()
