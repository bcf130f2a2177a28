"""The job's other ranks on this node."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from guardtrain.common.liveness import pid_namespace
from guardtrain.sensing.process import GONE, open_process


class Peer(NamedTuple):
    """A rank on this node. A rank that has not been heard from is taken to be in every scope.

    Attributes:
        pid_namespace: Where `pid` is valid. Containers may share a host name and still not see each other's processes.
        cgroups: The `identity` of each cgroup that bounds the rank.
    """

    rank: int | None = None
    pid: int | None = None
    pid_namespace: int = 0
    cgroups: Sequence[str] | None = None

    def is_in(self, cgroup: str | None) -> bool:
        """Tell whether the rank is in that cgroup. None stands for the whole node."""
        return cgroup is None or self.cgroups is None or cgroup in self.cgroups

    def anonymous(self) -> int | None:
        """Return the rank's anonymous memory: 0 if it has ended, and None if this process cannot read it."""
        if self.pid is None or self.pid_namespace != pid_namespace():
            return None
        try:
            with contextlib.closing(open_process(self.pid)) as memory:
                return memory.resident()[1]
        except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            return 0
        except GONE:
            return None
