"""Open files, sockets and pipes."""

from operator import attrgetter

from guardtrain.policy.settings import ResourceRules
from guardtrain.sensing.process import own_entries
from guardtrain.sensing.resources.spec import ResourceSpec

_GROWTH = 128  # more than the batches that a DataLoader has in flight
_LEAST_GROWTH = 16  # about one batch of many tensors
_NEEDED_TO_STOP = 32  # a batch in flight takes a descriptor for each tensor

SPEC = ResourceSpec(
    name="descriptors",
    title="the number of open files",
    rules=ResourceRules(
        growth=_GROWTH,
        least_growth=_LEAST_GROWTH,
        unit=0.5,
        save_needs=lambda reading, save_bytes: _NEEDED_TO_STOP,
    ),
    read=attrgetter("descriptors", "descriptor_limit"),
    scope=lambda sensor: (sensor.descriptor_limit, "open-file (ulimit -n)"),
    members=lambda: own_entries("fd"),
    amount="descriptors",
    is_count=True,
)
