"""Sealing the checkpoints that the user's own code saves, so that a resume may trust them too."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from guardtrain.checkpoint import files
from guardtrain.integrations.lightning.internals import saving as lightning_saving
from guardtrain.patching.wrapping import wrap
from guardtrain.resume import state_files

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class UsersCheckpoints:
    """Follows each `Trainer.save_checkpoint` of one fit, until it is closed.

    Args:
        around: Encloses each save, and is given its path.
        after: Called with the path of each checkpoint that a fit can carry on from, once that is written.
    """

    def __init__(
        self,
        trainer: "Trainer",
        *,
        around: Callable[[str], contextlib.AbstractContextManager[None]],
        after: Callable[[str], None],
    ) -> None:
        self._trainer = trainer
        self._around = around
        self._after = after
        self._expected: set[str] = set()
        self._undo = [wrap(trainer, "save_checkpoint", self._save)]
        self._async_writer = lightning_saving.async_writer(trainer)
        if self._async_writer is not None:
            self._undo.append(wrap(self._async_writer.checkpoint_io, "save_checkpoint", self._write))

    def close(self) -> None:
        """Wait for a write that is under way, as Lightning is about to, so that it is listed too."""
        if self._async_writer is not None and self._expected:
            with contextlib.suppress(Exception):  # the writer keeps its error, and Lightning raises it
                self._async_writer.teardown()
        while self._undo:
            self._undo.pop()()

    def _save(self, usual: Callable[..., None], filepath: Any, *arguments: Any, **options: Any) -> None:
        path = str(filepath)
        if files.is_guards(path) or state_files.is_finished(path) or lightning_saving.is_tuning(None):
            usual(filepath, *arguments, **options)
            return
        if self._trainer.is_global_zero:
            self._expected.add(path)
        with self._around(path):
            usual(filepath, *arguments, **options)
        if self._async_writer is None:
            self._note_written(path)

    def _write(self, usual: Callable[..., None], checkpoint: Any, path: Any, *arguments: Any, **options: Any) -> None:
        usual(checkpoint, path, *arguments, **options)
        self._note_written(str(path))

    def _note_written(self, path: str) -> None:
        if path in self._expected:
            self._expected.discard(path)
            self._after(path)
