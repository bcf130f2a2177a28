"""What 27ec0d5 stored still opens."""

import json
import re

import pytest
import torch

from guardtrain import MemoryGuard, latest_checkpoint
from tests.log.support import report_json
from tests.released.support import files_put_back, put_back
from tests.released.write_stored_0_2_0 import FOLDER, STEPS_DONE, STORED, shuffled_data
from tests.resume.position.jobs import start
from tests.training import assert_same_weights

pytestmark = [pytest.mark.usefixtures("as_the_first_fit"), pytest.mark.filterwarnings("ignore:You're resuming")]
REST_OF_EPOCH = [[0, 11], [7, 8], [10, 4]]  # what the stored job had yet to train on in its epoch


@pytest.fixture(autouse=True)
def stored_job():
    with files_put_back(STORED, FOLDER) as system:
        yield system


def samples_of(model):
    """The numbers of the samples in each step."""
    steps = [row for row in model.trail if isinstance(row[0], int)]
    return [[sample[0] for sample in batch] for _, _, batch in steps]


def is_the_stored_run(whole):
    """Dropout draws other numbers in torch 2.6, so a run on it shuffles its second epoch otherwise."""
    is_same = samples_of(whole)[STEPS_DONE:][: len(REST_OF_EPOCH)] == REST_OF_EPOCH
    assert is_same or torch.__version__ < (2, 13)  # that torch has written the files
    return is_same


def assert_carries_on(resumed, whole):
    samples, expected = samples_of(resumed), samples_of(whole)[STEPS_DONE:]
    assert samples[: len(REST_OF_EPOCH)] == REST_OF_EPOCH
    assert len(samples) == len(expected)
    if is_the_stored_run(whole):
        assert samples == expected


def test_a_checkpoint_that_is_given_resumes_at_its_sample():
    resumed = start(shuffled_data, MemoryGuard(dirpath=FOLDER), ckpt_path=latest_checkpoint(FOLDER))
    assert_carries_on(resumed, start(shuffled_data))


@pytest.mark.slow
def test_a_record_is_resumed_under_its_name_and_by_no_other_job(stored_job, capsys):
    whole = start(shuffled_data)
    assert samples_of(start(shuffled_data, MemoryGuard(resume=True, dirpath=FOLDER))) == samples_of(whole)
    name = re.search(r"use resume='(\w+)'", capsys.readouterr().err)[1]
    resumed = start(shuffled_data, MemoryGuard(resume=name, dirpath=FOLDER))
    assert_carries_on(resumed, whole)
    assert not stored_job.glob(f"{FOLDER}/guard-*")
    put_back(STORED, FOLDER)
    given = start(shuffled_data, MemoryGuard(dirpath=FOLDER), ckpt_path=latest_checkpoint(FOLDER))
    assert_same_weights(resumed, given)
    if is_the_stored_run(whole):
        # The stored steps ran on another processor, which may have rounded otherwise.
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=1e-6)


def test_a_log_gives_the_report_that_it_gave():
    assert report_json(FOLDER) == json.loads((STORED / "report.json").read_text()) | {
        "forecast": None,
        "passes_check": False,
    }
