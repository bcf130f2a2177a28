"""Seeing which lines make what no holder has: autograd nodes, descriptors, threads, and the pages of a pool."""

import bisect
import os
from collections import Counter
from collections.abc import Callable

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.line_tracing.tracer import Stretch
from guardtrain.diagnosis.source.files import Site
from guardtrain.sensing import pools
from guardtrain.sensing.process import open_process

_MOST_MEMBERS = 500_000  # about a third of a second of listing descriptors or threads
_MOST_POOL_BYTES = 500_000 * MIB  # about a third of a second of counting the resident pages of address space


class NodeLookout:
    """Notes which line made each autograd node. Autograd numbers its nodes in order, so a counter is enough."""

    def __init__(self) -> None:
        self._ends = [internals.next_node_number()]
        self._sites: list[Site | None] = [None]

    def __call__(self, stretch: Stretch) -> None:
        number = internals.next_node_number()
        if number != self._ends[-1]:
            self._ends.append(number)
            self._sites.append(stretch.site)

    def site_of(self, node_number: int) -> Site | None:
        """Return the line that made a node, or None if no traced line of the user's did."""
        index = bisect.bisect_right(self._ends, node_number)
        return self._sites[index] if index < len(self._sites) else None


class MemberLookout:
    """Notes the line that opened each descriptor or started each thread, for as long as that lasts."""

    def __init__(self, list_members: Callable[[], frozenset[str]]) -> None:
        self._list_members = list_members
        self._known = list_members()
        self._made: dict[str, Site | None] = {}
        self._members_left = _MOST_MEMBERS

    def __call__(self, stretch: Stretch) -> None:
        if self._members_left <= 0:
            return
        self._members_left -= len(self._known)
        members = self._list_members()
        self._made = {name: site for name, site in self._made.items() if name in members}
        self._made |= dict.fromkeys(members - self._known, stretch.site)
        self._known = members

    @property
    def sites(self) -> Counter[Site | None]:
        """The number of lasting members that each line has made."""
        return Counter(self._made.values())


class PoolLookout:
    """Charges each line with the pages that it has added to some pools.

    Attributes:
        sites: The bytes that each line has added.
    """

    def __init__(self, ranges: list[range]) -> None:
        self.sites: Counter[Site | None] = Counter()
        self._ranges = ranges
        self._process = open_process(os.getpid())
        self._rss = self._process.resident()[0]
        self._pooled = pools.resident_in(ranges)
        self._bytes_left = _MOST_POOL_BYTES

    def __call__(self, stretch: Stretch) -> None:
        rss = self._process.resident()[0]
        if rss == self._rss or self._bytes_left <= 0:
            return
        self._rss = rss
        self._bytes_left -= sum(map(len, self._ranges))
        pooled = pools.resident_in(self._ranges)
        self.sites[stretch.site] += pooled - self._pooled
        self._pooled = pooled

    def close(self) -> None:
        self._process.close()
