"""What the ranks send to rank 0. It needs no agreement, and nobody waits."""

import json
from typing import Any

from guardtrain.ranks.store import Store, append_line, read


class Inbox:
    """Each item has a key of its own. Whoever deletes it, rank 0 or its sender, has to log it."""

    def __init__(self, store: Store, name: str, rank: int) -> None:
        self._store, self._rank = store, rank
        self.index, self.levels = f"{name}/inbox", f"{name}/levels"
        self._sent = 0

    def send(self, item: object) -> str:
        """Returns its key."""
        self._sent += 1
        key = f"{self.index}/{self._rank}_{self._sent}"
        self._store.ask("set", key, json.dumps(item))
        append_line(self._store, self.index, key)
        return key

    def leave_save_request(self, wish: object) -> None:
        """For a checkpoint, once the ranks have parted. It replaces any other, since one save serves all."""
        self._store.ask("set", f"{self.index}/wish", json.dumps(wish))

    def take_save_request(self) -> Any:
        if stored := read(self._store, f"{self.index}/wish"):
            self._store.ask("delete_key", f"{self.index}/wish")
        return json.loads(stored) if stored else None

    def leave_level(self, level: object) -> None:
        """A point of this rank's curve. It is too small to need a key of its own."""
        append_line(self._store, self.levels, level)

    def take_levels(self) -> list[Any]:
        return self._take_lines(self.levels)

    def is_waiting(self, key: str) -> bool:
        return bool(self._store.ask("check", key))

    def take_back(self, key: str) -> bool:
        """False if rank 0 has taken it."""
        return bool(self._store.ask("delete_key", key))

    def close(self) -> None:
        """Rank 0 is about to `take_all` for the last time."""
        self._store.ask("set", f"{self.index}/closed", "yes")

    def is_closed(self) -> bool:
        return bool(self._store.ask("check", f"{self.index}/closed"))

    def take_all(self) -> list[Any]:
        store, items = self._store, []
        for key in self._take_lines(self.index):
            stored = read(store, key)
            if store.ask("delete_key", key) and stored:
                items.append(json.loads(stored))
        return items

    def _take_lines(self, key: str) -> list[Any]:
        listed = read(self._store, key)
        while listed and (longer := self._store.ask("compare_set", key, listed, "")):
            listed = longer
        return [json.loads(line) for line in listed.splitlines()]
