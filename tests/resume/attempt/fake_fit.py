"""Makes the calls that a fit makes, without torch."""

import json
import os
import signal
import sys
from pathlib import Path

from guardtrain.resume import records
from guardtrain.resume.attempt import current
from guardtrain.resume.ledger import SharedLedger
from guardtrain.resume.records import FitRecord, Sealed
from guardtrain.supervisor.protocol import StageReporter, supervision

RUN = supervision()
ATTEMPT = RUN.attempt


def fit(step=lambda at: None, *, steps=6, stops=(2, 4), kills=(), number=0, folder="guardtrain"):
    """Train, from the checkpoint if there is one.

    Args:
        stops: After how many steps it saves and stops.
        kills: After how many steps it saves, runs one more step, and is killed.
    """
    name = f"{number:08x}"
    folder = os.path.abspath(RUN.dirpath or folder)
    checkpoint = Path(folder, f"guard-step=00000000-{name}.ckpt")
    job = RUN.name or RUN.run
    ledger = SharedLedger(RUN.ledger_path(ATTEMPT))

    def save(done):
        checkpoint.write_text(json.dumps([done, current.files_state(is_guards_save=True), current.entropy_state()]))
        records.write(folder, FitRecord(name, job, bool(RUN.name), checkpoints=(Sealed(str(checkpoint), done),)))
        ledger.tell(name, saved_step=done)

    current.before_choosing()
    os.makedirs(folder, exist_ok=True)
    first, files, entropy = json.loads(checkpoint.read_text()) if checkpoint.exists() else (0, None, None)
    ledger.tell(name, job=job, folder=folder, first_step=first)
    reporter = StageReporter(RUN.folder, stage="fit", fit=name, first_step=first)
    if files is not None:
        current.put_back_files(files, is_finished_fit=first == steps)
        current.set_entropy_state(entropy)
    current.begin_training()
    for at in range(first, steps):
        step(at)
        reporter.note_step(at + 1, is_growing=True)
        if at + 1 in (*stops, *kills, steps):
            save(at + 1)
        if at + 1 in kills:
            step(at + 1)
            os.kill(os.getpid(), signal.SIGKILL)
        if at + 1 in stops:
            reporter.tell(ending="stop")
            current.end_training()
            sys.exit(1)
    current.end_training()
    reporter.tell(ending="finished")
    ledger.tell(name, is_finished=True, is_restorable=True)
