"""The last stage: what no evidence has placed is unknown."""

from guardtrain.diagnosis import thresholds
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.policy.findings import Finding


def run(context: DiagnosisContext) -> bool:
    counted = context.resource.name if context.resource.is_count else None
    details = {"ruled_out": "libraries" if context.has_searched else "containers", "counted": counted}
    context.findings.append(Finding("unknown", context.rest, details, may_be_compile=context.request.is_compiled))
    return True


def drop_bystanders(context: DiagnosisContext) -> None:
    """Where most of a growth has no holder, a small holder beside it is not its cause, and gets no card."""
    own = [each for each in context.findings if not each.is_in_children and each.release is None]
    whole = sum(each.rate for each in own)
    if sum(each.rate for each in own if each.path is None) > thresholds.MOST_SHARE * whole:
        small = [each for each in own if each.path and each.rate < thresholds.SIGNIFICANT_SHARE * whole]
        context.findings[:] = [each for each in context.findings if each not in small or each.may_be_compile]
