"""This process's threads. Their limit is the user's or the machine's, so none is forecast."""

import math

from guardtrain.policy import thresholds
from guardtrain.policy.settings import ResourceRules
from guardtrain.sensing.process import own_entries
from guardtrain.sensing.resources.spec import ResourceSpec

SPEC = ResourceSpec(
    name="threads",
    title="the number of threads",
    rules=ResourceRules(
        thresholds.GROWTH_THREADS,
        thresholds.GROWTH_THREADS,
        unit=0.5,
        save_needs=lambda reading, save_bytes: 0,
    ),
    read=lambda sensor: (sensor.threads, math.inf),
    scope=lambda sensor: (math.inf, "thread"),
    members=lambda: own_entries("task"),
    amount="threads",
    is_count=True,
)
