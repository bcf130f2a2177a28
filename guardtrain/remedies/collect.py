"""Collecting garbage, and handing back what it held."""

import gc

from guardtrain.policy.actions import Release
from guardtrain.remedies import trim

YOUNG, ALL = "gc.collect(1)", "gc.collect"


def young(release: Release) -> None:
    gc.collect(1)
    trim.apply(release)


def everything(release: Release) -> None:
    gc.collect()
    trim.apply(release)
