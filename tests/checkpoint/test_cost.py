"""The room that a node keeps for a save. The device, the cgroup and the node's other ranks are simulated."""

import contextlib
import math

import pytest
import torch

from guardtrain import MemoryGuard
from guardtrain.checkpoint.backend import CheckpointBackend, CheckpointWriter
from guardtrain.diagnosis import program
from guardtrain.diagnosis.census import tensors
from guardtrain.diagnosis.program import Program
from guardtrain.engine.session import Session
from guardtrain.engine.training_loop import Due, TrainingLoop
from guardtrain.events import Results
from guardtrain.policy.observations import Schedule
from guardtrain.sensing.cgroups import CgroupLimit
from tests.sensing.fake_cgroup import mount, write_v2
from tests.training import MIB, block

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("as_the_first_fit")
@pytest.mark.parametrize(("is_sharded", "shares"), [(True, 8), (False, 1)])
def test_the_stop_leaves_room_for_the_shards_of_all_of_a_nodes_ranks(is_sharded, shares, tmp_path, monkeypatch):
    mount(tmp_path, monkeypatch, "0::/\n", [("/", tmp_path / "v2", "cgroup2 cgroup2 rw")])
    write_v2(tmp_path / "v2", 1600 * MIB, 0)
    for module in (program, tensors):  # a SIMULATED device, whose tensors are untouched ones of this size
        monkeypatch.setattr(module, "is_on_device", lambda tensor: tensor.nbytes == 6 * MIB)
    model = torch.nn.Module()
    model.kept = []
    monkeypatch.setattr(CgroupLimit, "room", lambda limit, used: (1600 - 8 * len(model.kept)) * MIB)
    for part in range(10):
        model.register_buffer(f"shard{part}", torch.empty(6 * MIB, dtype=torch.uint8))
    writer = CheckpointWriter(print, None, lambda error: None, is_sharded=is_sharded)
    run = TrainingLoop(
        Program(model),
        "fit",
        0,
        lambda: Schedule(9999, math.inf),
        CheckpointBackend("saved", writer),
        lambda: None,
        local_ranks=8,
    )
    with contextlib.closing(Session(run, MemoryGuard(max_growth="12MiB")._options, Results())) as session:
        session.start()
        for step in range(200):
            model.kept.append(block(1))
            if Due.STOP in session.end_step(step):
                break
    assert shares * 60 < 1600 - 8 * len(model.kept) < 1.4 * shares * 66 + 60
