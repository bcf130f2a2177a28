"""Made-up jobs whose memory is known at every step, and their logs as the guard's writers make them."""

import math
import random
from dataclasses import asdict, dataclass

from guardtrain.log.format.curves import SPILLED, STEPS_LEFT
from guardtrain.log.format.series import TRAINING, VALIDATING
from guardtrain.log.write.relayed_log import RelayedLog
from guardtrain.log.write.run_log import RunLog
from tests.log.support import GONE, HERE, LIMIT, USED, start_log

PARAMETERS = 40.0
WARM_UP_STEPS = 4
BATCHES = 10


@dataclass
class Holder:
    name: str
    rate: float
    named_at: int
    emptied_every: float = math.inf
    stops_at: float = math.inf  # it is emptied for good then, or else levels off
    is_emptied_for_good: bool = False
    gain_a_batch: float = 0.0
    spilled_every: float = math.inf
    size: float = 0.0


def made_up_holder(dice, name, steps):
    holder = Holder(name, rate=dice.uniform(0.2, 3), named_at=dice.randrange(10, steps // 2))
    kind = dice.choice(["leak", "epochs", "levels off", "emptied once", "validation", "spilled"])
    if kind == "epochs":
        holder.emptied_every = dice.randrange(20, 200)
    elif kind == "spilled":
        holder.spilled_every = dice.randrange(30, 200)
    elif kind == "validation":
        holder.rate, holder.gain_a_batch = 0.0, dice.uniform(1, 10)
    elif kind != "leak":
        holder.stops_at = dice.randrange(holder.named_at, steps)
        holder.is_emptied_for_good = kind == "emptied once"
    return holder


class Rank:
    """One rank in one attempt. `truth` has its layers at each step."""

    def __init__(self, dice, log, steps, validated_every):
        self.dice, self.log, self.steps, self.truth = dice, log, steps, {}
        self.holders = [made_up_holder(dice, f"holder {at}", steps) for at in range(dice.randrange(4))]
        self.base = dice.uniform(100, 500)
        self.malloc_keeps = dice.random() < 0.5  # what is freed stays in the curve, and is used again
        self.longest_gap = dice.choice([10, 30, 100, 400])
        self.batches_a_step = dice.choice([0, BATCHES / validated_every])  # a diagnosis may see them, or not
        self.free = self.spilled = self.highest_in_validation = 0.0
        self.age = self.next_weighing = 0

    @property
    def rest(self):
        return self.base * min(1, (self.age + 1) / WARM_UP_STEPS)

    @property
    def used(self):
        return PARAMETERS + self.rest + self.free + sum(holder.size for holder in self.holders)

    def fill(self, holder, gain):
        holder.size += gain
        self.free = max(0.0, self.free - gain)

    def train(self, step):
        self.age = len(self.truth)
        for holder in self.holders:
            is_emptied = holder.is_emptied_for_good and self.age == holder.stops_at
            if is_emptied or self.age % holder.emptied_every == holder.emptied_every - 1:
                self.free += holder.size * self.malloc_keeps
                holder.size = 0.0
            if self.age % holder.spilled_every == holder.spilled_every - 1:
                self.spilled += holder.size
                holder.size = 0.0
            if self.age < holder.stops_at:
                self.fill(holder, holder.rate)
        peak = self.dice.uniform(50, 400) if self.dice.random() < 0.01 else self.dice.uniform(0, 1)
        point = max(self.used + peak, self.highest_in_validation)
        self.highest_in_validation = 0.0
        self.truth[step] = {holder.name: holder.size for holder in self.holders} | {
            "parameters": PARAMETERS,
            "allocator's free space": self.free,
            "the rest": self.rest + point - self.used,
        }
        self.log.add_step(step, {USED: point}, lambda: {SPILLED: self.spilled} if self.spilled else {})
        # Nothing could tell of a holder that is emptied into malloc's free space after the last weighing.
        is_last = self.malloc_keeps and self.age == self.steps - 1
        if is_last or self.age >= self.next_weighing or any(self.age == each.named_at for each in self.holders):
            self.next_weighing = self.age + self.dice.randint(1, self.longest_gap)
            self.weigh(step)

    def validate(self, step):
        self.log.enter(VALIDATING, validates_after=step)
        for batch in range(BATCHES):
            for holder in self.holders:
                self.fill(holder, holder.gain_a_batch)
            self.highest_in_validation = self.used + 10 * batch
            self.log.add_validation_batch({USED: self.highest_in_validation})
        if self.dice.random() < 0.5:
            self.weigh(step, batches=self.log.validation_batches)
        self.log.enter(TRAINING)

    def weigh(self, step, batches=None):
        named = [each for each in self.holders if self.age >= each.named_at]
        holders = {each.name: (each.size, each.rate + each.gain_a_batch * self.batches_a_step) for each in named}
        parts = {"process": self.used, "parameters": PARAMETERS, "free": self.free}
        self.log.add_to_series(step, "contents", device="host", parts=parts, holders=holders, batches=batches)


def write_job(folder, seed):
    """Return each rank's layers at each step, which over redone steps are the later attempt's."""
    dice = random.Random(seed)
    world_size, attempts = dice.randint(1, 3), dice.randint(1, 3)
    validated_every = dice.choice([25, 110, math.inf])
    first_step = dice.choice([0, 0, 20_000])  # that far on, the log no longer has a point for each step
    truth = {rank: {} for rank in range(world_size)}
    for attempt in range(attempts):
        steps = dice.randrange(60, 600)
        log = RunLog(f"{folder}/version_{attempt}")
        start = {"job": "a", "attempt": f"{attempt}", "fit": "same", "resumed": attempt > 0, "author": asdict(GONE)}
        log.add_record(first_step, "start", stage="fit", world_size=world_size, **start)
        ranks = [Rank(dice, RelayedLog(rank) if rank else log, steps, validated_every) for rank in range(world_size)]
        for step in range(first_step, first_step + steps):
            is_last = step == first_step + steps - 1
            for rank in ranks:
                rank.train(step)
                if step % validated_every == validated_every - 1 and not is_last:
                    rank.validate(step)
                if rank.log is not log and (is_last or dice.random() < 0.1):
                    log.add_to_series(step, "rank", **rank.log.take_parcel(step))
        log.close()
        for number, rank in enumerate(ranks):
            truth[number] |= rank.truth
        first_step += steps - dice.randrange(50)
    return truth


def write_four_ranks(folder, *, author=HERE, last_step=None, batches=0):
    """Rank 0 has the highest peak. Rank 2 leaks 2 MiB a step and 10 a batch, and last told its forecast at step 60."""
    log = start_log(folder, author=author, world_size=4)
    logs = [log, *map(RelayedLog, (1, 2, 3))]
    logs[2].add_to_series(60, "forecast", device="host", seconds_a_step=3.0, last_step=last_step)
    for rank, own in enumerate(logs):
        for step in range(100):
            kept = 2.0 * step * (rank == 2)
            used = 900.0 if (rank, step) == (0, 5) else 200.0 + kept
            own.add_step(step, {USED: used}, lambda: {LIMIT: 2048.0})
            if step % 10 == 9:
                holders = {"model.kept": (kept, 2)} if kept else {}
                own.add_to_series(step, "contents", device="host", parts={"process": used}, holders=holders)
        own.add_changed(60, {STEPS_LEFT: 860.0, SPILLED: 70.0} if rank == 2 else {})
        own.enter("validation" if batches else "training", validates_after=99 if batches else None)
        for batch in range(batches):
            own.add_validation_batch({USED: used + 10.0 * batch * (rank == 2)})
        if batches and rank != 2:
            own.enter("training")  # and it waits for rank 2
        if rank:
            log.add_to_series(99, "rank", **own.take_parcel(99))
    log.close()
