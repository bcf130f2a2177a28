"""Where a run's memory began, peaked and ended, how much it grew, and on which rank it stands worst."""

import math
from typing import NamedTuple

from guardtrain.common.sizes import MIB, format_size
from guardtrain.log.format.curves import SPILLED, VALIDATION, Curve, device_title, main_tag, size_tag, worst_rank_tag
from guardtrain.log.format.stage_log import StageLog
from guardtrain.report import spills
from guardtrain.report.last_growth import last_level
from guardtrain.report.present import forecast_of
from guardtrain.report.summary import RunSummary


class PeakAndGrowth(NamedTuple):
    """The highest peak among a run's ranks, attempts and evaluations, with its rank, and the largest growth, in MiB."""

    peak: float
    rank: int
    growth: float


def ranks_worst_first(summary: RunSummary) -> list[int]:
    """Order the ranks: the one that speaks for the job's present, then those that leak, and then by their peaks."""
    ranks = summary.ranks
    if len(ranks) == 1:
        return ranks
    speaker = _rank_in_trouble(summary.main_stages[-1])
    leaking = {leak.rank for leak in summary.leaks}
    shares = dict.fromkeys(ranks, 0.0)
    for device in summary.devices:
        peaks = {rank: max(curve.peak.value for curve in curves) for rank, curves in summary.by_rank(device).items()}
        highest = max(1.0, *peaks.values())
        for rank, peak in peaks.items():
            shares[rank] += peak / highest
    return sorted(ranks, key=lambda rank: (rank != speaker, rank not in leaking, -shares[rank]))


def _rank_in_trouble(stage: StageLog) -> int | None:
    """Return the rank that will reach a limit first, or that grew where an unfinished stage's log ends."""
    if forecast := forecast_of(stage):
        return forecast.rank
    level = None if stage.ended == "finished" else last_level(stage)
    return level.rank if level is not None and level.is_alarming else None


def level_rows(summary: RunSummary, rank: int) -> list[tuple[str, str]]:
    """Return a row for that rank's host and each device, and for each evaluation's. Then one for any spill."""
    own = summary.of_rank(rank)
    rows = [(device_title(device), _describe_levels(own, device)) for device in own.devices]
    for evaluation in summary.evaluations:
        for device in evaluation.devices:
            rows.append(
                (device_title(device), f"in {evaluation.decisive.kind}, {_describe_levels(evaluation, device)}")
            )
    if most_spilled := max(spills.most_spilled(stage.series) for stage in own.stages):
        where = f"on rank {rank} " if summary.decisive.world_size > 1 else ""
        rows.append(("Spilled", f"{where}up to {_size(most_spilled)} was on disk, not in memory"))
    return rows


def limit_of(summary: RunSummary, device: str) -> float | None:
    """Return the latest limit in MiB. It is the one value that the report and the charts give."""
    limits = summary.curves(size_tag(device, "limit"))
    return limits[-1].last.value if limits else None


def _describe_levels(summary: RunSummary, device: str) -> str:
    curves = summary.curves(main_tag(device))
    peak = summary.peak(main_tag(device))
    text = f"from {_size(curves[0].first.value)} to {_size(curves[-1].last.value)}"
    text += f", with a peak of {_size(peak.value)} at step {peak.step:,}"
    if outside := summary.curves(size_tag(device, "other")):
        text += f", and {_size(outside[-1].last.value)} more outside torch's allocator"
    if (limit := limit_of(summary, device)) is not None:
        text += f"; the limit is {_size(limit)}"
        scope = summary.main_stages[-1].series.host_scope
        if scope and device == "host":
            text += f", which is what other processes leave of {scope}"
    worst = summary.peak(worst_rank_tag(device)).value
    if worst > peak.value + 1:  # that curve is rounded up
        text += f"; the worst rank reached {_size(worst)}"
    is_one_of_several = summary.decisive.world_size > 1 or summary.rank or worst
    return f"on rank {summary.rank} {text}" if is_one_of_several else text


def peak_and_growth(summary: RunSummary, device: str) -> PeakAndGrowth:
    """Return the worst figures of the host, or of one kind of device."""
    stages = [stage.of_rank(rank) for stage in summary.stages for rank in sorted(stage.ranks)]
    curves = {stage: curve for stage in stages if (curve := stage.curve(main_tag(device)))}
    highest = max(curves, key=lambda stage: curves[stage].peak.value)
    growth = max(_growth(stage, device) for stage in curves)
    return PeakAndGrowth(curves[highest].peak.value, highest.rank, growth)


def _growth(stage: StageLog, device: str) -> float:
    """Return the lowest value of the last tenth of the steps, less that of the second, which is past the warm-up.

    What was spilled counts too, and so does what has been gained since the last step.
    """
    curves = stage.series.curves
    is_host = device == "host"
    in_memory = curves.get(main_tag(device), Curve())
    later = stage.after_last_step(device)
    gained_since = 0.0
    if later:
        gained_since = later[-1] - (in_memory.last.value if in_memory else later[0])
    if is_host and stage.series.is_validating and (spilled := curves.get(VALIDATION + SPILLED)):
        _, first_batch = stage.series.validations[-1] if stage.series.validations else (0, 0)
        in_this_run = spills.spilled_between(spilled, first_batch, spilled.last.step)
        gained_since += in_this_run.last.value - in_this_run.first.value
    if not in_memory:
        return gained_since
    curve = spills.with_spilled(in_memory, curves.get(SPILLED) if is_host else None)
    first = curve.first.step
    span = curve.last.step - first
    base = _lowest(curve, first + 0.1 * span, first + 0.2 * span)
    end = _lowest(curve, first + 0.9 * span, first + span)
    if gained_since < 0:
        end = min(end, curve.last.value + gained_since)
    return float(end - base + max(0.0, gained_since))


def _lowest(curve: Curve, first: float, last: float) -> float:
    """Return the lowest value in a range of steps, in which the log may have no point."""
    first = math.ceil(first)
    return float(curve.between(first, last).values.min(initial=curve.at(first)))


def _size(mib: float) -> str:
    return format_size(mib * MIB)
