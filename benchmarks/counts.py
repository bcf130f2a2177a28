"""What each part of the guard adds to a healthy step, in instructions and system calls. Unlike times, these repeat.

The job of `small_job` runs under valgrind's callgrind, first with the whole guard and then with less and less of it.
Valgrind is slow, so the model is made narrow and the guard's clock goes by the steps. It needs valgrind and gcc.
"""

import ctypes
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.guard_parts import LESS_AND_LESS, ROWS
from benchmarks.small_job import Variant, prepare_to_fork, train
from guardtrain.log.write import background_writer, run_log
from guardtrain.sensing import pacing

WARM_UP_STEPS = 512
COUNTED_STEPS = 256  # the guard's routine work comes round once in this many
SECONDS_A_STEP = 0.001
SECONDS_A_READING = 0.00005
JOBS = [*LESS_AND_LESS, Variant()]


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
        if self._steps == WARM_UP_STEPS:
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


def run_job(folder, index):
    switch = ctypes.PyDLL(f"{folder}/switch.so")
    train(JOBS[index], CountedSteps(switch, f"job {index}"), width=4)


def run_all_jobs(folder):
    """Run each job in a fork of this process, which is under callgrind."""
    prepare_to_fork()
    for index in range(len(JOBS)):
        process = multiprocessing.get_context("fork").Process(target=run_job, args=(folder, index))
        process.start()
        process.join()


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
    return [(int(instructions) / COUNTED_STEPS, int(calls or 0) / COUNTED_STEPS) for _, instructions, calls in found]


def main():
    counts = count()
    whole, bare = counts[0], counts[-1]
    rows = [*zip(ROWS, counts[:-1], counts[1:], strict=True), ("the whole guard", whole, bare)]
    print(f"{'':40} instructions  system calls")
    for name, more, less in [*rows, ("a bare step", bare, (0, 0))]:
        print(f"{name:40} {more[0] - less[0]:12,.0f} {more[1] - less[1]:13.2f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_all_jobs(sys.argv[1])
    else:
        main()
