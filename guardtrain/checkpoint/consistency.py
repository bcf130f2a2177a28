"""Telling whether an error has left the weights between two steps, where they must not be saved."""

import traceback

import torch

from guardtrain import torch_internals as internals

MID_UPDATE = "the optimizer may have updated only a part of the weights"


def is_from_an_optimizer(error: BaseException) -> bool:
    """Tell whether an error has passed through an optimizer's method.

    That includes an error in a closure, which LBFGS calls between updates.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(isinstance(frame.f_locals.get("self"), torch.optim.Optimizer) for frame in frames)


def updates_in_backward(model: torch.nn.Module) -> bool:
    """Tell whether the model has hooks that may update its weights within the backward pass."""
    return any(map(internals.has_gradient_hooks, model.parameters()))
