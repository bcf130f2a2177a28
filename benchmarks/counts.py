"""What each part of the guard adds to a healthy step, in instructions, system calls and page faults.

Unlike times, these counts hardly change from run to run. The job of `small_job` runs under valgrind's callgrind, first
with the whole guard and then with less and less of it. Valgrind is slow, so the model is made narrow and the guard's
clock goes by the steps. Page faults are counted in a run without valgrind. It needs valgrind and gcc.
"""

import ctypes
import itertools
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.guard_parts import LESS_AND_LESS, rows_of
from benchmarks.small_job import prepare_to_fork, train
from guardtrain.log.write import background_writer, run_log
from guardtrain.sensing import pacing

INSTRUMENTED_FROM = 128  # callgrind then takes memory, and the guard needs time to see that this growth has ended
WARM_UP_STEPS = 512
COUNTED_STEPS = 256  # the guard's routine work comes round once in this many
SECONDS_A_STEP = 0.001
SECONDS_A_READING = 0.00005
FAULT_STEPS = 3000


class CountedSteps:
    """Has callgrind count a stretch of steps, together with the writing of their log."""

    def __init__(self, switch, label):
        self._switch = switch
        self._label = label
        self._steps = 0
        self._writers = []
        pacing.now = lambda: self._steps * SECONDS_A_STEP
        pacing.cpu_time = itertools.count(0, SECONDS_A_READING).__next__
        background_writer.ROUND_SECONDS = 3600
        run_log.BackgroundWriter = self._noting_writers(background_writer.BackgroundWriter)

    def end_step(self):
        self._steps += 1
        if self._steps == INSTRUMENTED_FROM:
            self._switch.instrument()
        elif self._steps == WARM_UP_STEPS:
            self._write_log()
            self._switch.begin()
        elif self._steps == WARM_UP_STEPS + COUNTED_STEPS:
            self._write_log()
            self._switch.end(self._label.encode())
            return False
        return True

    def _noting_writers(self, usual):
        writers = self._writers

        class Writer(usual):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                writers.append(self)

        return Writer

    def _write_log(self):
        for writer in self._writers:
            writer.send()


class CountedFaults:
    """Counts the page faults of a stretch of steps."""

    def __init__(self):
        self._steps = 0
        self.faults = 0

    def end_step(self):
        self._steps += 1
        if self._steps in (WARM_UP_STEPS, WARM_UP_STEPS + FAULT_STEPS):
            self.faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - self.faults
        return self._steps < WARM_UP_STEPS + FAULT_STEPS


def faults_a_step(index):
    counter = CountedFaults()
    train(LESS_AND_LESS[index], counter)
    return counter.faults / FAULT_STEPS


def run_under_callgrind(folder, index):
    switch = ctypes.PyDLL(f"{folder}/switch.so")
    train(LESS_AND_LESS[index], CountedSteps(switch, f"job {index}"), width=4)


def for_each_job(action):
    """Call `action` with the index of each job, in a new fork each time. Return what it returns."""
    prepare_to_fork()
    results = []
    for index in range(len(LESS_AND_LESS)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results.append(pool.submit(action, index).result())
    return results


def count():
    """Return the instructions and the system calls in a step of each job."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("callgrind_switch.c")
        subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", f"{folder}/switch.so"], check=True)
        flags = ["--quiet", "--tool=callgrind", "--instr-atstart=no", "--collect-systime=yes"]
        command = [*flags, f"--callgrind-out-file={folder}/counts.%p", sys.executable, "-m", __spec__.name, folder]
        subprocess.run(["valgrind", *command], env={**os.environ, "PYTHONHASHSEED": "0"}, check=True)
        text = "".join(path.read_text() for path in Path(folder).glob("counts.*.1"))
    found = sorted(re.findall(r"Client Request: job (\d).*?^summary: (\d+) ?(\d*)", text, re.M | re.S))
    instructions = [int(counted) / COUNTED_STEPS for _, counted, _ in found]
    calls = [int(counted or 0) / COUNTED_STEPS for _, _, counted in found]
    return instructions, calls


def main():
    columns = [*count(), for_each_job(faults_a_step)]
    instructions, calls, faults = ({**rows_of(column), "a bare step": column[-1]} for column in columns)
    print(f"{'':40} instructions  system calls  page faults")
    for name in instructions:
        print(f"{name:40} {instructions[name]:12,.0f} {calls[name]:13.2f} {faults[name]:12.3f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:  # `count` has started this process
        for_each_job(partial(run_under_callgrind, sys.argv[1]))
    else:
        main()
