"""/dev/shm, through which DataLoader workers pass their batches."""

from operator import attrgetter

from guardtrain.common.sizes import MIB
from guardtrain.policy.settings import ResourceRules
from guardtrain.sensing.resources import thresholds
from guardtrain.sensing.resources.spec import ResourceSpec

SPEC = ResourceSpec(
    name="shm",
    title="/dev/shm",
    rules=ResourceRules(
        growth=thresholds.GROWTH_BYTES,
        least_growth=thresholds.LEAST_GROWTH_BYTES,
        unit=MIB,
        save_needs=lambda reading, save_bytes: thresholds.UNUSABLE_SHARE * reading.limit,
    ),
    read=attrgetter("shm_used", "shm_limit"),
    scope=lambda sensor: (sensor.shm_limit, "/dev/shm"),
    own=attrgetter("shared"),
    amount="shared",
)
