"""Host memory that the kernel cannot reclaim, child processes included, and what spills have taken out of it."""

from operator import attrgetter

from guardtrain.common.sizes import MIB
from guardtrain.policy.observations import OtherLimit, Reading
from guardtrain.policy.settings import HOST, ResourceRules
from guardtrain.policy.thresholds import SAVE_SLACK_BYTES
from guardtrain.sensing.host import HostSensor
from guardtrain.sensing.resources import thresholds
from guardtrain.sensing.resources.spec import Level, ResourceSpec

_SAVE_MARGIN = 1.05  # a writer's buffer is a little larger than its tensors
KERNEL_SHARE = 0.005  # the kernel's own part of a scope may move by this share of it


def _save_needs(reading: Reading, save_bytes: float) -> float:
    for_the_kernel = 0 if reading.is_explicit or reading.is_own_limit else KERNEL_SHARE * reading.capacity
    return _SAVE_MARGIN * save_bytes + SAVE_SLACK_BYTES + for_the_kernel


def exact(sensor: HostSensor) -> Level:
    """Return the `Level` of a sensor that has just taken an exact reading."""
    allocated = sensor.allocated()
    return Level(
        used=sensor.used + sensor.relief,
        allocated=allocated,
        children=sensor.children.by_process(),
        address_space=sensor.address_space(),
        asks_malloc=sensor.asks_malloc,
    )


def _other_limit(sensor: HostSensor) -> OtherLimit | None:
    bound = sensor.other_bound
    if bound is None:
        return None
    return OtherLimit(
        detected=bound.limit,
        capacity=bound.scope.capacity,
        scope=bound.scope.name,
        sharers=1 + len(bound.sharers),
        is_own_limit=bound.scope.is_own,
        is_enforced=bound.scope.is_enforced,
    )


SPEC = ResourceSpec(
    name=HOST,
    title="host memory",
    rules=ResourceRules(
        growth=thresholds.GROWTH_BYTES,
        least_growth=thresholds.LEAST_GROWTH_BYTES,
        unit=MIB,
        save_needs=_save_needs,
        sudden_gain=thresholds.SUDDEN_GAIN_BYTES,
    ),
    read=lambda sensor: (sensor.used + sensor.relief, sensor.limit),
    scope=attrgetter("scope.capacity", "scope.name"),
    is_own_limit=attrgetter("scope.is_own"),
    is_enforced=attrgetter("scope.is_enforced"),
    other_limit=_other_limit,
    peak=lambda sensor: (sensor.peak_rss, sensor.peak_rss - sensor.rss),
    each_step=lambda sensor: sensor.anonymous + sensor.relief,
    exact=exact,
    allocated=HostSensor.allocated,
    amount="host",
    option="host_limit",
    is_memory=True,
)
