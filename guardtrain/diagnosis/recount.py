"""Another census of the holders that a diagnosis named."""

from guardtrain.diagnosis.census.holders import find_holders, held_at
from guardtrain.diagnosis.census.walk import Census
from guardtrain.diagnosis.program import Program
from guardtrain.policy.actions import Recount
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.observations import Recounted
from guardtrain.sensing.resources import BY_NAME


def recount(program: Program, request: Recount, before: Census, *, wide: bool) -> Recounted:
    resource, after = BY_NAME[request.resource], program.census(previous=before, wide=wide)
    gains = {holder.path: holder.gained.of(resource) for holder in find_holders(before, after, resource)}

    def gain(path: HolderPath) -> float | None:
        is_seen = all(held_at(census, path, resource) is not None for census in (before, after))
        return gains.get(path, 0.0 if is_seen else None)

    return Recounted(request.resource, request.reason, tuple((path, gain(path)) for path in request.paths))
