"""Garbage that waits for the collector."""

from guardtrain.diagnosis.advice.words import Words
from guardtrain.policy.findings import Finding


def describe(finding: Finding) -> Words:
    return Words(
        "objects in reference cycles wait for a garbage collection that seldom or never comes",
        "break the cycle (a weakref, or del the back reference), and leave the garbage collector on",
    )
