"""The checkpoint that a fit would load if it had no guard, and what it is to an interrupted fit."""

from guardtrain.checkpoint import archive, find, seal
from guardtrain.common.file_tree import absolute
from guardtrain.resume.records import FitRecord, Sealed


class Given:
    """A checkpoint that the script or Lightning has picked.

    Args:
        is_last: Whether it is what `ckpt_path="last"` gives.

    Attributes:
        sealed: Its path, and its seal if it can be read.
    """

    def __init__(self, path: str, *, is_last: bool = False) -> None:
        self._is_last = is_last
        try:
            self.sealed = Sealed(absolute(path), seal=seal.seal_of(path))
            self._state = find.guard_state_of(path)
        except (ImportError, *archive.DAMAGE):  # Lightning will load it in its own way, or say what is wrong with it
            self.sealed = Sealed(absolute(path))
            self._state = {}

    def means_the_latest_of(self, record: FitRecord) -> bool:
        """Tell whether this checkpoint only stands for that fit's newest checkpoint, which the guard knows better."""
        return self._is_last and self._state.get("fit") == record.name

    def is_start_of(self, record: FitRecord) -> bool:
        """Tell whether that fit began from this checkpoint."""
        return record.start is not None and self._is(record.start)

    def place_in(self, record: FitRecord) -> int | None:
        """Return this checkpoint's index among the record's checkpoints, if it is one of them."""
        return max((at for at, saved in enumerate(record.checkpoints) if self._is(saved)), default=None)

    def was_written_by(self, record: FitRecord) -> bool:
        """Tell whether that fit wrote this checkpoint. Its record lists the user's own only if the fit resumes."""
        is_of_its_job = record.log_job is not None and self._state.get("job") == record.log_job
        return is_of_its_job or self.place_in(record) is not None

    def _is(self, saved: Sealed) -> bool:
        if self.sealed.seal and saved.seal:
            return self.sealed.seal == saved.seal
        return self.sealed.path == saved.path
