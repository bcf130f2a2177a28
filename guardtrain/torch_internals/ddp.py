"""The private names of DistributedDataParallel that skipping a batch uses."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

FORWARD = "_run_ddp_forward"  # runs the module's own forward, after DDP's collectives


def obstacle(ddp: Any) -> str | None:
    """Return why a rank could not stand in for a batch that it has lost, or None if it could."""
    if ddp.static_graph or ddp._use_python_reducer or ddp._delay_all_reduce_params:
        return "DDP has static_graph, or a reducer other than its usual one"
    if any(getattr(module, "sparse", False) is True for module in ddp.modules()):
        return "the model has sparse gradients"
    if any(isinstance(module, torch.nn.SyncBatchNorm) for module in ddp.modules()):
        return "SyncBatchNorm would wait for the rank that has failed"
    return None


def is_joining(ddp: Any) -> bool:
    """Tell whether the model is within DDP's `join()`, which is for uneven inputs."""
    return bool(ddp._join_config.enable)


def collectives_so_far() -> int:
    """Count the collectives that this rank has made, in all groups."""
    count = 0
    groups: Iterable[Any] = torch.distributed.distributed_c10d._world.pg_map
    for group in groups:
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()
    return count


def reduced_parameters(ddp: Any) -> list[torch.nn.Parameter]:
    """List the parameters whose gradients DDP all-reduces."""
    return [
        parameter
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and name not in ddp.parameters_to_ignore
    ]


def on_gradient(parameter: torch.Tensor, action: Callable[..., None]) -> Any:
    """Call `action` where DDP takes the parameter's gradient. Return the hook's handle."""
    return torch.autograd.graph.get_gradient_edge(parameter).node.register_hook(action)


def end_forward(ddp: Any) -> None:
    """Stand in for a forward pass that has failed, and for its backward pass, by adding zeros to the gradients."""
    outputs = ddp._post_forward([parameter.view_as(parameter) for parameter in reduced_parameters(ddp)])
    if ddp.require_backward_grad_sync:
        _add_zeros(outputs)


def end_backward(ddp: Any, loss: torch.Tensor, missing: list[torch.nn.Parameter]) -> bool:
    """Send the buckets that a failed backward pass has not. Return whether DDP is then ready for another batch."""
    if ddp.find_unused_parameters:  # DDP has taken the unused ones as ready
        used = _leaf_ids(loss)
        missing = [parameter for parameter in missing if id(parameter) in used]
    _add_zeros(missing)
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def is_true_on_any_rank(ddp: Any, flag: bool, device: torch.device) -> bool:
    """All-reduce a flag in DDP's own process group."""
    count = torch.tensor(int(flag), device=device)
    dist.all_reduce(count, group=ddp.process_group)
    return bool(count.item())


def _add_zeros(tensors: Iterable[torch.Tensor]) -> None:
    roots = list(tensors)
    if roots:
        torch.autograd.backward(roots, [root.new_zeros(()).expand_as(root) for root in roots])


def _leaf_ids(loss: torch.Tensor) -> set[int]:
    """Return the ids of the tensors that a backward pass from the loss gives gradients to."""
    nodes = [loss.grad_fn]
    seen = {loss.grad_fn}
    for node in nodes:
        new = {following for following, _ in getattr(node, "next_functions", ())} - seen
        seen |= new
        nodes += new
    return {id(node.variable) for node in nodes if node is not None and hasattr(node, "variable")}
