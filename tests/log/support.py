"""Logs written through RunLog, TensorBoard's own view of them, and the report on them."""

import contextlib
import io
import json
from dataclasses import asdict, replace

from guardtrain.cli import main
from guardtrain.common.cards import Card
from guardtrain.common.liveness import ProcessIdentity
from guardtrain.engine import text_tab
from guardtrain.events import Diagnosis
from guardtrain.log.format.logged_event import LoggedEvent
from guardtrain.log.write.run_log import RunLog
from guardtrain.report.runs import find_runs
from tests.training import block, load_log

USED, LIMIT = "memory/host/used_mib", "memory/host/limit_mib"
HERE = ProcessIdentity.this_process(pulses=True)
GONE = replace(HERE, started=HERE.started - 100)  # an earlier process with this id
HOSTILE = 'cache["<script>|*x*"]'


def keep_under_a_hostile_key(model, output):
    vars(model).setdefault("cache", {}).setdefault("<script>|*x*", []).append(block(1))


def diagnosis(holder="model.kept", *, steps_left=500, device="cpu"):
    return Diagnosis("retained_tensors", device, holder, "train.py:41 in step", 2.0**19, steps_left, "clear it")


def logged(kind, step, card, diagnosis=None, *, rank=0, verdict=None):
    device = diagnosis and diagnosis.device
    return LoggedEvent(kind, step, rank, card.text, diagnosis, card=card, verdict=verdict, device=device)


def leak(step=50, holder="model.kept", *, rank=0, device="cpu"):
    rows = [("Cause", "tensors are kept"), ("Held by", holder), ("Made at", "train.py:41 in __init__")]
    card = Card.of("host memory is leaking 0.50 MiB a step.", rows)
    return logged("leak", step, card, diagnosis(holder, device=device), rank=rank, verdict="leak")


def withdrawal(step=80, holder="model.kept", *, rank=0):
    card = Card(f"host memory has levelled off, so the leak warning about {holder} is withdrawn.")
    return logged("notice", step, card, diagnosis(holder, steps_left=None), rank=rank, verdict="withdrawn")


def start_log(folder, step=0, *, author=HERE, **start):
    """A log that has its start record, and is still open."""
    log = RunLog(str(folder))
    log.add_record(step, "start", **{"job": "a", "stage": "fit", "author": asdict(author), **start})
    return log


def write_run(folder, *events, job="a", steps=range(100), ended="finished", prefix="", dense=None, **start):
    """A log as the guard writes it, in which `used` is 100 plus the step."""
    log = RunLog(str(folder), prefix)
    log.add_record(steps[0], "start", **{"job": job, "stage": "fit", "resumed": False, "author": asdict(HERE), **start})
    for step in steps:
        log.add_step(step, dense(step) if dense else {USED: 100.0 + step}, lambda: {LIMIT: 8192.0})
        for event in events:
            if event.step == step:
                text_tab.add_event(log, event)
                if event.kind == "leak":
                    log.add_record(step, "diagnoses", diagnoses=[asdict(event.diagnosis)])
    if ended:
        log.add_record(steps[-1], "end", ended=ended, error="KeyError" if ended == "crashed" else None)
        text_tab.add_summary(log, steps[-1])
    log.close()


def texts(folder, tag):
    return [each.tensor_proto.string_val[0].decode() for each in load_log(folder).Tensors(tag)]


def report(*arguments):
    """The exit status of `guardtrain report`, and what it printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        status = main(["report", *map(str, arguments)])
    return status, printed.getvalue()


def read_summary(path):
    return find_runs(str(path)).newest()


def report_json(path, *arguments):
    status, printed = report(path, "--json", *arguments)
    assert status == 0, printed
    return json.loads(printed)
