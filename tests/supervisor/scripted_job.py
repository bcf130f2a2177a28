"""Stands in for a guarded script, without torch. Its arguments say how each attempt ends: ENDING[:TRAIT]...."""

import os
import signal
import sys

from guardtrain.resume.ledger import SharedLedger
from guardtrain.supervisor.protocol import StageReporter, supervision

run = supervision()
ending, *traits = sys.argv[1:][min(run.attempt, len(sys.argv) - 2)].split(":")
first_step = 5 * run.attempt
SharedLedger(run.ledger_path(run.attempt)).tell(
    "fit",
    job=run.name or run.run,
    folder=os.getcwd(),
    first_step=first_step,
    saved_step=first_step + 5 if "saved" in traits else 0,
    is_finished=ending == "finished",
)
reporter = StageReporter(run.folder, stage="fit", fit="fit", first_step=first_step)
reporter.note_step(first_step + 5, is_growing="growing" in traits)
print("attempt", flush=True)
if "edits" in traits:
    with open("job.yaml", "a") as config:
        config.write("lr: 2\n")
if ending.startswith("SIG"):
    os.kill(os.getpid(), signal.Signals[ending])
reporter.tell(ending=ending, signal=signal.SIGTERM if ending == "signal" else None)
if "waits" in traits:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python misses one that comes just before it starts to read
    print("waiting", flush=True)
    sys.stdin.read()
sys.exit(0 if "hidden" in traits else {"finished": 0, "error": 3}.get(ending, 1))
