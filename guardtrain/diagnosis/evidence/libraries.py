"""Containers among libraries' globals that gain entries."""

from dataclasses import replace

from guardtrain import thresholds
from guardtrain.diagnosis.census.holders import find_holders
from guardtrain.diagnosis.context import DiagnosisContext
from guardtrain.diagnosis.holder_findings import completed, from_holder


def run(context: DiagnosisContext) -> bool:
    if context.wide_census is None or context.wide_census[1] == context.step:
        return False
    (first, began), context.wide_census = context.wide_census, None
    resource, steps, known = context.resource, context.step - began, {each.path for each in context.findings}
    second = context.program.census(previous=first, wide=True)
    holders = [each for each in find_holders(first, second, resource) if each.path not in known and each.added]
    context.library_holders = holders
    if not holders or holders[0].gained.of(resource) < thresholds.WORTH_EXPLAINING_SHARE * context.rest * steps:
        return False
    context.last = (second, True)
    finding = replace(from_holder(holders[0], resource, steps), may_be_compile=context.request.is_compiled)
    context.findings.append(completed(finding, holders[0], None, resource, context.rest))
    return True
