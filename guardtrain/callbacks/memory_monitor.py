"""The curves alone."""

import os

from guardtrain.callbacks.watching_callback import WatchingCallback
from guardtrain.dirpaths import check_dirpath
from guardtrain.options import Options


class MemoryMonitor(WatchingCallback):
    """Logs the memory curves of `MemoryGuard`, and never intervenes.

    Args:
        dirpath: For the log, if there is no TensorBoardLogger. None is ``guardtrain`` in `default_root_dir`.

    Example::

        trainer = L.Trainer(callbacks=[MemoryMonitor()])
    """

    def __init__(self, *, dirpath: str | os.PathLike[str] | None = None) -> None:
        super().__init__(Options(dirpath=check_dirpath(dirpath), compiles=False))
