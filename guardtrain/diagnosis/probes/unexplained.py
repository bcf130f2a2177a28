"""The last probe, for growth that no evidence has placed, and the dropping of findings that only stand beside it."""

from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.policy.findings import Finding

_UNHELD_SHARE = 1 / 2  # of the growth; if more has no holder, a small holder beside it is not its cause
_BYSTANDER_SHARE = 1 / 4  # of the growth; a holder with less is small


def call_it_unknown(context: DiagnosisContext) -> bool:
    """End the diagnosis with a finding of unknown cause, which says what has been ruled out."""
    details = {
        "ruled_out": "libraries" if context.has_searched else "containers",
        "counted": context.resource.name if context.resource.is_count else None,
    }
    context.findings.append(Finding("unknown", context.rest, details, may_be_compile=context.request.is_compiled))
    return True


def drop_bystanders(context: DiagnosisContext) -> None:
    """Drop the findings on small holders where most of the growth has no holder, so that they get no card."""
    own = [finding for finding in context.findings if not finding.is_in_children and finding.release is None]
    whole = sum(finding.rate for finding in own)
    unheld = sum(finding.rate for finding in own if finding.path is None)
    if unheld > _UNHELD_SHARE * whole:
        small = [finding for finding in own if finding.path and finding.rate < _BYSTANDER_SHARE * whole]
        context.findings = [finding for finding in context.findings if finding not in small or finding.may_be_compile]
