"""A guard that resumes saves when SIGTERM or Slurm's notice comes. test_killed_whole.py has real processes."""

import multiprocessing
import os
import signal
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from guardtrain import Guard, MemoryGuard
from tests.resume.position.jobs import start
from tests.resume.position.test_restoring_position import DATA
from tests.resume.support import QUIET, Run, guards_files, new_process, steps_run
from tests.training import Model, assert_same_weights

pytestmark = [pytest.mark.usefixtures("as_the_first_fit"), QUIET]


class Signal(L.Callback):
    """Raises the signal in that hook's first call from that step on."""

    def __init__(self, step, hook="on_before_backward", number=signal.SIGTERM):
        self.step, self.number = step, number
        setattr(self, hook, self.send)

    def send(self, trainer, *_):
        if trainer.global_step >= self.step:
            self.step = float("inf")
            signal.raise_signal(self.number)


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]


@pytest.mark.long
@pytest.mark.parametrize("name", ["accumulated", "plateau", "persistent", "stateful"])
@pytest.mark.parametrize("hook", ["on_before_backward", "on_validation_batch_start", "on_train_epoch_end"])
def test_after_sigterm_no_step_is_redone_and_the_result_is_the_same(name, hook):
    data, options = DATA[name]
    before, trail = handlers(), []
    with pytest.raises(SystemExit) as ended:
        start(data, Signal(2, hook), MemoryGuard(resume="job"), trail=trail, **options)
    assert (ended.value.code, handlers()) == (143, before)
    new_process()
    resumed = start(data, MemoryGuard(resume="job"), trail=trail, **options)
    whole = start(data, **options)
    assert_same_weights(resumed, whole)
    assert trail == whole.trail and guards_files() == []


def test_the_scripts_own_handler_is_called_after_the_save():
    seen = []
    usual = signal.signal(signal.SIGTERM, lambda *_: seen.append(len(list(Path("guardtrain").glob("*.ckpt")))))
    try:
        with pytest.raises(SystemExit):
            steps_run(Model(), Signal(2), resume="job")
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert seen == [1]


def test_a_guard_that_does_not_resume_leaves_sigterm_to_lightning():
    with pytest.raises(SystemExit):
        steps_run(Model(), Signal(2), resume=False)
    assert guards_files() == []


def test_sigterm_before_the_first_step_gives_its_status_too():
    with pytest.raises(SystemExit) as ended:
        steps_run(Model(), Signal(0, "on_sanity_check_start"), resume="job", validation=2)
    assert ended.value.code == 143


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_before_backward", "on_train_end"])
def test_a_fit_in_its_last_step_finishes_and_the_next_one_takes_the_signal(hook):
    class Late(Model):
        pass

    setattr(Late, hook, lambda model, *_: model.global_step >= 8 and signal.raise_signal(signal.SIGTERM))
    assert steps_run(Late(), resume="job") == 9
    model = Model()
    with pytest.raises(SystemExit):
        steps_run(model, resume="job")
    assert model.batches_run == 1


@pytest.mark.slow
def test_slurms_notice_saves_and_ends_a_job_that_has_no_handler_for_it(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(SystemExit) as ended:
        steps_run(Model(), Signal(2, number=signal.SIGUSR1), resume="job")
    assert (ended.value.code, steps_run(resume="job")) == (128 + signal.SIGUSR1, 6)


@pytest.mark.slow
def test_lightning_requeues_after_the_step_and_the_sigterm_that_follows_loses_nothing(monkeypatch):
    """Slurm is SIMULATED, by its variables and a script in the place of scontrol."""
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("scontrol").chmod(0o755)
    variables = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    options = {"resume": "job", "plugins": [SLURMEnvironment()]}
    with pytest.raises(SystemExit):
        steps_run(Model(), Signal(2, number=signal.SIGUSR1), Signal(5, "on_after_backward"), **options)
    assert Path("requeued").read_text() == "requeue 7\n"
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] == 3
    assert steps_run(**options) == 3


def test_a_plain_loop_under_run_saves_too(monkeypatch):
    Run(monkeypatch)
    before, steps = handlers(), []
    guard = Guard(Model(), save=lambda path: torch.save({"global_step": len(steps)}, path))
    with pytest.raises(SystemExit) as ended, guard:
        for step in range(9):
            steps.append(step)
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
            guard.step()
    assert (ended.value.code, handlers()) == (143, before)
    assert torch.load(guard.events[-1].checkpoint) == {"global_step": 4}


@pytest.mark.slow
def test_a_process_that_the_loop_has_forked_still_ends_at_sigterm(monkeypatch):
    Run(monkeypatch)
    with Guard(Model(), save=lambda path: None):
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        child.start()
        child.join()
    assert child.exitcode == -signal.SIGTERM
