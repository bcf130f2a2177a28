"""This process's threads. Their limit is the user's or the machine's, so none is forecast."""

import math

from guardtrain.policy.settings import ResourceRules
from guardtrain.sensing.process import own_entries
from guardtrain.sensing.resources.spec import ResourceSpec

_GROWTH = 64  # more than the pools of a healthy job start one by one

SPEC = ResourceSpec(
    name="threads",
    title="the number of threads",
    rules=ResourceRules(
        growth=_GROWTH,
        least_growth=_GROWTH,
        unit=0.5,
        save_needs=lambda reading, save_bytes: 0,
    ),
    read=lambda sensor: (sensor.threads, math.inf),
    scope=lambda sensor: (math.inf, "thread"),
    members=lambda: own_entries("task"),
    amount="threads",
    is_count=True,
)
