"""Jobs of every shape, from a seed. ``python -m tests.policy.made_up_jobs COUNT`` tries more than the tests do."""

import math
import random
import sys
from dataclasses import replace

from guardtrain.common.sizes import MIB
from guardtrain.policy import thresholds
from guardtrain.policy.trend.leaps import LAPSE_FACTOR
from tests.policy.capped_job import CappedJob, Part
from tests.policy.simulated_job import BASE


def slope(dice, job, total):
    return Part(lambda step: total / job.steps)


def late_start(dice, job, total):
    start = dice.randrange(job.steps // 4, job.steps * 7 // 8)
    return Part(lambda step: (step >= start) * total / (job.steps - start))


def speeding_up(dice, job, total):
    power = dice.uniform(1.5, 5)
    return Part(lambda step: total * ((step + 1) ** power - step**power) / job.steps**power)


def stairs(dice, job, total):
    period = dice.randrange(3, job.steps // 4)
    return Part(lambda step: (step % period == period - 1) * total * period / job.steps)


def bursts(dice, job, total):
    length, starts = dice.randint(1, 4), dice.sample(range(0, job.steps, 6), dice.randint(4, 8))
    sizes = {start + at: dice.uniform(0.5, 1.5) for start in starts for at in range(length)}
    return Part(lambda step: sizes.get(step, 0) * total / len(sizes))


def doubling_table(dice, job, total):
    """The old table is held until the new one is filled."""
    last = dice.randrange(job.steps // 2, job.steps)
    sizes = {last >> times: total / 2 ** (times + 1) for times in range(6)}
    return Part(lambda step: sizes.get(step, 0), lambda step: sizes.get(step, 0))


def each_epoch(dice, job, total):
    return Part(lambda step: total * job.epoch / job.steps, where="epoch")


def each_validation(dice, job, total):
    gain = total * job.epoch / job.steps / job.validation
    return Part(lambda step: gain, where="validation", joins=dice.random() < 0.5)


def sawtooth(dice, job, total):
    return Part(lambda step: total / job.epoch, emptied="epoch", joins=dice.random() < 0.3)


def validation_sawtooth(dice, job, total):
    return Part(
        lambda step: total / job.validation, where="validation", emptied="validation", joins=dice.random() < 0.3
    )


def cache(dice, job, total):
    full_at = dice.randrange(job.steps // 4, job.steps)
    return Part(lambda step: total / full_at, capacity=total, shows_bound=dice.random() < 0.5)


def periodic_peak(dice, job, total):
    period = dice.randrange(1, job.steps // 4)
    return Part(peak=lambda step: (step % period == period - 1) * total)


def random_peaks(dice, job, total):
    sizes = [dice.uniform(0.5, 1) for _ in range(job.steps)]
    return Part(peak=lambda step: sizes[step] * total)


GROWING = (slope, late_start, speeding_up, stairs, bursts, doubling_table, each_epoch, each_validation)
GROWING += (sawtooth, validation_sawtooth, cache)
BESIDE = (*GROWING, periodic_peak, periodic_peak, random_peaks)


def make_up(seed):
    """One or two shapes, with all the room that they could want."""
    dice = random.Random(seed)
    shapes = [dice.choice(GROWING), *dice.sample(BESIDE, dice.randint(0, 1))]
    epoch, epochs = dice.randint(12, 30), dice.randint(4, 7)
    validates = dice.random() < 0.3 or bool({each_validation, validation_sawtooth} & set(shapes))
    job = CappedJob(steps=epoch * epochs, epoch=epoch, validation=validates * dice.randint(8, 20), seed=seed)
    if not validates and not {each_epoch, sawtooth} & set(shapes) and dice.random() < 0.5:
        job.epoch = None
    job.lag, job.noise_mib, job.save_seconds = dice.random() < 0.25, dice.choice((0, 1, 3)), dice.choice((0.1, 1, 100))
    total = dice.uniform(300, 3000)
    sizes = (total, total * dice.uniform(0.1, 0.6))
    job.parts = tuple(shape(dice, job, size) for shape, size in zip(shapes, sizes, strict=False))
    job.room_mib = math.inf
    return job, "+".join(shape.__name__ for shape in shapes), dice


class Unguarded(CappedJob):
    """`trail` has the steps run and the MiB in use, at each moment."""

    def run(self):
        self.trail = []
        return super().run()

    def _decide(self, moment):
        pass

    def _poll(self):
        pass

    def _reach(self, level):
        self.trail.append((self.steps_run, (level - BASE) / MIB, (self.level - BASE) / MIB))
        super()._reach(level)


def unguarded(job):
    return Unguarded(**{name: getattr(job, name) for name in job.__dataclass_fields__}).run()


def one_that_fits(seed):
    """Up to a third more room than it needs; and at least what three more steps would take, and the stop itself."""
    job, name, dice = make_up(seed)
    trail = unguarded(job).trail
    gain = sum(max(map(part.gain, range(job.steps))) for part in job.parts if _is_smooth(part, job))
    needed = max(peak for _, peak, _ in trail) + (3 + job.lag) * gain + 10
    return replace(job, room_mib=needed * (1 + dice.random() ** 3 / 3)), name


def _is_smooth(part, job):
    steps = range(job.steps - 1)
    return part.where != "epoch" and any(part.gain(step) and part.gain(step + 1) for step in steps)


def doomed_one(seed):
    """With the steps that it reaches unguarded, and whether it gave a sign."""
    job, name, dice = make_up(seed)
    job.room_mib = max(peak for _, peak, _ in unguarded(job).trail) * dice.uniform(0.4, 0.99)
    killed = unguarded(job)
    reached = unguarded(replace(job, room_mib=job.room_mib - 10)).steps_run  # the stop itself needs that much
    return job, name, reached, _gave_a_sign(killed)


def _gave_a_sign(killed):
    """Whether, in time for a save, it had grown since its warm-up, and had shown what ended it.

    That is a rise of at most a tenth of its growth, or twice a leap with which it had set a record.
    """
    *_, (end, last_peak, last_level) = killed.trail
    warm, highest, grown, leap = 0, 0, 0, 0
    for step, peak, level in (each for each in killed.trail if each[0] < end - 2 - killed.lag):
        if step <= thresholds.FIRST_STEPS:
            warm = max(warm, level)
        elif peak > highest and LAPSE_FACTOR * step > end:
            leap = max(leap, peak - max(level, warm + grown))
        highest, grown = max(highest, peak), max(grown, level - warm)
    return grown >= 64 and last_peak - last_level <= max(2 * leap, grown / 10)


def fault_of_fitting(seed):
    job, name = one_that_fits(seed)
    job.run()
    return None if job.end == "finished" else f"{seed}, {name}: {job.end} at {job.steps_run} of {job.steps}"


def fault_of_doomed(seed):
    job, name, reached, gave_a_sign = doomed_one(seed)
    if not gave_a_sign:
        return None
    job.run()
    is_lost = job.saved < 0.7 * reached
    return f"{seed}, {name}: {job.end}, {job.saved} of {reached} saved" if is_lost else None


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]))
    for fault_of in (fault_of_fitting, fault_of_doomed):
        faults = list(filter(None, map(fault_of, seeds)))
        print(f"{fault_of.__name__}: {len(faults)} of {len(seeds)}", *faults[:25], sep="\n")
