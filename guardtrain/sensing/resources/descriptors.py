"""Open files, sockets and pipes."""

from operator import attrgetter

from guardtrain.policy.settings import ResourceRules
from guardtrain.sensing.process import own_entries
from guardtrain.sensing.resources.spec import ResourceSpec

GROWTH_DESCRIPTORS = 128  # more than the batches that a DataLoader has in flight
LEAST_GROWTH_DESCRIPTORS = 16  # about one batch of many tensors
SAVE_DESCRIPTORS = 32  # a batch in flight takes one for each tensor

SPEC = ResourceSpec(
    name="descriptors",
    title="the number of open files",
    rules=ResourceRules(
        GROWTH_DESCRIPTORS,
        LEAST_GROWTH_DESCRIPTORS,
        unit=0.5,
        save_needs=lambda reading, save_bytes: SAVE_DESCRIPTORS,
    ),
    read=attrgetter("descriptors", "descriptor_limit"),
    scope=lambda sensor: (sensor.descriptor_limit, "open-file (ulimit -n)"),
    members=lambda: own_entries("fd"),
    amount="descriptors",
    is_count=True,
)
