"""Getting each rank's events and diagnoses to rank 0 as they come, and to the other ranks at the end.

A rank leaves what it has found in rank 0's inbox, which rank 0 empties at each poll. The sender remembers those events
until they are taken, so that it can log them itself if rank 0 never does. At a stop and at the end, rank 0 passes
everything on to all ranks.
"""

import contextlib
from collections import deque
from dataclasses import asdict
from functools import partial
from operator import attrgetter
from typing import Any

from guardtrain.common.faults import Feature
from guardtrain.engine.event_log import EventLog
from guardtrain.events import Diagnosis, diagnosis_from, event_from
from guardtrain.log.format.logged_event import LoggedEvent, from_record
from guardtrain.ranks.store import AgreementEnded
from guardtrain.ranks.voting import Ranks

_MOST_PASSED_ON = 256  # events, and as many diagnoses; or else each of a thousand ranks would read what all have found


class FindingsExchange:
    """One rank's end of the exchange. It works while the store does, whether or not the ranks agree."""

    def __init__(self, rank: int, ranks: Ranks, events: EventLog) -> None:
        self._rank = rank
        self._ranks = ranks
        self._events = events
        self._diagnoses: dict[int, list[Diagnosis]] = {}
        self._sent_diagnoses: list[Diagnosis] = []
        self._on_their_way: dict[str, list[LoggedEvent]] = {}
        self._to_pass_on: deque[LoggedEvent] = deque(maxlen=_MOST_PASSED_ON)

    @property
    def others_diagnoses(self) -> list[Diagnosis]:
        """The latest diagnoses that have come from other ranks."""
        return [diagnosis for diagnoses in self._diagnoses.values() for diagnosis in diagnoses]

    def send(self, diagnoses: list[Diagnosis]) -> None:
        """Send this rank's new events, with its diagnoses as they are now."""
        events = self._events.unshared
        inbox = self._ranks.inbox
        has_news = bool(events) or diagnoses != self._sent_diagnoses
        if inbox is None or not has_news:
            return
        with contextlib.suppress(AgreementEnded):
            if self._rank == 0:
                self._to_pass_on += events
            else:
                key = inbox.send(_encode(self._rank, events, diagnoses))
                self._on_their_way[key] = events
            self._events.unshared = []
            self._sent_diagnoses = diagnoses

    def receive(self) -> bool:
        """Empty the inbox, and return whether anything has come. Another rank only learns what rank 0 has taken."""
        inbox = self._ranks.inbox
        if inbox is None:
            return False
        with contextlib.suppress(AgreementEnded):
            self._on_their_way = {key: sent for key, sent in self._on_their_way.items() if inbox.is_waiting(key)}
            items = inbox.take_all() if self._rank == 0 else []
            for item in items:
                self._to_pass_on += self._adopt(item)
            return bool(items)
        return False

    def finish(self, diagnoses: list[Diagnosis], *, is_last: bool) -> None:
        """Let every rank have what all have found. Every rank calls it, at a stop and at the end.

        A fault never makes this rank miss a barrier, since a save may follow.
        """
        isolate = partial(self._events.faults.isolate, Feature.SHARING)
        isolate(self.send, diagnoses)
        with contextlib.suppress(AgreementEnded):
            self._ranks.first_not_none("sent", None, is_last=is_last)
            isolate(self.receive)
            own = isolate(self._pass_on, diagnoses) if self._rank == 0 else None
            everything = self._ranks.first_not_none("received", own, is_last=is_last)
            if self._rank != 0 and everything:
                self._on_their_way.clear()
                isolate(self._adopt, everything)

    def close(self, *, is_failing: bool) -> list[LoggedEvent]:
        """Return this rank's events that rank 0 will not hear of, which it has to log itself."""
        inbox = self._ranks.inbox
        unheard = dict(self._on_their_way)
        if inbox is not None and (is_failing or not self._ranks.can_agree):
            with contextlib.suppress(AgreementEnded):
                if self._rank == 0:
                    inbox.close()
                    self.receive()
                elif unheard and not is_failing and not inbox.is_closed():
                    unheard = {}  # rank 0 is still running, and will take them
                for key in list(unheard):
                    if not inbox.take_back(key):
                        del unheard[key]
        if self._rank == 0:
            return []
        return [event for sent in unheard.values() for event in sent] + self._events.unshared

    def _pass_on(self, diagnoses: list[Diagnosis]) -> dict[str, Any]:
        events = list(self._to_pass_on)
        self._to_pass_on.clear()
        return _encode(0, events, fastest_first([*diagnoses, *self.others_diagnoses])[:_MOST_PASSED_ON])

    def _adopt(self, item: dict[str, Any]) -> list[LoggedEvent]:
        self._diagnoses[item["rank"]] = list(map(diagnosis_from, item["diagnoses"]))
        events = [from_record(event_from(record["event"]), record) for record in item["events"]]
        for event in events:
            if event.rank != self._rank:
                self._events.adopt(event)
        return events


def fastest_first(diagnoses: list[Diagnosis]) -> list[Diagnosis]:
    """Sort diagnoses by their rate of growth."""
    return sorted(diagnoses, key=attrgetter("bytes_per_step"), reverse=True)


def _encode(rank: int, events: list[LoggedEvent], diagnoses: list[Diagnosis]) -> dict[str, Any]:
    return {
        "rank": rank,
        "events": [event.record_fields() for event in events],
        "diagnoses": list(map(asdict, diagnoses)),
    }
