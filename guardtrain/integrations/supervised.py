"""What being under `guardtrain run` changes for a guard: its options, and the job that its fits belong to."""

import os
from dataclasses import replace
from functools import partial

from guardtrain.common.file_tree import absolute
from guardtrain.common.sizes import parse_size
from guardtrain.engine.options import Options
from guardtrain.resume.identity import command_digest
from guardtrain.resume.job import Job, Supervised, process_ledger
from guardtrain.resume.ledger import FitLedger, SharedLedger
from guardtrain.resume.records import records_in
from guardtrain.supervisor import slurm
from guardtrain.supervisor.protocol import supervision


def options_under_run(options: Options) -> Options:
    """Let the run's flags win over the script's options."""
    run = supervision()
    if run is None or not options.intervenes:
        return options
    return replace(
        options,
        resume=run.name or options.resume,
        dirpath=run.dirpath or options.dirpath,
        host_limit=options.host_limit if run.host_limit is None else parse_size(run.host_limit, "--host-limit"),
    )


def job_of(options: Options, folder: str, ledger: FitLedger | None = None) -> Job:
    """Describe the job of a guard with these options.

    Args:
        ledger: Counts the fits if there is no run to do that. None is this process's own.
    """
    name = options.resume if isinstance(options.resume, str) else None
    job = Job(folder, ledger or process_ledger(folder, name), name, takes_same_start=options.resume is True)
    run = supervision()
    if run is None:
        return job
    launch = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    return replace(
        job,
        ledger=SharedLedger(run.ledger_path(run.attempt), name, launch),
        supervised=Supervised(run.run, run.process, run.earlier_fits(), partial(slurm.start_of, run.slurm_job)),
    )


def checkpoints_of_other_loops(folder: str) -> list[str]:
    """List what other jobs' plain loops have saved in the folder, if this job's loop keeps its own there too.

    A loop loads its checkpoint before its guard exists. So the folder counts as its own if it is the run's or the
    default, or if the same command has saved there.
    """
    run = supervision()
    if run is None:
        return []
    job = job_of(Options(resume=run.name or False), folder)
    is_own_folder = absolute(folder) == (run.dirpath or absolute("guardtrain"))
    others = (record for record in records_in(folder) if not job.owns(record))
    beside = (record for record in others if is_own_folder or record.has_command(command_digest()))
    return [saved.path for record in beside if record.is_of_a_plain_loop for saved in record.checkpoints]
