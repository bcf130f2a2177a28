"""An accelerator's memory: what torch has allocated, and what lies outside its allocator."""

from guardtrain import thresholds
from guardtrain.policy.settings import ResourceRules
from guardtrain.resources.spec import Level, ResourceSpec
from guardtrain.sizes import MIB

SPEC = ResourceSpec(
    name="device",
    title="{device} memory",
    rules=ResourceRules(
        thresholds.GROWTH_BYTES,
        thresholds.LEAST_GROWTH_BYTES,
        MIB,
        save_needs=lambda reading, save_bytes: thresholds.UNUSABLE_SHARE * reading.limit,
        limit_bounds_peak=True,
        sudden_gain=thresholds.SUDDEN_GAIN_BYTES,
    ),
    read=lambda sensor: (sensor.allocated + sensor.other, sensor.limit),
    scope=lambda sensor: (sensor.limit, "device"),
    peak=lambda sensor: (sensor.peak, sensor.peak - sensor.allocated),
    each_step=lambda sensor: sensor.allocated,
    exact=lambda sensor: Level(sensor.allocated + sensor.other, sensor.allocated),
    amount="device",
    option="device_limit",
    on_device=True,
    is_memory=True,
)
