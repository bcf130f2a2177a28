"""What ``ulimit -v`` and ``-d`` bound: memory that is mapped, whether or not it is ever touched."""

from dataclasses import replace

from guardtrain.sensing.limits import ADDRESS_SPACE, DATA
from guardtrain.sensing.resources import host
from guardtrain.sensing.resources.spec import ResourceSpec


def _spec(name: str, title: str, scope: str) -> ResourceSpec:
    return ResourceSpec(
        name=name,
        title=title,
        rules=replace(host.SPEC.rules, is_diagnosed=False),
        read=lambda sensor: sensor.mapped_and_limit(scope),
        scope=lambda sensor: (sensor.mapped_and_limit(scope)[1], scope),
        applies=lambda sensor: scope in sensor.ulimits,
        is_own_limit=lambda sensor: True,
    )


ADDRESS_SPACE_SPEC = _spec("address_space", "the address space", ADDRESS_SPACE)
DATA_SPEC = _spec("data", "private mapped memory", DATA)
