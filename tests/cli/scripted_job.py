"""Stands in for a guarded script, without torch. Its arguments say how each attempt ends: ENDING[:TRAIT]...."""

import os
import signal
import sys
from pathlib import Path

from guardtrain.supervisor.protocol import StageReporter, supervision

folder = supervision().folder
ending, *traits = sys.argv[1:][min(int(Path(folder).name), len(sys.argv) - 2)].split(":")
reporter = StageReporter(folder, stage="fit", checkpoint="saved.ckpt" if "saved" in traits else None)
reporter.note_step(5, is_growing="growing" in traits)
print("attempt", flush=True)
if ending.startswith("SIG"):
    os.kill(os.getpid(), signal.Signals[ending])
reporter.tell(ending=ending)
if "waits" in traits:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python misses one that comes just before it starts to read
    print("waiting", flush=True)
    sys.stdin.read()
sys.exit(0 if "hidden" in traits else {"finished": 0, "error": 3}.get(ending, 1))
