"""The costlier evidence, for growth that none of the program's own containers explains."""

import contextlib

from guardtrain import torch_internals as internals
from guardtrain.diagnosis import findings, native
from guardtrain.diagnosis.holders import Holder, find_holders
from guardtrain.diagnosis.inquiry import WORTH_HUNTING, Inquiry, Steps
from guardtrain.diagnosis.releases import GarbageTrial, Release
from guardtrain.sensors.workers import child_processes


def hunt(inquiry: Inquiry, rest: float, narrow_holders: list[Holder]) -> Steps:
    """Look for garbage, then in libraries' globals, then for tensors that nothing names, then at native code."""
    resource, enough = inquiry.resource, WORTH_HUNTING * rest
    if inquiry.is_hurried:  # there is no time left to compare, and near a limit no memory to search with
        if not _blame_orphans(inquiry, rest):
            inquiry.findings.append(findings.unexplained(rest, "the program's containers"))
        return
    first = inquiry.subject.census(wide=True, first_node=internals.next_node_number())
    began = inquiry.step
    trial = GarbageTrial(has_workers=bool(child_processes()))
    yield from inquiry.wait(inquiry.growth.interval)
    steps = inquiry.step - began
    garbage = trial.collect(inquiry.growth.allocated, enough * steps) if steps else None
    if garbage is not None:
        generation, freed, kind = garbage
        inquiry.findings.append(findings.in_cycles(freed / steps, kind, Release(generation, resource == "device")))
        return
    known = {each.path for each in inquiry.findings}
    second = inquiry.subject.census(previous=first, wide=True)
    wide = [each for each in find_holders(first, second, resource) if each.path not in known and each.added]
    for holder in (each for each in wide if steps and each.gained.of(resource) >= enough * steps):
        inquiry.last = (second, True)
        finding = findings.from_holder(holder, resource, steps)
        finding.may_be_compile = inquiry.is_compiled
        inquiry.add(finding, holder, None, rest)
        return
    if _blame_orphans(inquiry, rest):
        return
    if resource == "host" and steps:
        yield from _blame_native(inquiry, rest, [*narrow_holders, *wide])
    else:
        ruled_out = "the program's containers" + (", libraries' globals and reference cycles" if steps else "")
        inquiry.findings.append(findings.unexplained(rest, ruled_out))
        inquiry.findings[-1].may_be_compile = inquiry.is_compiled


def _blame_orphans(inquiry: Inquiry, rest: float) -> bool:
    if inquiry.tagger is None or not inquiry.tagged_steps or inquiry.resource == "descriptors":
        return False
    alive, from_backward = inquiry.tagger.survivors(on_device=inquiry.resource == "device")
    named = sum(each.rate for each in inquiry.findings if each.cause != "python_objects")
    if alive.total() / inquiry.tagged_steps - named < WORTH_HUNTING * rest:
        return False
    lines = [line for line, _ in (*from_backward.most_common(), *alive.most_common()) if line]
    inquiry.findings.append(findings.in_orphans(rest, next(iter(lines), None), from_backward=bool(from_backward)))
    return True


def _blame_native(inquiry: Inquiry, rate: float, holders: list[Holder]) -> Steps:
    gains = inquiry.phases.gains() if inquiry.phases else {}
    if inquiry.is_compiled and sum(gains.values()) < rate / 2:
        advice = "compiled code is the suspect: lower max_growth to have the next rung tried sooner"
        finding = findings.unexplained(rate, "tensors, Python objects and reference cycles", advice)
    else:
        phases = [name for name, gain in gains.items() if rate / 2 <= gain <= 2 * rate]
        phase = phases[0] if len(phases) == 1 and len(gains) > 1 else None
        finding = findings.in_native(rate, phase, on_device=False, can_name_line=native.has_memray())
        owners = [each for each in holders if each.added and each.gained.opaque >= 1]
        if len({each.path for each in owners}) == 1:
            finding.path, finding.kind = owners[0].path, next(iter(owners[0].kinds), None)
            finding.explanation = "objects that own native memory are kept and never let go"
            finding.advice = "close them or let them go; " + finding.advice
            findings.locate(finding, owners[0], None)
    finding.may_be_compile = inquiry.is_compiled
    finding.is_patient = finding.path is None and len(inquiry.shapes) > 4
    inquiry.findings.append(finding)
    if finding.cause == "native" and not finding.is_patient and native.has_memray() and not inquiry.is_hurried:
        waiting = {(frame.f_code.co_filename, frame.f_lineno) for frame in inquiry.subject.waiting_frames()}
        with contextlib.closing(native.AllocationTracker(waiting)) as tracker:
            began = inquiry.step
            yield from inquiry.wait(min(inquiry.growth.interval, 16))
            if inquiry.step > began and (line := tracker.finish(rate * (inquiry.step - began) / 2)):
                finding.location, finding.is_kept_at = line, False
