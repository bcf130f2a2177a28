"""Open files, sockets and pipes."""

from operator import attrgetter

from guardtrain.policy import thresholds
from guardtrain.policy.settings import ResourceRules
from guardtrain.sensing.process import own_entries
from guardtrain.sensing.resources.spec import ResourceSpec

SPEC = ResourceSpec(
    name="descriptors",
    title="the number of open files",
    rules=ResourceRules(
        thresholds.GROWTH_DESCRIPTORS,
        thresholds.LEAST_GROWTH_DESCRIPTORS,
        unit=0.5,
        save_needs=lambda reading, save_bytes: thresholds.SAVE_DESCRIPTORS,
    ),
    read=attrgetter("descriptors", "descriptor_limit"),
    scope=lambda sensor: (sensor.descriptor_limit, "open-file (ulimit -n)"),
    members=lambda: own_entries("fd"),
    amount="descriptors",
    is_count=True,
)
