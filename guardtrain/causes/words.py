"""What a cause says of a finding, and the holders that have a fix of their own whatever they hold."""

from typing import NamedTuple

from guardtrain.findings import Finding


class Words(NamedTuple):
    """`is_routine` if sound programs have it too, so that its release is not worth a line on the console."""

    explanation: str
    advice: str
    is_routine: bool = False


def advice_for_holder(finding: Finding) -> str | None:
    """Details: ``container``, the holder's own type, where a census named the cause."""
    if finding.path is None or "container" not in finding.details:
        return None
    if finding.details["container"] == "_lru_cache_wrapper":
        return "give the cache a small maxsize, or remove it: tensors hash by identity, so they never hit"
    if finding.path.root_kind == "trainer" and finding.path.parts[1:2] == (".predict_loop",):
        return "pass return_predictions=False, and write them out with a BasePredictionWriter"
    if finding.path.parts[-1].endswith("_hooks"):
        return "register the hook once, or call .remove() on its handle"
    return None
