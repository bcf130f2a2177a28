"""The insides of an `nn.Module`."""

from collections.abc import Callable
from typing import Any

import torch

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
COMPILED_CALL = "_compiled_call_impl"
# The ways from a compiled module to its backend. Lightning adds the last.
BACKEND_ATTRIBUTES = (f".{COMPILED_CALL}", ".dynamo_ctx", "._compile_kwargs")


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling the module does when it is not compiled: its hooks and its forward."""
    return module._call_impl
