"""Joining the logs of ranks that were each watched alone, so that they read as the log of one job."""

from collections import Counter, defaultdict

from guardtrain.log.format.stage_log import StageLog


def join(stages: list[StageLog]) -> list[StageLog]:
    """Put each such rank's stage and events under the lowest rank's, and return the stages that are under no other.

    One run may launch ranks several times. Then each rank's second stage goes with the others' second, and so on.

    Args:
        stages: The stages, oldest first.
    """
    launches: dict[object, list[StageLog]] = defaultdict(list)
    earlier: Counter[object] = Counter()
    for stage in stages:
        if stage.run and stage.world_size > 1:
            place = (stage.run, stage.world_size, stage.rank)
            launches[stage.run, stage.world_size, earlier[place]].append(stage)
            earlier[place] += 1
    joined: set[StageLog] = set()
    for ranks in launches.values():
        lowest, *others = sorted(ranks, key=lambda stage: stage.rank)
        events = [event for stage in (lowest, *others) for event in stage.events if event.rank == stage.rank]
        lowest.events = sorted(events, key=lambda event: event.step)
        lowest.other_ranks = others
        joined.update(others)
    return [stage for stage in stages if stage not in joined]
