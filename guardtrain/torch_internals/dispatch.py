"""Dispatch modes, and whatever else looks on as operators run."""

import contextlib
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
without_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = torch._C.DisableTorchFunction


def is_being_traced() -> bool:
    """Whether a dispatch mode or TorchScript is looking on."""
    return bool(dispatch_mode_count() or torch._C._is_tracing())


def is_profiler_recording() -> bool:
    """In this thread."""
    return torch._C._autograd._profiler_enabled()


def enter_dispatch_mode(mode: TorchDispatchMode) -> None:
    if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
        # In older torch, `cond` and `flex_attention` raise under a mode unless its class is registered with each.
        for op in torch._ops._higher_order_ops.values():
            if type(mode) not in op.python_key_table:
                op.py_impl(type(mode))(lambda mode, *a, _op=op, **k: mode.__torch_dispatch__(_op, (), a, k))
    TorchDispatchMode.__enter__(mode)


def leave_dispatch_mode(mode: TorchDispatchMode) -> None:
    """Take a mode off this thread's stack, even from under others: callbacks end in the order that they began."""
    stack = [torch._C._get_dispatch_stack_at(index) for index in range(dispatch_mode_count())]
    if mode in stack:
        above = stack[stack.index(mode) + 1 :]
        for each in reversed((mode, *above)):
            TorchDispatchMode.__exit__(each, None, None, None)
        for each in above:
            TorchDispatchMode.__enter__(each)
