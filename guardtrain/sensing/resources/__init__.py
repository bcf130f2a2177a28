"""What can run out. A new resource is a file here and a row in `RESOURCES`."""

from guardtrain.sensing.resources import descriptors, device, host, mapped, shm, threads

# In the order in which they are checked and diagnosed.
RESOURCES = (
    host.SPEC,
    device.SPEC,
    descriptors.SPEC,
    threads.SPEC,
    shm.SPEC,
    mapped.ADDRESS_SPACE_SPEC,
    mapped.DATA_SPEC,
)
BY_NAME = {spec.name: spec for spec in RESOURCES}
RULES = {spec.name: spec.rules for spec in RESOURCES}
