"""Loading a checkpoint without a copy of all of it in each rank's memory."""

import os
import sys
import zipfile
from typing import Any

import torch


def can_be_mapped(path: str) -> bool:
    """Tell whether a checkpoint is a local archive. Windows could not prune a file that is still mapped."""
    return sys.platform != "win32" and os.path.isfile(path) and zipfile.is_zipfile(path)


def load(path: str, *, optimizes_on_the_host: bool, **options: Any) -> Any:
    """Map the file, whose pages the ranks of a node share, and which the kernel can take back at any time.

    Only what is about to be copied anyway stays mapped: the weights, and an optimizer's state on its way to a device.
    All else is copied here, since its owner would keep it, and the file may be pruned or overwritten.

    Args:
        optimizes_on_the_host: Whether the optimizers' state stays on the host, so that they would keep the mapping.
        options: The other arguments of `torch.load`.
    """
    checkpoint = torch.load(path, mmap=True, **options)
    if not isinstance(checkpoint, dict):
        return checkpoint
    for key, value in checkpoint.items():
        if key != "state_dict":
            goes_to_a_device = key == "optimizer_states" and not optimizes_on_the_host
            _unmap(value, set(), only_scalars=goes_to_a_device)
    return checkpoint


def _unmap(value: Any, seen: set[int], *, only_scalars: bool) -> None:
    """Give each tensor memory of its own. A scalar, such as Adam's step, stays on the host in any case."""
    if id(value) in seen:
        return
    if isinstance(value, torch.Tensor):
        if value.ndim == 0 or not only_scalars:
            value.data = value.detach().clone()
    elif isinstance(value, dict | list | tuple):
        seen.add(id(value))
        members = value.values() if isinstance(value, dict) else value
        for member in members:
            _unmap(member, seen, only_scalars=only_scalars)
