"""What ed2cd36 stored still opens, and what was written against it still runs."""

import json
import re
from unittest.mock import ANY

import pytest
import torch

from guardtrain import MemoryGuard, MemoryLimitReached, latest_checkpoint
from guardtrain.common.sizes import MIB
from guardtrain.compiling import fallback
from tests.log.support import report, report_json
from tests.released import program
from tests.released.support import files_put_back
from tests.released.write_stored import JOB, LADDER, STORED
from tests.training import Model, fit, kinds, make_trainer

pytestmark = [pytest.mark.usefixtures("as_the_first_fit"), pytest.mark.filterwarnings("ignore:Be aware that when")]
(CHECKPOINT,) = STORED.glob("*.ckpt")
FOLDER = f"{JOB}/guard"


@pytest.fixture(autouse=True)
def stored_job():
    with files_put_back(STORED, FOLDER) as system:
        yield system


@pytest.mark.long
def test_a_program_that_uses_every_public_name_runs():
    program.main()


@pytest.mark.slow
@pytest.mark.parametrize("is_same_torch", [True, False])
def test_a_checkpoint_resumes_with_its_job_and_on_its_rung(is_same_torch, monkeypatch):
    stored = torch.load(CHECKPOINT, weights_only=True)
    state, model, guard = stored["callbacks"]["MemoryGuard"], Model(), MemoryGuard(**LADDER, dirpath=FOLDER)
    versions = {"torch": state["verdict"]["torch"] if is_same_torch else "another", "triton": None}
    usual = fallback.fingerprint
    monkeypatch.setattr(fallback, "fingerprint", lambda rungs: usual(rungs) | versions)
    fit(model, guard, steps=stored["global_step"] + 2, epoch=20, ckpt_path=latest_checkpoint(FOLDER))
    assert model.batches_run == 2
    if is_same_torch:
        assert "starting on 'eager', where this job fell back to before" in guard.events[0].message
        assert (guard.rung, kinds(guard), guard.state_dict()) == ("eager", ["notice"], state | {"attempt": ANY})
    else:
        assert "checkpoint records is not applied, since torch changed" in guard.events[0].message
    assert [part["resumed"] for part in report_json(FOLDER)["parts"]] == [False, True]


@pytest.mark.slow
def test_a_resumed_job_goes_on_pruning_its_checkpoints(stored_job):
    for is_kept in (True, False):
        with pytest.raises(MemoryLimitReached):
            guard = MemoryGuard(host_limit="2MiB", dirpath=FOLDER)
            fit(Model(), guard, steps=1000, epoch=20, ckpt_path=latest_checkpoint(FOLDER))
        assert stored_job.exists(f"{FOLDER}/{CHECKPOINT.name}") == is_kept


def test_a_job_pointer_leads_to_the_users_newer_checkpoint():
    assert latest_checkpoint(FOLDER).endswith(CHECKPOINT.name)
    fit(Model(), steps=305, epoch=20, ckpt_path=CHECKPOINT).save_checkpoint(f"{JOB}/own/newer.ckpt")
    assert latest_checkpoint(FOLDER).endswith("own/newer.ckpt")


def test_a_log_gives_the_report_that_it_gave():
    def without_local_time(text):
        return re.sub(r"until [\d: -]+", "", text)

    def with_later_keys(table):
        return {**table, "path": None} if "location" in table else table

    status, text = report(FOLDER, "--check")
    without_forecasts = re.sub(r" +Outlook: .*\n", "", (STORED / "report.txt").read_text())  # the job is over
    assert (status, without_local_time(text)) == (1, without_local_time(without_forecasts))
    stored = json.loads((STORED / "report.json").read_text(), object_hook=with_later_keys)
    assert report_json(FOLDER) == {**stored, "alive": False, "phase": None, "forecast": None, "passes_check": False}


def test_a_config_file_gives_its_options(monkeypatch):
    monkeypatch.setenv("GUARDTRAIN", str(STORED / "guard.yaml"))
    options = make_trainer().callbacks[0]._options
    assert [rung.signature for rung in options.rungs] == ["aot_eager [('dynamic', True)]", "eager"]
    sizes = [size.of(1000) for size in (options.max_growth, options.host_limit, options.device_limit)]
    assert sizes == [512 * MIB, 900, 70e9]
    assert (options.stops, options.ignore, options.dirpath) == (False, ("model.replay*",), FOLDER)
