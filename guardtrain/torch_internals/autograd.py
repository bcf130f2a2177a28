"""The autograd graph, and the backward pass."""

from collections.abc import Callable
from typing import Any

import torch

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside one
running_node: Callable[[], Any] = torch._C._current_autograd_node
AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def in_backward() -> bool:
    return backward_pass_id() != -1


def node_number(node: Any) -> int:
    """The order in which an autograd node was made."""
    return int(node._sequence_nr())


def is_compiled_backward(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def saved_tensor_fields(node_type: type) -> list[str]:
    """The attributes that give a node's saved tensors without unpacking them, which could run a recomputation."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Of the kind with which an optimizer runs within backward."""
    return bool(tensor._post_accumulate_grad_hooks)
