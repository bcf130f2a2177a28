"""Which features one stage has, and the notices of those that are off."""

import logging
from typing import TYPE_CHECKING

from guardtrain.common import console
from guardtrain.common.faults import Faults, Feature
from guardtrain.common.message import describe_fault, notice
from guardtrain.engine.options import Options
from guardtrain.events import Event, Results
from guardtrain.integrations.lightning.internals import loops
from guardtrain.patching import lookup

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from guardtrain.engine.session import Session


class StageFeatures:
    """Switches off the integration's features that fail, or whose private names the installed versions lack.

    The session has faults of its own, but it opens only as training starts. Until then, notices wait here.

    Attributes:
        faults: The integration's faults, each of which gets one notice.
        session: The stage's session, while that is open.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._namespace = loops.namespace_of(trainer)
        self.faults = Faults(self._tell_of_fault)
        self.session: Session | None = None
        self._told: set[Feature] = set()
        self._waiting: list[str] = []

    def require(self, feature: Feature, *, needs: Feature | None = None) -> bool:
        """Check the names of a feature that the stage is going to use, and return whether it is on.

        Args:
            needs: A feature without which this one is off too. That has had its notice already.
        """
        if needs is not None and self.faults.is_off(needs):
            self.faults.off.add(feature)
        return lookup.require(feature, self.faults, lightning=self._namespace)

    def missing_names(self, *features: Feature) -> list[str]:
        """List the names that these features need, and that the installed versions lack."""
        return [name for feature in features for name in lookup.missing_names(feature, self._namespace)]

    def tell(self, text: str) -> None:
        """Give a notice now, or as soon as the session opens."""
        if self.session is None:
            self._waiting.append(text)
        else:
            self.session.tell(notice(text))

    def take_notices(self) -> list[str]:
        """Return the notices that are waiting, and forget them."""
        notices = self._waiting
        self._waiting = []
        return notices

    def tell_without_session(self, trainer: "Trainer", options: Options, results: Results) -> None:
        """Give the waiting notices of a stage that will have no session, unless an earlier stage has given them."""
        for text in self.take_notices():
            if any(event.message == text for event in results.events):
                continue
            event = Event("notice", trainer.global_step, trainer.global_rank, text)
            results.events.append(event)
            if trainer.is_global_zero:
                console.show(text, logging.WARNING)
            if options.on_event is not None:
                self.faults.isolate(Feature.ON_EVENT, options.on_event, event)

    def _tell_of_fault(self, feature: Feature, error: Exception) -> None:
        if feature not in self._told:  # the record and the loggers are tried again after a fault
            self._told.add(feature)
            self.tell(describe_fault(feature, error))
