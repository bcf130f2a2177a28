"""Collecting garbage, and handing back what it held."""

import gc

from guardtrain.policy.actions import Release
from guardtrain.remedies import trim

YOUNG = "gc.collect(1)"
ALL = "gc.collect"


def young(release: Release) -> None:
    """Collect the two young generations, which is quick, and hand the freed memory back."""
    gc.collect(1)
    trim.apply(release)


def everything(release: Release) -> None:
    """Collect all generations, and hand the freed memory back."""
    gc.collect()
    trim.apply(release)
