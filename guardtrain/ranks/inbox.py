"""What the ranks send to rank 0. It needs no agreement, and nobody waits."""

import json
from typing import Any

from guardtrain.ranks.store import Store, append_line, read


class Inbox:
    """One rank's access to rank 0's inbox, which holds items, parcels of the ranks' series, and a request for a save.

    Each item has a key of its own, which an index lists. Whoever deletes that key, rank 0 or the sender, has to log the
    item. So it is logged once, even if the sender takes it back just as rank 0 reads it.
    """

    def __init__(self, store: Store, name: str, rank: int) -> None:
        self._store = store
        self._rank = rank
        self.index_key = f"{name}/inbox"
        self.parcels_key = f"{name}/parcels"
        self._request_key = f"{name}/inbox/request"
        self._closed_key = f"{name}/inbox/closed"
        self._sent = 0

    def send(self, item: object) -> str:
        """Send an item to rank 0, and return its key."""
        self._sent += 1
        key = f"{self.index_key}/{self._rank}_{self._sent}"
        self._store.ask("set", key, json.dumps(item))
        append_line(self._store, self.index_key, key)
        return key

    def is_waiting(self, key: str) -> bool:
        """Tell whether an item is still in the inbox."""
        return bool(self._store.ask("check", key))

    def take_back(self, key: str) -> bool:
        """Take an item out of the inbox. Return False if rank 0 has taken it already."""
        return bool(self._store.ask("delete_key", key))

    def take_all(self) -> list[Any]:
        """Take the items that have come, on rank 0."""
        items = []
        for key in self._take_lines(self.index_key):
            stored = read(self._store, key)
            if self._store.ask("delete_key", key) and stored:
                items.append(json.loads(stored))
        return items

    def close(self) -> None:
        """Tell the other ranks that rank 0 is about to `take_all` for the last time."""
        self._store.ask("set", self._closed_key, "yes")

    def is_closed(self) -> bool:
        """Tell whether rank 0 has closed the inbox."""
        return bool(self._store.ask("check", self._closed_key))

    def leave_parcel(self, parcel: object) -> None:
        """Send a parcel of this rank's series. Nobody takes it back, so it needs no key of its own."""
        append_line(self._store, self.parcels_key, parcel)

    def take_parcels(self) -> list[Any]:
        """Take the parcels that have come, on rank 0."""
        return self._take_lines(self.parcels_key)

    def leave_save_request(self, request: object) -> None:
        """Ask rank 0 for a checkpoint, once the agreement has ended. One save serves all, so only the last is kept."""
        self._store.ask("set", self._request_key, json.dumps(request))

    def take_save_request(self) -> Any:
        """Take the request for a checkpoint, on rank 0. Return None if there is none."""
        stored = read(self._store, self._request_key)
        if not stored:
            return None
        self._store.ask("delete_key", self._request_key)
        return json.loads(stored)

    def _take_lines(self, key: str) -> list[Any]:
        """Empty a key, and return its lines. If a rank has appended meanwhile, the store gives the longer text."""
        text = read(self._store, key)
        while text:
            longer = self._store.ask("compare_set", key, text, "")
            if not longer:
                break
            text = longer
        return [json.loads(line) for line in text.splitlines()]
