"""A leak stays behind, and whatever reads it afterwards ends the job."""

import copy
import json
import os
import pickle
from collections import deque

import numpy as np
import pytest
import torch

from tests.resume.state.support import PATH, Box, Program, carried_over, refused
from tests.training import MIB, block

ROOM = 60 * MIB


def leak(root):
    root.kept.extend(block(0.5) for _ in range(100))


def after_a_leak():
    return carried_over(lambda: Box(kept=[]), leak, room=ROOM)[1]


def test_it_keeps_its_length_and_its_newest_members_and_can_be_added_to():
    restored = after_a_leak()
    restored.kept.append(1)
    assert os.path.getsize(PATH) < 2 * MIB
    assert len(restored.kept) == 101
    assert torch.equal(restored.kept[-2], block(0.5))


READS = {
    "stack": torch.stack,
    "sum": sum,
    "max": max,
    "numpy": np.array,
    "a filter": lambda kept: [member for member in kept if isinstance(member, torch.Tensor)],
    "a truth test": lambda kept: list(filter(None, kept)),
    "a search": lambda kept: None in kept,
    "an attribute": lambda kept: getattr(kept[0], "shape", None),
    "text": str,
    "json": json.dumps,
    "pickle": pickle.dumps,
    "a copy": copy.deepcopy,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READS)
def test_any_read_is_refused_and_names_it(name):
    restored = after_a_leak()
    with refused(r"root\.kept is read, but 50 MiB of it was not restored"):
        READS[name](restored.kept)


@pytest.mark.parametrize("key", [str, int])
@pytest.mark.parametrize("is_made_in_the_fit", [False, True])
def test_a_dict_keeps_its_keys(key, is_made_in_the_fit):
    def change(root):
        root.kept = {} if is_made_in_the_fit else root.kept
        root.kept.update({key(step): block(0.5) for step in range(100)})
        root.alias = root.kept

    changed, restored = carried_over(lambda: Box(kept=None if is_made_in_the_fit else {}), change, room=ROOM)
    assert list(restored.kept) == list(changed.kept)
    assert restored.alias is restored.kept
    with refused(r"root\.kept is read"):
        restored.kept[key(0)] + 1


def test_it_stays_behind_through_a_second_restart():
    first = Program(Box(kept=[]))
    leak(first.root)
    first.save(ROOM)
    second = Program(Box(kept=[]))
    second.restore().kept.append(1)
    second.save(ROOM)
    kept = Program(Box(kept=[])).restore().kept
    assert kept[-1] == 1
    with refused(r"root\.kept is read"):
        kept[0].sum()


def is_whole(first):
    first.save(ROOM, batches=500)
    kept = Program(Box(kept=copy.copy(EMPTY[type(first.root.kept)]))).restore().kept
    return torch.equal(torch.cat(list(kept)), torch.cat(list(first.root.kept)))


EMPTY = {list: [], deque: deque(maxlen=200)}


def test_a_bounded_buffer_is_no_leak():
    first = Program(Box(kept=deque(maxlen=200)))
    leak(first.root)
    assert is_whole(first)


def test_a_list_that_has_stopped_growing_is_no_leak():
    first = Program(Box(kept=[]))
    leak(first.root)
    first.look(batches=100)
    assert is_whole(first)


def test_a_list_that_has_been_cleared_before_is_no_leak():
    first = Program(Box(kept=[]))
    first.root.kept.extend(range(300))
    first.look(batches=300)
    first.root.kept.clear()
    leak(first.root)
    assert is_whole(first)


def test_a_growing_list_that_fits_well_is_restored():
    first = Program(Box(kept=[]))
    first.root.kept.extend(block(0.25) for _ in range(100))
    assert is_whole(first)
