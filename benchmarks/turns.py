"""Comparing jobs that each have a process of their own.

They take turns of a few steps on one core, so that whatever else the machine does falls on all alike.
"""

import multiprocessing
import os
import time


class Turn:
    """A job's side. Call `end_step` after each step, and stop once it gives False."""

    def __init__(self, pipe, steps, by_wall_time):
        self._pipe, self._steps, self._count, self._by_wall_time = pipe, steps, 0, by_wall_time
        self._clock = time.perf_counter if by_wall_time else time.process_time
        self._began = self._clock()

    def end_step(self):
        self._count += 1
        if self._count % self._steps:
            return True
        ended = self._clock()
        self._pipe.send(None)
        goes_on, now = self._pipe.recv(), self._clock()
        # CPU time runs on through the wait, so that a writer thread that works then is counted too.
        self._pipe.send(((ended if self._by_wall_time else now) - self._began) / self._steps)
        self._began = now
        return goes_on


def alternate(train, variants, *, rounds, steps, warm_up=2, start="spawn", by_wall_time=False):
    """Runs `train(variant, turn)` for each. Gives the seconds a step in each round, and what each returned."""
    if hasattr(os, "sched_setaffinity") and not by_wall_time:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    context, pipes, processes = multiprocessing.get_context(start), {}, []
    for variant in variants:
        pipes[variant], theirs = context.Pipe()
        processes.append(context.Process(target=_run, args=(train, variant, theirs, steps, by_wall_time), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes[variant].recv()
    times, results = {variant: [] for variant in pipes}, {}
    for _ in range(warm_up + rounds):
        for variant, pipe in pipes.items():
            pipe.send(True)
            times[variant].append(pipe.recv())
            pipe.recv()
    for (variant, pipe), process in zip(pipes.items(), processes, strict=True):
        pipe.send(False)
        pipe.recv()
        results[variant] = pipe.recv()
        process.join()
    return {variant: each[warm_up:] for variant, each in times.items()}, results


def _run(train, variant, pipe, *how):
    pipe.send(train(variant, Turn(pipe, *how)))
