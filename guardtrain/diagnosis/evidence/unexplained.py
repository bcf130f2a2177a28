"""The last stage: what no evidence has placed is unknown."""

from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.findings import Finding


def run(context: DiagnosisContext) -> bool:
    details = {"ruled_out": "containers" if context.library_holders is None else "libraries"}
    context.findings.append(Finding("unknown", context.rest, details, may_be_compile=context.request.is_compiled))
    return True
