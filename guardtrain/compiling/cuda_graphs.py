"""Keeping gradients safe from CUDA graphs, and freeing the graphs' pools.

CUDA graphs write each batch's results over the last one's, in pools of their own. A gradient that outlives its batch,
as under accumulation, has to be copied out of the pool before the next batch begins.
"""

import gc

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import TensorWeakRef

from guardtrain import torch_internals as internals


class BatchMarker:
    """Tells CUDA graphs where a batch begins, having copied out the gradients that are still being accumulated."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        # For each parameter's id, the gradient that needs no copy: it is a copy, or an optimizer has spent it.
        self._settled: dict[int, TensorWeakRef] = {}
        self._was_marked = internals.cuda_graph_marks().mark_step_counter != 0
        self._hook = register_optimizer_step_post_hook(self._note_step)

    def begin_batch(self) -> bool:
        """Copy the gradients out, and mark the new batch. Return whether there was room for every copy."""
        had_room = True
        for parameter in self._parameters:
            settled = self._settled.get(id(parameter))
            if parameter.grad is not None and (settled is None or settled() is not parameter.grad):
                had_room &= _copy_out_gradient(parameter)
                self._settled[id(parameter)] = TensorWeakRef(parameter.grad)
        torch.compiler.cudagraph_mark_step_begin()
        return had_room

    def remove(self) -> None:
        """Stop marking batches."""
        self._hook.remove()
        if not self._was_marked:  # once it has seen a mark, torch stops finding where batches begin by itself
            internals.cuda_graph_marks().mark_step_counter = 0

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                # A first gradient is copied even when spent, since `set_to_none=False` would keep using it.
                if id(parameter) in self._settled and parameter.grad is not None:
                    self._settled[id(parameter)] = TensorWeakRef(parameter.grad)


def release_pools(model: nn.Module) -> None:
    """Free the pools of all CUDA graphs in the process, having copied the model's gradients out of them.

    An output that is still in use keeps its segment, and its values.
    """
    for parameter in model.parameters():
        _copy_out_gradient(parameter)
    internals.give_graph_outputs_their_memory()
    # The pools outlive a stance. Only a reset frees them, at the price of recompiling other models.
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _copy_out_gradient(parameter: nn.Parameter) -> bool:
    """Replace a gradient with a copy, and return whether there was room.

    A lack of room is not raised, since the gradient may never be needed.
    """
    gradient = parameter.grad
    # Shards, and views of DDP's buckets, are in no pool.
    if type(gradient) is torch.Tensor and internals.view_base(gradient) is None:
        try:
            with torch.inference_mode(False):  # validation may come in the middle of an accumulation
                parameter.grad = gradient.detach().clone()
        except RuntimeError as error:  # a spent gradient may be overwritten already, and then raises too
            return not isinstance(error, torch.OutOfMemoryError)
    return True
