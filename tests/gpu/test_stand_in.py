"""The stand-in card's own controls and models, on which other tests rely."""

import ctypes
import os

import pytest
import torch
from torch import nn

from tests.processes import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not os.environ.get("STAND_IN_CARD"), reason="needs the stand-in")]

DEVICE_ALLOCATION_FAILED = 4004
PRELUDE = """
import ctypes, os, pytest, torch
MIB = 2**20
card = ctypes.CDLL("libcuda.so.1")
size = lambda mib: ctypes.c_size_t(mib * MIB)
block = lambda mib: torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
free = lambda index=0: torch.cuda.mem_get_info(index)[0] / MIB
"""


def on_a_new_card(program, **environment):
    """Runs a program that makes its own assertions. The context takes 520 MiB, which leaves 1000."""
    run_python("-c", PRELUDE + program, env={"CARD_MIB": "1520", **environment})


SIZE_AND_OTHERS = """
import pynvml
card.card_set_size(size(6520))
card.card_set_others(size(5000))
assert not torch._C._cuda_hasPrimaryContext(0)
properties = torch.cuda.get_device_properties(0)
assert (properties.total_memory, properties.is_integrated) == (6520 * MIB, False)
assert (free(0), free(1)) == (1000, 6000)
kept = block(600)
pytest.raises(torch.OutOfMemoryError, block, 600)

pynvml.nvmlInit()
listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}"))
assert {each.pid == os.getpid(): each.usedGpuMemory / MIB for each in listed} == {True: 1120, False: 5000}
card.card_set_others(size(9000))
assert free() == 0
"""


def test_another_process_takes_room_from_one_card_of_the_chosen_size():
    on_a_new_card(SIZE_AND_OTHERS, CARDS="2")


FILE_CACHE = """
assert torch.cuda.get_device_properties(0).is_integrated
card.card_set_file_cache(size(700))
assert free() == 300
kept = block(900)
assert free() == 64
"""


def test_the_file_cache_looks_taken_but_gives_way():
    on_a_new_card(FILE_CACHE, CARD_IS_INTEGRATED="1")


POOL = """
def statistics():
    found = torch.cuda.memory_stats()
    kinds, moments = ("allocated", "reserved"), ("current", "peak")
    return [found[f"{kind}_bytes.all.{moment}"] / MIB for kind in kinds for moment in moments]

kept, passing = block(10), block(600)
pytest.raises(torch.OutOfMemoryError, block, 600)
del passing
assert (statistics(), free()) == ([10, 610, 640, 640], 360)
block(600)
torch.cuda.empty_cache()
assert (statistics(), free()) == ([10, 610, 32, 640], 968)
torch.cuda.reset_peak_memory_stats()
assert statistics() == [10, 10, 32, 32]
"""


def test_the_asynchronous_pool_counts_fills_and_is_trimmed():
    on_a_new_card(POOL, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")


ONE_RANK = """
torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
gathered = [torch.empty(3, dtype=torch.int64, device="cuda")]
torch.distributed.all_gather(gathered, torch.arange(3).cuda())
assert gathered[0].tolist() == [0, 1, 2]
torch.distributed.destroy_process_group()
"""


def test_one_rank_gathers_its_own_values_with_nccl():
    on_a_new_card(ONE_RANK)


@pytest.mark.parametrize("benchmark", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_convolutions_and_batch_norm_run_both_ways(monkeypatch, benchmark, dtype):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3)).cuda()
    side = 32 + benchmark  # torch searches only for shapes that it has no plan for
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        output = model(torch.empty(4, 3, side, side, device="cuda"))
    output.sum().backward()
    assert all(each.grad is not None for each in model.parameters())


def test_a_convolution_takes_a_workspace():
    convolve, images = nn.Conv2d(16, 16, 1).cuda(), torch.empty(1, 16, 128, 128, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    output = convolve(images)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() >= 2 * output.numel()


def test_a_convolution_fails_once_when_told_to():
    convolve, images = nn.Conv2d(3, 8, 3).cuda(), torch.empty(2, 3, 8, 8, device="cuda")
    convolve(images)  # at the first call with these shapes, torch would answer a failure with another plan
    ctypes.CDLL("libcuda.so.1").card_fail_cudnn(DEVICE_ALLOCATION_FAILED)
    with pytest.raises(RuntimeError, match="cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"):
        convolve(images)
    convolve(images)
