"""Wrote the files in stored_0_2_0/, with 27ec0d5 first on the path. They are never written again by a later release.

The job runs on fsspec's memory file system, so that its files name no real folder.
"""

import contextlib
import json
from pathlib import Path
from unittest import mock

import fsspec
from torch.utils.data import DataLoader

from guardtrain import MemoryLimitReached
from tests.log.support import report
from tests.resume.position.jobs import Samples, start, tight_guard

STORED = Path(__file__).parent / "stored_0_2_0"
FOLDER = "memory://job/guard"
STEPS_DONE = 9  # in the second epoch of three


def shuffled_data():
    return DataLoader(Samples(12), batch_size=2, shuffle=True)


def main():
    with mock.patch("socket.gethostname", return_value="example"), contextlib.suppress(MemoryLimitReached):
        start(shuffled_data, tight_guard(resume=True, dirpath=FOLDER), stops=[STEPS_DONE - 1])
    STORED.mkdir(exist_ok=True)
    system = fsspec.filesystem("memory")
    for path in system.find(FOLDER):
        name = "events.out.tfevents.0.example" if "tfevents" in path else Path(path).name
        (STORED / name).write_bytes(system.cat_file(path))
    told = json.loads(report(FOLDER, "--json")[1])
    (STORED / "report.json").write_text(json.dumps(told, indent=1) + "\n")


if __name__ == "__main__":
    main()
