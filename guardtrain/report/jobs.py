"""Which stages make up one run: a fit, its restarts, and the evaluations that follow it.

A fit that starts from a checkpoint may be a restart, or it may be a trial of its own. To take one run for another would
blame it for that one's leak, so a fit joins an earlier one in only two cases:

- The guard itself has resumed it, as under `guardtrain run` or `resume`. Both then have the same `fit`.
- It is the only fit that carries on from the attempt which wrote its checkpoint, and that attempt had been cut short.
  An attempt that has finished is carried on only within its own logger's run.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from guardtrain.log.format.stage_log import StageLog
from guardtrain.log.read import old_logs


def jobs_of(stages: list[StageLog], last_time: Callable[[StageLog], float]) -> Iterator[list[StageLog]]:
    """Yield each job's fits, with the evaluations that follow its last fit. Any other evaluation stands alone.

    Args:
        stages: The stages, oldest first.
        last_time: Returns when a stage last wrote anything, which may take reading all of it.
    """
    followers = _evaluations_by_fit(stages)
    for fits in _restart_chains([stage for stage in stages if stage.is_fit], last_time):
        yield fits + followers.pop(fits[-1], [])
    for evaluations in followers.values():
        for evaluation in evaluations:
            yield [evaluation]


def _restart_chains(fits: list[StageLog], last_time: Callable[[StageLog], float]) -> list[list[StageLog]]:
    """Group the fits into chains, in which each fit resumes the one before."""
    resumed = _resumed_by_the_guard(fits)
    parents = _parents([fit for fit in fits if fit not in resumed], fits)
    heirs = Counter([*parents.values(), *resumed.values()])
    chains: list[list[StageLog]] = []
    chain_of: dict[StageLog, list[StageLog]] = {}
    for fit in fits:
        before = resumed.get(fit)
        parent = parents.get(fit)
        if parent is not None and heirs[parent] == 1 and _may_carry_on(fit, parent, last_time):
            before = parent
        if before in chain_of:
            chain_of[fit] = chain_of[before]
        else:
            chain_of[fit] = []
            chains.append(chain_of[fit])
        chain_of[fit].append(fit)
    return chains


def _resumed_by_the_guard(fits: list[StageLog]) -> dict[StageLog, StageLog]:
    """Return the attempt before each fit whose identity the guard has carried over."""
    latest: dict[object, StageLog] = {}
    before = {}
    for fit in fits:
        identity = fit.fit if fit.attempt else old_logs.identity_of(fit)
        if not identity:
            continue
        if identity in latest and not _repeats(fit, latest[identity]):
            before[fit] = latest[identity]
        latest[identity] = fit
    return before


def _parents(children: list[StageLog], fits: list[StageLog]) -> dict[StageLog, StageLog]:
    """Return, for each of the children, the fit that wrote its checkpoint, as far as the logs have that fit."""
    by_attempt = {fit.attempt: fit for fit in fits if fit.attempt}
    by_job: dict[str, list[StageLog]] = defaultdict(list)
    for fit in fits:
        by_job[fit.job].append(fit)
    parents = {}
    for child in children:
        if child.resumed:
            parent = by_attempt.get(child.follows) if child.follows else old_logs.parent_of(child, by_job[child.job])
            if parent is not None:
                parents[child] = parent
    return parents


def _may_carry_on(fit: StageLog, parent: StageLog, last_time: Callable[[StageLog], float]) -> bool:
    if parent.ended == "finished":
        return (fit.folder, fit.name) == (parent.folder, parent.name) and not _repeats(fit, parent)
    return last_time(parent) <= fit.first_time


def _repeats(fit: StageLog, before: StageLog) -> bool:
    """Tell whether a fit repeats a finished one's steps, which makes it another experiment."""
    return before.ended == "finished" and fit.first_step < before.last_step


def _evaluations_by_fit(stages: list[StageLog]) -> dict[StageLog | None, list[StageLog]]:
    """Sort each evaluation under the last fit before it in the nearest of its `_places`, or else under None."""
    followers: dict[StageLog | None, list[StageLog]] = defaultdict(list)
    last_fit_in: dict[object, StageLog] = {}
    for stage in stages:
        places = _places(stage)
        if stage.is_fit:
            last_fit_in |= dict.fromkeys(places, stage)
        else:
            fit = next((last_fit_in[place] for place in places if place in last_fit_in), None)
            followers[fit].append(stage)
    return followers


def _places(stage: StageLog) -> list[object]:
    """List where a stage ran: in its process and its logger's run, in its process, and in its folder."""
    in_process = [(stage.process, stage.folder, stage.name), ("process", stage.process)] if stage.process else []
    return [*in_process, ("folder", stage.folder)]
