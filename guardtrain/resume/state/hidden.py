"""A model's state that is not among its Python attributes."""

from collections.abc import Mapping
from typing import Any

import torch

from guardtrain.resume.state import tensors
from guardtrain.resume.state.pickling import CannotSave
from guardtrain.resume.state.walk import Walk


def load_unseen(model: torch.nn.Module, state_dict: Mapping[str, Any], walk: Walk) -> None:
    """Load the entries that a walk does not find, such as a scripted module's buffers and any extra state."""

    def is_seen(value: object) -> bool:
        data = tensors.data_of(value) if isinstance(value, torch.Tensor) else None
        return id(value) in walk.visits or (data is not None and id(data[0]) in walk.visits)

    entries = torch.nn.Module.state_dict(model, keep_vars=True)
    unseen = {name: state_dict[name] for name, value in entries.items() if name in state_dict and not is_seen(value)}
    if unseen:
        torch.nn.Module.load_state_dict(model, unseen, strict=False)


def check_recurrent_dropout(model: torch.nn.Module) -> None:
    """Raise `CannotSave` if cuDNN draws the dropout of an LSTM or a GRU, for which it has a generator of its own."""
    for name, module in model.named_modules(prefix="model"):
        if not (isinstance(module, torch.nn.RNNBase) and module.dropout and module.training):
            continue
        if any(map(torch.backends.cudnn.is_acceptable, module.parameters())):
            raise CannotSave(
                f"cuDNN keeps the random state of the dropout in {name}, and that cannot be saved. Put an nn.Dropout "
                "between single layers, or set torch.backends.cudnn.enabled = False."
            )
