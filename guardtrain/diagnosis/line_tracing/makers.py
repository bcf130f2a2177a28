"""Seeing which lines make what no holder has: autograd nodes, descriptors, threads, and the pages of a pool."""

import bisect
import os
from collections import Counter
from collections.abc import Callable

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.census.user_source import Site
from guardtrain.diagnosis.line_tracing.watch import Stretch
from guardtrain.sensing import pools
from guardtrain.sensing.process import open_process

WATCHED_MEMBERS = 500_000  # the same, for names in lists of descriptors or threads
WATCHED_POOL_BYTES = 500_000 * MIB  # the same, for address space whose pages are counted


class NodeLookout:
    """Autograd numbers its nodes in order, so a node's number tells its line."""

    def __init__(self) -> None:
        self._ends = [internals.next_node_number()]
        self._sites: list[Site | None] = [None]

    def __call__(self, stretch: Stretch) -> None:
        if (number := internals.next_node_number()) != self._ends[-1]:
            self._ends.append(number)
            self._sites.append(stretch.site)

    def site_of(self, node_number: int) -> Site | None:
        at = bisect.bisect_right(self._ends, node_number)
        return self._sites[at] if at < len(self._sites) else None


class MemberLookout:
    """Notes the line that opened each descriptor or started each thread, for as long as that lasts."""

    def __init__(self, members: Callable[[], frozenset[str]]) -> None:
        self._members, self._known = members, members()
        self._made: dict[str, Site | None] = {}
        self._left = WATCHED_MEMBERS

    def __call__(self, stretch: Stretch) -> None:
        if self._left > 0:
            before, self._known = self._known, self._members()
            self._left -= len(before)
            self._made = {name: site for name, site in self._made.items() if name in self._known}
            self._made |= dict.fromkeys(self._known - before, stretch.site)

    @property
    def sites(self) -> Counter[Site | None]:
        return Counter(self._made.values())


class PoolLookout:
    """Charges each line with the pages that it has added to some pools."""

    def __init__(self, ranges: list[range]) -> None:
        self.sites: Counter[Site | None] = Counter()
        self._ranges, self._process = ranges, open_process(os.getpid())
        self._rss, self._pooled = self._process.resident()[0], pools.resident_in(ranges)
        self._left = WATCHED_POOL_BYTES

    def __call__(self, stretch: Stretch) -> None:
        rss, self._rss = self._rss, self._process.resident()[0]
        if self._rss != rss and self._left > 0:
            self._left -= sum(map(len, self._ranges))
            before, self._pooled = self._pooled, pools.resident_in(self._ranges)
            self.sites[stretch.site] += self._pooled - before

    def close(self) -> None:
        self._process.close()
