"""Handing what an allocator keeps free back to the system."""

import torch

from guardtrain.policy.actions import Release
from guardtrain.sensing import heap
from guardtrain.sensing.resources import BY_NAME

NAME = "malloc_trim"


def apply(release: Release) -> None:
    if not BY_NAME[release.resource].on_device:
        heap.trim()
    elif release.is_first and torch.cuda.is_initialized():  # later the cached blocks are reused, and freeing is slow
        torch.cuda.empty_cache()
