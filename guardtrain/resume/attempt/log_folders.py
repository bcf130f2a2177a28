"""Having the loggers of a restarted script open the folders that they opened in the earlier attempt.

A logger without a version takes the first number after those in its folder, and so would count the earlier attempt's
runs. In a prelude it gets the number that it had then. From there on it is like a logger with a fixed version.
"""

import contextlib
import functools
import os
import re
import warnings
from typing import Any

from guardtrain.resume.attempt import paths
from guardtrain.resume.attempt.hooks import after_import
from guardtrain.resume.attempt.recorder import FileRecorder

_FABRICS = ("lightning.fabric", "lightning_fabric")
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_VERSION = "version_"


class LogFolders:
    """Patches Lightning's loggers as they are imported, since a script may ask for `log_dir` before it has a guard."""

    def __init__(self, recorder: FileRecorder) -> None:
        self._recorder = recorder

    def install(self) -> None:
        """Patch the loggers for as long as the process lasts."""
        for package in _FABRICS:
            after_import(f"{package}.loggers.csv_logs", self._patch_csv)
        for package in (*_FABRICS, *_TRAINERS):
            after_import(f"{package}.loggers.tensorboard", self._patch_tensorboard)

    def _patch_csv(self, module: Any) -> None:
        self._patch_numbering(module.CSVLogger)
        usual = module._ExperimentWriter._check_log_dir_exists

        @functools.wraps(usual)
        def check_log_dir(writer: Any) -> None:
            folder = os.fspath(writer.log_dir)
            if "://" not in folder:
                # A new name may turn into a link as it is made, and the writer has to find the rows that are behind it.
                os.makedirs(folder, exist_ok=True)
                self._expect_content(folder)
            usual(writer)

        module._ExperimentWriter._check_log_dir_exists = check_log_dir

    def _patch_tensorboard(self, module: Any) -> None:
        self._patch_numbering(module.TensorBoardLogger)

    def _patch_numbering(self, kind: Any) -> None:
        usual = kind._get_next_version

        @functools.wraps(usual)
        def next_version(logger: Any) -> Any:
            version = usual(logger)
            with contextlib.suppress(OSError, ValueError):  # The fit reports a journal that cannot be read.
                version = self._earlier_version(os.path.join(logger._root_dir, logger.name), version)
            return version

        kind._get_next_version = next_version

    def _earlier_version(self, root: str, version: int) -> int:
        """Return the number that an earlier attempt had in place of this one, or else this one."""
        if "://" in root:
            return version
        new = paths.of_entry(os.path.join(os.path.expanduser(root), f"{_VERSION}{version}"))
        earlier = self._recorder.earlier_folder(new)
        if earlier is None:
            return version
        name = os.path.basename(earlier)
        self._expect_content(os.path.join(root, name))
        return int(name.removeprefix(_VERSION))

    def _expect_content(self, folder: str) -> None:
        """Keep Lightning from warning of an earlier attempt's files in the folder, since that attempt found none."""
        with contextlib.suppress(OSError, ValueError):
            if self._recorder.is_made_again(paths.of_content(folder)):
                names = "|".join(map(re.escape, {folder, os.path.abspath(folder), os.path.realpath(folder)}))
                text = f"(Checkpoint|Experiment logs) directory ({names})(/.*)? exists and is not empty"
                warnings.filterwarnings("ignore", text)
