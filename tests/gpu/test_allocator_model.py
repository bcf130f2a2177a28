"""The model of the allocator is held to the real one."""

import math
import random

import pytest
import torch

from guardtrain import torch_internals as internals
from guardtrain.sensing.allocator.model import AllocatorModel, NoRoom
from tests.gpu.card import needs_cuda, needs_stand_in
from tests.processes import run_python
from tests.training import MIB

pytestmark = [*needs_cuda, needs_stand_in]
CAPACITY = 2048 * MIB


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def compare_until_full(dice):
    """Allocate and free at random on both, and return after how many requests both refuse one."""
    torch.cuda.empty_cache()
    tensors = [allocate(int(2 ** dice.uniform(8, 26))) for _ in range(60)]
    del tensors[::2]  # so that the model starts from segments that are split
    largest_split = torch.cuda.memory_stats()["max_split_size"]
    segments = internals.allocator_segments()
    model = AllocatorModel(segments, capacity=CAPACITY, max_split_size=max(largest_split, 0) or math.inf)
    blocks = [model.block_at(tensor.data_ptr()) for tensor in tensors]
    for count in range(100_000):
        if tensors and dice.random() < 0.45:
            index = dice.randrange(len(tensors))
            del tensors[index]
            model.free(blocks.pop(index))
            continue
        requested, before = int(2 ** dice.uniform(8, 28.5)), torch.cuda.memory_allocated()
        try:
            tensors.append(allocate(requested))
        except torch.OutOfMemoryError:
            with pytest.raises(NoRoom):
                model.allocate(requested, 0)
            return count
        blocks.append(model.allocate(requested, 0))
        assert blocks[-1].size == torch.cuda.memory_allocated() - before
    raise AssertionError("the card was never full")


@pytest.mark.parametrize("settings", ["", "expandable_segments:True", "max_split_size_mb:64"])
def test_it_takes_and_refuses_what_the_real_allocator_does(settings):
    counts = run_python(__file__, env={"PYTORCH_CUDA_ALLOC_CONF": settings, "CARD_MIB": str(2048 + 520)}).stdout.split()
    assert len(counts) == 40 and sum(map(int, counts)) > 10_000


if __name__ == "__main__":
    print(*(compare_until_full(random.Random(seed)) for seed in range(40)))
