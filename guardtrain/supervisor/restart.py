"""Running a command, and starting it again for as long as memory ends it and it gets further."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace

from guardtrain.checkpoint import files
from guardtrain.common.endings import SIGNALLED
from guardtrain.resume import records, refusals, source
from guardtrain.resume.claim import Claim, Heartbeat
from guardtrain.resume.ledger import FitReport
from guardtrain.resume.leftovers import remove_leftovers
from guardtrain.supervisor import judge
from guardtrain.supervisor.job_start import JobStart
from guardtrain.supervisor.judge import Attempt, Outcome
from guardtrain.supervisor.process_tree import ProcessTree
from guardtrain.supervisor.protocol import VARIABLE, Supervision, read_stages
from guardtrain.supervisor.summary import say, summary

# A shell gives these statuses for a command that it cannot start.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
# A file with one of these in the command counts as source. A .json or a .txt may as well hold the script's results.
_SOURCE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg")


class Restarter:
    """Runs the attempts of one job, and cleans up after the last."""

    def __init__(self, tree: ProcessTree, command: Sequence[str], supervision: Supervision, max_restarts: int) -> None:
        self._tree = tree
        self._command = command
        self._supervision = supervision
        self._max_restarts = max_restarts
        self._attempts: list[Attempt] = []
        self._start = JobStart(supervision, command)
        self._named_files = _source_files_in(command)

    def run(self) -> int:
        """Run the job, say how it has ended, and return the exit status."""
        heartbeat = Heartbeat(self._send_heartbeat)
        try:
            outcome = self._run_attempts()
        finally:
            heartbeat.stop()
            self._release_claims()
        is_over = self._is_over(outcome)
        can_resume = not is_over and self._start.lasting_obstacle() is None
        if is_over and self._attempts:
            self._remove_leftovers()
        self._start.close(self._fit_folders(), has_finished=is_over)
        if self._attempts:
            say(summary(outcome, self._attempts, self._supervision, can_resume=can_resume).text)
        else:
            say(outcome.headline)
        return outcome.status

    def _run_attempts(self) -> Outcome:
        """Run attempts until one is the last, and return how the job has ended."""
        if obstacle := self._start.obstacle():
            is_lasting = obstacle == self._start.lasting_obstacle()
            advice = refusals.THEN_USE_A_NEW_NAME if is_lasting else "Or start over, under another name"
            return Outcome(judge.CANNOT_RESUME, f"the job was refused: {obstacle}. {advice}.")
        while True:
            try:
                attempt = self._run_attempt()
            except OSError as error:
                return _not_started(self._command[0], error)
            outcome = self._judge(attempt)
            self._start.after_attempt()
            self._attempts.append(attempt)
            if not (outcome.is_memory and outcome.status == judge.CAN_RESUME):
                return outcome
            if last := self._why_no_restart(attempt, outcome):
                return last
            say(f"{outcome.headline}. Restart {len(self._attempts)} of at most {self._max_restarts}.")
            self._supervision = replace(self._supervision, attempt=len(self._attempts))

    def _is_over(self, outcome: Outcome) -> bool:
        """Tell whether no later run will resume the job, so that the ends of its fits need not be kept."""
        latest = {fit.name: fit for fit in self._fits()}
        have_all_finished = bool(latest) and all(fit.is_finished for fit in latest.values())
        was_cut_short = outcome.status > SIGNALLED or outcome.status in (judge.CAN_RESUME, judge.CANNOT_RESUME)
        may_come_again = was_cut_short and bool(self._supervision.name or self._supervision.slurm_job)
        return outcome.status == 0 or (have_all_finished and not may_come_again)

    def _run_attempt(self) -> Attempt:
        """Start the command once, and wait for it. Unless it has succeeded, end all that it has left running."""
        run = self._supervision
        run.folder.mkdir()
        variables = {"GUARDTRAIN": run.config or "1", VARIABLE: run.as_variable()}
        variables |= self._start.before_attempt(str(run.folder))
        pid, returncode = self._tree.run(self._command, os.environ | variables)
        if returncode == 0:
            # A shell or a launcher may end before its job does, which then has not told how it ended.
            self._tree.wait_while(self._is_a_stage_running)
        if returncode == 0 and not self._is_a_stage_running():
            attempt = self._read_attempt(pid, returncode)
            if self._judge(attempt).status == 0:
                return attempt
        self._tree.end_the_rest(is_saving=self._is_a_stage_running)
        return self._read_attempt(pid, returncode)  # The processes may have told more as they ended.

    def _read_attempt(self, pid: int, returncode: int) -> Attempt:
        run = self._supervision
        stages = read_stages(run.folder)
        guarded = [stage for stage in stages if stage.watched_in is None]
        watched = [stage for stage in stages if stage.watched_in is not None]
        fits = run.fits_of(run.attempt)
        return Attempt(pid, returncode, guarded, fits, signalled=self._tree.ended_by, watched=watched)

    def _judge(self, attempt: Attempt) -> Outcome:
        """Judge the latest attempt, by its reports and by the file journal. This changes nothing."""
        if refusal := self._start.refusal():
            return Outcome(judge.CANNOT_RESUME, f"the job was refused: {refusal}", is_refusal=True)
        outcome = judge.judge(attempt, self._attempts)
        is_restart = bool(self._attempts)
        is_refused = any(fit.refusal for fit in attempt.fits)
        has_ended_by_itself = outcome.status < SIGNALLED and not outcome.is_memory and not is_refused
        if is_restart and has_ended_by_itself and self._start.is_in_prelude():
            headline = f"the restarted script ended with status {attempt.status} before it was back in its fit"
            return Outcome(
                judge.CANNOT_RESUME,
                headline,
                "if the script exits when it finds its own earlier output, let it continue",
            )
        return outcome

    def _why_no_restart(self, attempt: Attempt, outcome: Outcome) -> Outcome | None:
        """Return how the job ends if something rules out a restart that the attempt itself would allow."""
        self._tree.take_waiting_signals()
        if self._tree.ended_by is not None:  # It came between two attempts.
            return judge.judge(replace(attempt, signalled=self._tree.ended_by), ())
        ending = str(judge.memory_ending(attempt))
        if edited := self._edited_files():
            reason = refusals.edited_source(edited).removesuffix(".")
            advice = "undo the edit. Or, if it is meant for this job, resume with the job's --name"
            return judge.not_started_again(ending, reason, advice)
        if obstacle := self._start.obstacle():
            reason, _, advice = obstacle.rpartition(". ")
            if obstacle == self._start.lasting_obstacle():
                advice += f". {refusals.THEN_START_OVER}"
            return judge.not_started_again(ending, reason, advice[0].lower() + advice[1:])
        if len(self._attempts) > self._max_restarts:
            reason = f"--max-restarts is {self._max_restarts}"
            return outcome._replace(headline=f"{outcome.headline}, and is not started again: {reason}")
        return None

    def _edited_files(self) -> list[str]:
        """List the job's source files that have changed since they were first read."""
        fits = self._fits()
        saved_by_the_job = {fit.config[0] for fit in fits if fit.config}
        named = {path: digest for path, digest in self._named_files.items() if path not in saved_by_the_job}
        edited = list(source.edited(named))
        for fit in fits:
            edited += source.edited(fit.source)
        return edited

    def _is_a_stage_running(self) -> bool:
        """Tell whether a guarded stage still runs. One that is only watched has nothing to save or to tell."""
        return any(stage.watched_in is None and stage.is_running for stage in read_stages(self._supervision.folder))

    def _fits(self) -> list[FitReport]:
        """List the fits of all attempts so far, the running one included."""
        run = self._supervision
        return [*run.earlier_fits(), *run.fits_of(run.attempt)]

    def _claims(self) -> list[Claim]:
        """List the claims that this run holds on the names of jobs."""
        claims = [Claim(folder, job, self._supervision.run) for folder, job in self._folders_and_jobs()]
        if self._start.claim is not None:
            claims.append(self._start.claim)
        return claims

    def _folders_and_jobs(self) -> set[tuple[str, str]]:
        return {(fit.folder, fit.job) for fit in self._fits() if fit.folder}

    def _fit_folders(self) -> set[str]:
        return {folder for folder, _ in self._folders_and_jobs()}

    def _send_heartbeat(self) -> None:
        for claim in self._claims():
            claim.renew()
        self._start.note_alive(self._fit_folders())

    def _release_claims(self) -> None:
        for claim in self._claims():
            with contextlib.suppress(Exception):  # A claim that stays holds nobody up for long.
                claim.release()

    def _remove_leftovers(self) -> None:
        """Remove what is left of the job's fits that did not finish, such as a failed trial."""
        folders = self._fit_folders()
        stages = [stage for attempt in self._attempts for stage in attempt.stages]
        left_by_the_script = {stage.fit for stage in self._attempts[-1].unfinished}
        try:
            for folder, job in self._folders_and_jobs():
                for record in records.records_in(folder):
                    if record.job == job and record.name not in left_by_the_script:
                        remove_leftovers(record, folders)
            for stage in stages:
                if stage.checkpoint and stage.fit is None:
                    files.remove(stage.checkpoint)
        except OSError as error:
            say(f"some of the guard's files could not be removed: {error}")


def _source_files_in(command: Sequence[str]) -> dict[str, str]:
    """Return a digest of each script or config file that the command names, by its absolute path."""
    digests = {}
    for word in command:
        if word.endswith(_SOURCE_SUFFIXES):
            path = os.path.abspath(word.rpartition("=")[2])  # as in --config=job.yaml
            if digest := source.file_digest(path):
                digests[path] = digest
    return digests


def _not_started(program: str, error: OSError) -> Outcome:
    status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    return Outcome(status, f"{program} cannot be started: {error.strerror}. Give a command such as: python train.py")
