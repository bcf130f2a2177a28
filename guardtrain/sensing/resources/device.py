"""An accelerator's memory: what torch has allocated or keeps for CUDA graphs, and what lies outside its allocator."""

from guardtrain.common.sizes import MIB
from guardtrain.policy.observations import Reading
from guardtrain.policy.settings import ResourceRules
from guardtrain.sensing.resources import thresholds
from guardtrain.sensing.resources.spec import Level, ResourceSpec

_REHEARSED_SHARE = 0.002  # of the limit, for what the driver loses, once the allocator's own losses are counted


def _margin(reading: Reading, save_bytes: float) -> float:
    """Return the room to keep. A save takes none on the device, so this is only for what is lost unseen."""
    share = thresholds.UNUSABLE_SHARE if reading.steps_that_fit is None else _REHEARSED_SHARE
    return share * reading.limit


SPEC = ResourceSpec(
    name="device",
    title="{device} memory",
    rules=ResourceRules(
        growth=thresholds.GROWTH_BYTES,
        least_growth=thresholds.LEAST_GROWTH_BYTES,
        unit=MIB,
        save_needs=_margin,
        limit_bounds_peak=True,
        sudden_gain=thresholds.SUDDEN_GAIN_BYTES,
    ),
    read=lambda sensor: (sensor.allocated + sensor.pooled + sensor.other, sensor.limit),
    scope=lambda sensor: (sensor.limit, "device"),
    # What the graphs took as they were recorded is in the peak, and is in their pools now.
    peak=lambda sensor: (sensor.peak, max(0, sensor.peak - sensor.allocated - sensor.pooled)),
    steps_that_fit=lambda sensor: sensor.steps_that_fit,
    each_step=lambda sensor: sensor.allocated + sensor.pooled,
    exact=lambda sensor: Level(sensor.allocated + sensor.pooled + sensor.other, sensor.allocated + sensor.pooled),
    requested=lambda sensor: sensor.requested,
    amount="device",
    option="device_limit",
    on_device=True,
    is_memory=True,
)
