"""Running a command, and starting it again for as long as memory ends it and it gets further."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace

import psutil

from guardtrain.checkpoint import files
from guardtrain.common.endings import SIGNALLED
from guardtrain.resume import records, source, words
from guardtrain.resume.claim import Claim, Heartbeat
from guardtrain.resume.ledger import FitReport
from guardtrain.resume.leftovers import remove_leftovers
from guardtrain.supervisor import judge
from guardtrain.supervisor.judge import Attempt, Outcome
from guardtrain.supervisor.process_tree import ProcessTree
from guardtrain.supervisor.protocol import VARIABLE, Supervision, read_stages
from guardtrain.supervisor.same_start import SameStart
from guardtrain.supervisor.summary import say, summary

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
# Not .json or .txt, in which a script may as well keep its results.
_SOURCE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg")


class Restarter:
    """Carries one job to its end."""

    def __init__(self, tree: ProcessTree, command: Sequence[str], supervision: Supervision, max_restarts: int) -> None:
        self._tree = tree
        self._command = command
        self._supervision = supervision
        self._max_restarts = max_restarts
        self._attempts: list[Attempt] = []
        self._start = SameStart(supervision, command)
        named = (os.path.abspath(word.rpartition("=")[2]) for word in command if word.endswith(_SOURCE_SUFFIXES))
        self._named_files = {path: digest for path in named if (digest := source.file_digest(path))}

    def run(self) -> int:
        """Return the job's exit status."""
        heartbeat = Heartbeat(self._show_life)
        try:
            outcome = self._run_attempts()
        finally:
            heartbeat.stop()
            self._release_claims()
        can_resume = self._start.lasting_obstacle() is None
        is_over = self._is_over(outcome)
        if is_over and self._attempts:
            self._remove_leftovers()
        self._start.close(self._fit_folders(), has_finished=is_over)
        say(summary(outcome, self._attempts, can_resume=can_resume).text if self._attempts else outcome.headline)
        return outcome.status

    def _run_attempts(self) -> Outcome:
        if obstacle := self._start.obstacle():
            return Outcome(judge.CANNOT_GO_ON, f"the job was refused: {obstacle}. Or start anew, under another name.")
        while True:
            try:
                attempt = self._attempt()
            except OSError as error:
                status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
                reason = f"{self._command[0]} cannot be started: {error.strerror}"
                return Outcome(status, f"{reason}. Give a command such as: python train.py")
            outcome = self._judge(attempt)
            self._attempts.append(attempt)
            if outcome.status == 0:
                return outcome
            self._tree.end_the_rest(is_saving=self._is_a_stage_running)
            if not (outcome.is_memory and outcome.status == judge.CAN_GO_ON):
                return outcome
            if last := self._why_no_restart(attempt, outcome):
                return last
            say(f"{outcome.headline}. Restart {len(self._attempts)} of at most {self._max_restarts}.")
            self._supervision = replace(self._supervision, attempt=len(self._attempts))

    def _is_over(self, outcome: Outcome) -> bool:
        """Tell whether no later run will carry the job on, so that the ends of its fits need not be kept."""
        latest = {fit.name: fit for fit in self._fits()}
        have_all_finished = bool(latest) and all(fit.is_finished for fit in latest.values())
        was_cut_short = outcome.status > SIGNALLED or outcome.status in (judge.CAN_GO_ON, judge.CANNOT_GO_ON)
        may_come_again = was_cut_short and bool(self._supervision.name or self._supervision.slurm_job)
        return outcome.status == 0 or (have_all_finished and not may_come_again)

    def _attempt(self) -> Attempt:
        own = self._supervision
        own.folder.mkdir()
        switches = {"GUARDTRAIN": own.config or "1", VARIABLE: own.as_variable()}
        switches |= self._start.before_attempt(str(own.folder))
        pid, returncode = self._tree.run(self._command, os.environ | switches)
        # A shell or a launcher may end before its job does, which then has not told how it ended.
        if returncode == 0:
            self._tree.wait_while(self._is_a_stage_running)
        if returncode != 0 or self._is_a_stage_running():
            self._tree.end_the_rest(is_saving=self._is_a_stage_running)
        return Attempt(pid, returncode, read_stages(own.folder), own.fits_of(own.attempt), self._tree.ended_by)

    def _judge(self, attempt: Attempt) -> Outcome:
        """Judge an attempt, once the files are back if it has ended in its prelude."""
        outcome = judge.judge(attempt, self._attempts)
        if refusal := self._start.after_attempt():
            return Outcome(judge.CANNOT_GO_ON, f"the job was refused: {refusal}")
        is_the_scripts_own = outcome.status < SIGNALLED and not outcome.is_memory
        is_refused = any(fit.refusal for fit in attempt.fits)
        if self._attempts and is_the_scripts_own and not is_refused and not self._start.has_replay_ended:
            headline = f"the restarted script ended with status {attempt.status} before it was back in its fit"
            return Outcome(judge.CANNOT_GO_ON, headline, "if it stops at finding its own earlier output, let it go on")
        return outcome

    def _why_no_restart(self, attempt: Attempt, outcome: Outcome) -> Outcome | None:
        if self._tree.ended_by is not None:  # it came between two attempts
            return judge.judge(replace(attempt, signalled=self._tree.ended_by), ())
        if edited := self._edited_files():
            reason = words.edited_source(edited).removesuffix(".")
            advice = "undo the edit. Or, if it is meant for this job, carry on under the job's name"
            return judge.not_started_again(str(judge.memory_ending(attempt)), reason, advice)
        if obstacle := self._start.obstacle():
            reason, _, advice = obstacle.rpartition(". ")
            return judge.not_started_again(str(judge.memory_ending(attempt)), reason, advice[0].lower() + advice[1:])
        if len(self._attempts) > self._max_restarts:
            reason = f"--max-restarts is {self._max_restarts}"
            return outcome._replace(headline=f"{outcome.headline}, and is not started again: {reason}")
        return None

    def _edited_files(self) -> list[str]:
        fits = self._fits()
        saved_by_the_job = {fit.config[0] for fit in fits if fit.config}
        named = {path: digest for path, digest in self._named_files.items() if path not in saved_by_the_job}
        return [path for digests in (named, *(fit.source for fit in fits)) for path in source.edited(digests)]

    def _is_a_stage_running(self) -> bool:
        stages = read_stages(self._supervision.folder)
        return any(stage.ending is None and _is_running(stage.pid) for stage in stages)

    def _fits(self) -> list[FitReport]:
        own = self._supervision
        return [*own.earlier_fits(), *own.fits_of(own.attempt)]

    def _claims(self) -> list[Claim]:
        places = {(fit.folder, fit.job) for fit in self._fits() if fit.folder}
        claims = [Claim(folder, job, self._supervision.run) for folder, job in places]
        return [*claims, self._start.claim] if self._start.claim else claims

    def _fit_folders(self) -> set[str]:
        return {fit.folder for fit in self._fits() if fit.folder}

    def _show_life(self) -> None:
        for claim in self._claims():
            claim.renew()
        self._start.note_alive(self._fit_folders())

    def _release_claims(self) -> None:
        for claim in self._claims():
            with contextlib.suppress(Exception):  # a claim that stays holds nobody up for long
                claim.release()

    def _remove_leftovers(self) -> None:
        """Remove what is left of the job's fits that did not finish, such as a failed trial."""
        fits = [fit for fit in self._fits() if fit.folder]
        folders = {fit.folder for fit in fits}
        left_by_the_script = {stage.fit for stage in self._attempts[-1].unfinished}
        try:
            for folder, job in {(fit.folder, fit.job) for fit in fits}:
                for record in records.records_in(folder):
                    if record.job == job and record.name not in left_by_the_script:
                        remove_leftovers(record, folders)
            for stage in (stage for attempt in self._attempts for stage in attempt.stages):
                if stage.checkpoint and stage.fit is None:
                    files.remove(stage.checkpoint)
        except OSError as error:
            say(f"some of the guard's files could not be removed: {error}")


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
