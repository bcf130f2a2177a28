"""Wrote the files in stored/, with ed2cd36 first on the path. They are never written again by a later release.

The job runs on fsspec's memory file system, so that its files name no real folder.
"""

import json
from pathlib import Path

import fsspec
from lightning.pytorch.callbacks import ModelCheckpoint

from guardtrain import AutoCompile, MemoryGuard, MemoryLimitReached
from tests.log.support import report
from tests.training import MIB, Model, fit, keep_a_block, used_now

STORED = Path(__file__).parent / "stored"
JOB = "memory://job"
CONFIG = """\
# Every option that a config file of 0.1.0 takes.
compile: {backend: aot_eager, dynamic: true}
fallback: [eager]
max_growth: 512MiB
host_limit: 90%
device_limit: 70GB
on_limit: warn
ignore: ["model.replay*"]
dirpath: memory://job/guard
"""


def unsupported(graph, inputs):
    raise NotImplementedError("this backend knows no such operator")


LADDER = {"compile": {"backend": unsupported}, "fallback": ["eager"]}


def leak_twice(model, output):
    """The first leak levels off and is withdrawn. The second reaches the limit."""
    if model.global_step < 70:
        keep_a_block(model, output)
    elif model.global_step > 200:
        vars(model).setdefault("rows", []).append(bytearray(b"x" * MIB))


def main():
    fit(Model(), AutoCompile(**LADDER), steps=2)  # loads what the first step would
    guard = MemoryGuard(**LADDER, max_growth="12MiB", host_limit=used_now() + 160 * MIB, dirpath=f"{JOB}/guard")
    saver = ModelCheckpoint(f"{JOB}/own", every_n_train_steps=100)
    try:
        fit(Model(leak_twice), guard, saver, steps=1000, epoch=20, enable_checkpointing=True)
    except MemoryLimitReached as stop:
        print(stop)
    system = fsspec.filesystem("memory")
    for path in system.find("/job/guard"):
        name = "events.out.tfevents.0.example" if "tfevents" in path else Path(path).name
        (STORED / name).write_bytes(system.cat_file(path))
    told = json.loads(report(f"{JOB}/guard", "--json")[1])
    (STORED / "report.json").write_text(json.dumps(told, indent=1) + "\n")
    (STORED / "report.txt").write_text(report(f"{JOB}/guard")[1])
    (STORED / "guard.yaml").write_text(CONFIG)


if __name__ == "__main__":
    main()
