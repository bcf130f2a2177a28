"""`MemoryMonitor`, the callback that only logs the memory curves."""

import os

from guardtrain.common.dirpaths import check_dirpath
from guardtrain.engine.options import Options
from guardtrain.integrations.lightning.hooks import SessionCallback


class MemoryMonitor(SessionCallback):
    """Logs the memory curves of `MemoryGuard`, and never intervenes.

    Args:
        dirpath: For the log, if there is no TensorBoardLogger. None is ``guardtrain`` in `default_root_dir`.

    Example::

        trainer = L.Trainer(callbacks=[MemoryMonitor()])
    """

    def __init__(self, *, dirpath: str | os.PathLike[str] | None = None) -> None:
        super().__init__(Options(dirpath=check_dirpath(dirpath), compiles=False))
