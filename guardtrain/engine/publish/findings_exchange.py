"""Getting each rank's events and diagnoses to rank 0 as they come, and to the other ranks at the end."""

import contextlib
from collections import deque
from dataclasses import asdict
from functools import partial
from typing import Any

from guardtrain.common.faults import Feature
from guardtrain.engine.event_log import EventLog
from guardtrain.events import Diagnosis, diagnosis_from, event_from
from guardtrain.log.format.logged_event import LoggedEvent, from_record
from guardtrain.ranks.store import RanksApart
from guardtrain.ranks.voting import Ranks

_PASSED_ON = 256  # of each kind, or else all of a thousand ranks would read what each of them has found


class FindingsExchange:
    """Every rank has one. It works while the store does, whether or not the ranks agree."""

    def __init__(self, rank: int, ranks: Ranks, events: EventLog) -> None:
        self._rank, self._ranks, self._events = rank, ranks, events
        self._diagnoses: dict[int, list[Diagnosis]] = {}
        self._sent_diagnoses: list[Diagnosis] = []
        self._on_their_way: dict[str, list[LoggedEvent]] = {}
        self._to_pass_on: deque[LoggedEvent] = deque(maxlen=_PASSED_ON)

    @property
    def others_diagnoses(self) -> list[Diagnosis]:
        return [each for diagnoses in self._diagnoses.values() for each in diagnoses]

    def send(self, diagnoses: list[Diagnosis]) -> None:
        """This rank's new events, with its diagnoses as they are now."""
        events, inbox = self._events.unshared, self._ranks.inbox
        if inbox is None or not (events or diagnoses != self._sent_diagnoses):
            return
        with contextlib.suppress(RanksApart):
            if self._rank:
                self._on_their_way[inbox.send(_encode(self._rank, events, diagnoses))] = events
            else:
                self._to_pass_on += events
            self._events.unshared, self._sent_diagnoses = [], diagnoses

    def receive(self) -> bool:
        """Returns whether anything has come. Other ranks than 0 only learn what it has taken."""
        if (inbox := self._ranks.inbox) is None:
            return False
        with contextlib.suppress(RanksApart):
            self._on_their_way = {key: sent for key, sent in self._on_their_way.items() if inbox.is_waiting(key)}
            items = inbox.take_all() if self._rank == 0 else []
            for item in items:
                self._to_pass_on += self._adopt(item)
            return bool(items)
        return False

    def finish(self, diagnoses: list[Diagnosis], *, is_last: bool) -> None:
        """Every rank calls it, at a stop and at the end. A fault in it costs no round, since a save may follow."""
        isolate = partial(self._events.faults.isolate, Feature.SHARING)
        isolate(self.send, diagnoses)
        with contextlib.suppress(RanksApart):
            self._ranks.first_not_none("sent", None, is_last=is_last)
            isolate(self.receive)
            everything = None if self._rank else isolate(self._pass_on, diagnoses)
            everything = self._ranks.first_not_none("received", everything, is_last=is_last)
            if self._rank and everything:
                self._on_their_way.clear()
                isolate(self._adopt, everything)

    def close(self, *, is_failing: bool) -> list[LoggedEvent]:
        """Returns this rank's events that rank 0 will not hear of, which it has to log itself."""
        inbox, unheard = self._ranks.inbox, dict(self._on_their_way)
        if inbox is not None and (is_failing or not self._ranks.are_together):
            with contextlib.suppress(RanksApart):
                if self._rank == 0:
                    inbox.close()
                    self.receive()
                elif unheard and not (is_failing or inbox.is_closed()):
                    unheard = {}
                for key in list(unheard):
                    if not inbox.take_back(key):
                        del unheard[key]
        return [*(each for sent in unheard.values() for each in sent), *self._events.unshared] if self._rank else []

    def _pass_on(self, diagnoses: list[Diagnosis]) -> dict[str, Any]:
        largest = sorted([*diagnoses, *self.others_diagnoses], key=lambda each: -each.bytes_per_step)
        events = [self._to_pass_on.popleft() for _ in range(len(self._to_pass_on))]
        return _encode(0, events, largest[:_PASSED_ON])

    def _adopt(self, item: dict[str, Any]) -> list[LoggedEvent]:
        self._diagnoses[item["rank"]] = list(map(diagnosis_from, item["diagnoses"]))
        events = [from_record(event_from(each["event"]), each) for each in item["events"]]
        for event in events:
            if event.rank != self._rank:
                self._events.adopt(event)
        return events


def _encode(rank: int, events: list[LoggedEvent], diagnoses: list[Diagnosis]) -> dict[str, Any]:
    return {
        "rank": rank,
        "events": [each.record_fields() for each in events],
        "diagnoses": list(map(asdict, diagnoses)),
    }
