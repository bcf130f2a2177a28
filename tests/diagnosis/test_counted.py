"""Descriptors and threads."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.training import Model, diagnose, line_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_the_first_fit", "usual_file_limit")]


@pytest.mark.traced
def test_files_that_are_kept_open():
    def opens(model, output):
        model.kept.append(open(os.devnull, "rb", buffering=0))  # noqa: SIM115

    guard = diagnose(model := Model(opens), steps=400)
    for file in model.kept:
        file.close()
    assert (guard.diagnoses[0].holder, guard.diagnoses[0].location) == ("model.kept (FileIO)", line_of(opens))
    assert "open files" in guard.events[-1].message


@pytest.mark.traced
def test_a_descriptor_that_no_object_has_gets_the_line_that_opened_it():
    def opens(model, output):
        os.close(os.open(os.devnull, os.O_RDONLY))
        model.kept.append(os.open(os.devnull, os.O_RDONLY))

    top = diagnose(model := Model(opens), steps=400).diagnoses[0]
    for descriptor in model.kept:
        os.close(descriptor)
    assert (top.holder, top.location) == (None, line_of(opens, 2))


@pytest.mark.traced
def test_threads_get_their_holder(clock):
    def starts(model, output):
        model.kept.append(ThreadPoolExecutor(1))
        model.kept[-1].submit(int).result()
        clock.spend(1)

    guard = diagnose(model := Model(starts), steps=250)
    for executor in model.kept:
        executor.shutdown()
    (card,) = (each for each in guard.events if each.kind == "leak" and "number of threads" in each.message)
    assert (card.diagnosis.holder, card.diagnosis.location) == ("model.kept (ThreadPoolExecutor)", line_of(starts))


def test_threads_that_end_are_no_growth(clock):
    def starts(model, output):
        (thread := threading.Thread(target=int)).start()
        thread.join()
        clock.spend(1)

    assert diagnose(starts, steps=250).events == []
