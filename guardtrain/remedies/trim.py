"""Handing what an allocator keeps free back to the system."""

import torch

from guardtrain.policy.actions import Release
from guardtrain.sensing import heap
from guardtrain.sensing.resources import BY_NAME

NAME = "malloc_trim"


def apply(release: Release) -> None:
    """Trim malloc's heap, or empty the CUDA allocator's cache if the resource is on a device."""
    if not BY_NAME[release.resource].on_device:
        heap.trim()
    elif release.is_first and torch.cuda.is_initialized():  # later the cached blocks are reused, and freeing is slow
        torch.cuda.empty_cache()
