"""Tensors of the tagged steps that are still alive, though no holder was found for them."""

from guardtrain import thresholds
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.findings import Finding


def run(context: DiagnosisContext) -> bool:
    tagging, rest = context.tagging, context.rest
    if tagging.tagger is None or not tagging.steps or not context.resource.is_memory:
        return False
    alive, from_backward = tagging.tagger.survivors(on_device=context.resource.on_device)
    named = sum(each.rate for each in context.findings if each.cause != "python_objects")
    if alive.total() / tagging.steps - named < thresholds.WORTH_EXPLAINING_SHARE * rest:
        return False
    line = next((line for line, _ in (*from_backward.most_common(), *alive.most_common()) if line), None)
    if from_backward:
        finding = Finding("autograd_graph", rest, {"from_backward": True}, location=line, is_never_harmless=True)
    else:
        finding = Finding("retained_tensors", rest, location=line)
    context.findings.append(finding)
    return True
