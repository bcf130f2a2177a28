"""The private names of DistributedDataParallel that skipping a batch uses. tests/patching/test_upstream.py has them."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

FORWARD = "_run_ddp_forward"  # the module's own, after DDP's collectives


def obstacle(ddp: Any) -> str | None:
    """Why a rank could not stand in for a batch that it has lost."""
    if ddp.static_graph or ddp._use_python_reducer or ddp._delay_all_reduce_params:
        return "DDP has static_graph, or a reducer other than its usual one"
    if any(getattr(each, "sparse", False) is True for each in ddp.modules()):
        return "the model has sparse gradients"
    if any(isinstance(each, torch.nn.SyncBatchNorm) for each in ddp.modules()):
        return "SyncBatchNorm would wait for the rank that has failed"
    return None


def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def collectives_so_far() -> int:
    """On this rank, in all groups."""
    count = 0
    groups: Iterable[Any] = torch.distributed.distributed_c10d._world.pg_map
    for group in groups:
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()
    return count


def reduced_parameters(ddp: Any) -> list[torch.nn.Parameter]:
    named = ddp.module.named_parameters()
    return [each for name, each in named if each.requires_grad and name not in ddp.parameters_to_ignore]


def on_gradient(parameter: torch.Tensor, action: Callable[..., None]) -> Any:
    """Call `action` where DDP takes the parameter's gradient. Returns a handle to `remove`."""
    return torch.autograd.graph.get_gradient_edge(parameter).node.register_hook(action)


def end_forward(ddp: Any) -> None:
    """In place of a forward pass that has failed, and of its backward pass: this rank adds zeros to the gradients."""
    outputs = ddp._post_forward([each.view_as(each) for each in reduced_parameters(ddp)])
    if ddp.require_backward_grad_sync:
        _add_zeros(outputs)


def end_backward(ddp: Any, loss: torch.Tensor, missing: list[torch.nn.Parameter]) -> bool:
    """Send the buckets that a failed backward pass has not. Returns whether DDP is then ready for another batch."""
    if ddp.find_unused_parameters:  # it has taken the others as ready
        used = _leaves(loss)
        missing = [each for each in missing if id(each) in used]
    _add_zeros(missing)
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def is_so_on_any_rank(ddp: Any, is_so: bool, device: torch.device) -> bool:
    flag = torch.tensor(int(is_so), device=device)
    dist.all_reduce(flag, group=ddp.process_group)
    return bool(flag.item())


def _add_zeros(tensors: Iterable[torch.Tensor]) -> None:
    if roots := list(tensors):
        torch.autograd.backward(roots, [each.new_zeros(()).expand_as(each) for each in roots])


def _leaves(loss: torch.Tensor) -> set[int]:
    nodes, seen = [loss.grad_fn], {loss.grad_fn}
    for node in nodes:
        new = {each for each, _ in getattr(node, "next_functions", ())} - seen
        seen |= new
        nodes += new
    return {id(node.variable) for node in nodes if node is not None and hasattr(node, "variable")}
