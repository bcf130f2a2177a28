"""`latest_checkpoint`, with which a script picks its own checkpoint."""

import os

from guardtrain.checkpoint import find
from guardtrain.resume.attempt import current
from guardtrain.supervisor.protocol import supervision


def latest_checkpoint(*dirpaths: str | os.PathLike[str]) -> str | None:
    """Return the complete checkpoint with the highest step, the user's own included, or None.

    Folders are searched with their subfolders, symlinked ones too, and so are those in which a job that the guard
    stopped keeps its own checkpoints. Nothing in a checkpoint is executed. Files with weights only are passed over,
    and so are damaged ones, and sharded ones that lack a shard. Under `guardtrain run`, so are those that another
    job's plain loop has left in this job's folder.

    Args:
        dirpaths: Folders or fsspec URLs. One that does not exist yet is empty.

    Example::

        trainer.fit(model, ckpt_path=latest_checkpoint("checkpoints"))
    """
    if not dirpaths or not all(isinstance(dirpath, (str, os.PathLike)) for dirpath in dirpaths):
        raise ValueError(
            f"latest_checkpoint({', '.join(map(repr, dirpaths))}) needs one or more folders, "
            "such as the guard's dirpath."
        )
    folders = [os.fspath(dirpath) for dirpath in dirpaths]
    if supervision() is None:
        return find.latest_in(folders)
    from guardtrain.integrations.supervised import checkpoints_of_other_loops  # it is slow to import

    current.before_choosing()
    return find.latest_in(folders, without={path for folder in folders for path in checkpoints_of_other_loops(folder)})
