"""Every private torch name that guardtrain uses. tests/test_upstream.py fails when one moves."""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo import eval_frame, exc, utils
from torch._dynamo.backends.registry import lookup_backend as lookup_backend
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Dispatch and autograd

dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
without_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = torch._C.DisableTorchFunction
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def is_being_traced() -> bool:
    """Whether a dispatch mode or TorchScript is looking on."""
    return bool(dispatch_mode_count() or torch._C._is_tracing())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside one
running_node: Callable[[], Any] = torch._C._current_autograd_node
AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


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


def node_number(node: Any) -> int:
    """The order in which an autograd node was made."""
    return int(node._sequence_nr())


def is_compiled_backward(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def saved_tensor_fields(node_type: type) -> list[str]:
    """The attributes that give a node's saved tensors without unpacking them, which could run a recomputation."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def storage_id(storage: torch.UntypedStorage) -> int:
    """The identity of a storage, for as long as it lives."""
    return int(storage._cdata)


def storage_users(tensor: torch.Tensor, storage: torch.UntypedStorage) -> int | None:
    """How many tensors share `storage`, less its Python object and a view's base. Some older builds do not tell."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    return None if count is None else max(1, int(count(storage._cdata)) - 1 - tensor._is_view())


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In lists, tuples and dicts, and in classes that torch has been told of, such as a Hugging Face model's output."""
    return [each for each in torch.utils._pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold the bytes of a tensor, be it sparse, sharded or another wrapper."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if not hasattr(kind, "__tensor_flatten__"):
            return []
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return [part for each in inner if isinstance(each, torch.Tensor) for part in dense_parts(each)]
    layout = tensor.layout
    if layout is torch.strided:
        return [tensor] if torch._C._has_storage(tensor) and not tensor.is_meta else []
    if layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return []


# Whether `gc.get_referrers` finds a tensor that only C++ holds. It does not in 2.6.
HAS_REFERRERS_HELD_BY_CPP = torch.__version__ >= "2.13"


def is_profiler_recording() -> bool:
    """In this thread."""
    return torch._C._autograd._profiler_enabled()


# Modules

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
COMPILED_CALL = "_compiled_call_impl"
# The ways from a compiled module to its backend. Lightning adds the last.
BACKEND_ATTRIBUTES = (f".{COMPILED_CALL}", ".dynamo_ctx", "._compile_kwargs")


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling the module does when it is not compiled: its hooks and its forward."""
    return module._call_impl


# Dynamo and inductor

# Dynamo steers itself with these, or turns them into graph breaks, so a backend wrapper has to let them through.
DYNAMO_SIGNALS = (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback)
TRACING_ERRORS = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
_COMPILER_FAULTS = ("BackendCompilerFailed", "InductorError", "InternalTorchDynamoError")


def is_compiled(value: object) -> bool:
    """Whether a module or function came out of ``torch.compile``."""
    if issubclass(type(value), eval_frame.OptimizedModule):
        return not isinstance(vars(value)["dynamo_ctx"], eval_frame.DisableContext)
    if type(value) is not type(is_compiled):
        return False
    marks = vars(value)
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def graphs_compiled() -> int:
    return utils.counters["stats"].get("unique_graphs", 0)


def frames_seen() -> int:
    return utils.counters["frames"].get("total", 0)


def frames_failed() -> int:
    frames = utils.counters["frames"]
    return frames.get("total", 0) - frames.get("ok", 0)


def compiler_fault_since(timestamp: float) -> str | None:
    """The reason of the latest failure that was the compiler's and not the traced program's."""
    for record in reversed(utils.get_compilation_metrics()):
        if (record.start_time or 0) >= timestamp and any(name in (record.fail_type or "") for name in _COMPILER_FAULTS):
            return record.fail_reason or record.fail_type
    return None


def seconds_compiling() -> float:
    """Since the last reset."""
    spent = utils.cumulative_time_spent_ns
    return (spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) / 1e9


def guard_failures() -> dict[int, list[Any]]:
    """For each function that was recompiled, by its code's id: why each of its graphs did not fit, each time."""
    return {id(code): reasons for code, reasons in list(utils.guard_failures.items())}


def make_backend(backend: Any, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None) -> Any:
    """The callable that ``torch.compile`` would hand to dynamo."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


def backends_in_use() -> list[tuple[Any, str | None, dict[str, Any] | None]]:
    """The backend, mode and options of the calls of ``torch.compile`` since the last reset."""
    settings: list[tuple[Any, str | None, dict[str, Any] | None]] = []
    for each in list(eval_frame.cached_backends.values()):
        if isinstance(each, torch._TorchCompileInductorWrapper):
            settings.append(("inductor", None, dict(each.config)))
        elif isinstance(each, torch._TorchCompileWrapper):
            backend = "cudagraphs" if each.compiler_name == "cudagraphs" else each.compiler_fn
            settings.append((backend, each.kwargs.get("mode"), each.kwargs.get("options")))
    return settings


def inductor_modes() -> dict[str, dict[str, Any]]:
    """With the options that each stands for."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options())


def is_in_compiled_region() -> bool:
    """Whether a compiled function is running on this thread, be it between two of its graphs."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


@contextlib.contextmanager
def changing_shapes_made_dynamic() -> Iterator[None]:
    """Undo ``dynamic=False`` for whatever is compiled meanwhile. That sets dynamo's config anew on each call, so the
    change is made as each compilation starts.
    """
    handler, patches = torch._dynamo.callback.callback_handler, contextlib.ExitStack()

    def start(*_: object) -> None:
        patches.enter_context(torch._dynamo.config.patch(automatic_dynamic_shapes=True))

    def end(*_: object) -> None:
        patches.close()

    handler.register_start_callback(start)
    handler.register_end_callback(end)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # a reset drops them
            handler.remove_start_callback(start)
            handler.remove_end_callback(end)


def never_compile_frame(code: CodeType) -> None:
    eval_frame.skip_code(code)


# Sets the function that dynamo gives each new frame to on this thread, and returns the last. None is no function.
set_frame_compiler: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame

_DYNAMO_ENTRY, _AOT_RUNTIME = eval_frame.__file__, os.path.join("_aot_autograd", "runtime_wrappers.py")
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__name__


def may_run_compiled(filename: str, function: str) -> bool:
    """Whether compiled code may run within a call of it. A device's backward pass runs on threads of its own."""
    return function == _RUN_BACKWARD or filename == _DYNAMO_ENTRY or filename.endswith(_AOT_RUNTIME)


def forget_compiled(code: CodeType) -> None:
    eval_frame.reset_code(code)  # type: ignore[attr-defined]


@contextlib.contextmanager
def compile_errors_survivable(*, backward_too: bool) -> Iterator[None]:
    """Make dynamo finish a frame in eager when it fails, and have backward compile, and so fail, with forward."""
    aot = torch._functorch.config
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(suppress_errors=True))
        logger = logging.getLogger("torch._dynamo.convert_frame")
        logger.addFilter(_shorten_failure)
        stack.callback(logger.removeFilter, _shorten_failure)
        if backward_too:
            # Lowering backward early breaks retain_graph=True unless buffers are not donated.
            stack.enter_context(aot.patch(donated_buffer=False))
            if hasattr(aot, "force_non_lazy_backward_lowering"):
                stack.enter_context(aot.patch(force_non_lazy_backward_lowering=True))
        yield


def _shorten_failure(record: logging.LogRecord) -> bool:
    """Dynamo logs hundreds of lines for a failure that it survives, which would bury the user's own error."""
    error = record.exc_info[1] if record.exc_info else None
    if error is not None and "WON'T CONVERT" in str(record.msg) and not torch._dynamo.config.verbose:
        reason = " ".join(str(error).strip().splitlines()[:2])[:300]
        record.msg = f"a frame failed to compile, and runs in eager (TORCHDYNAMO_VERBOSE=1 tells more): {reason}"
        record.args, record.exc_info, record.exc_text = (), None, None
    return True


_eager_holders: list[Any] = []


def force_eager() -> Callable[[], None]:
    """Run compiled code in eager until the result is called. Another stance may begin meanwhile, and end later."""
    _eager_holders.append(_eager_holders[0] if _eager_holders else torch.compiler.set_stance("force_eager"))

    def release() -> None:
        holder = _eager_holders.pop()
        if not _eager_holders:
            # Turning this stance into the one it replaced also serves whoever has saved it, to restore it later.
            vars(holder.stance).update(vars(holder.prev))

    return release


def cuda_graph_marks() -> Any:
    from torch._inductor.cudagraph_trees import MarkStepBox

    return MarkStepBox


def cpp_compiler() -> str:
    """The compiler that inductor would use for CPU kernels. Raises if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()


DATALOADER_WORKER_NAME = "pt_data_worker"  # what a worker calls its process on Linux


WORKER_LOOP = "_worker_loop"  # the function that a worker runs, with these variables:
WORKER_VARIABLES = ("index_queue", "dataset", "collate_fn", "fetcher")


def with_subclasses(base: type) -> list[type]:
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds


def dataloader_iterators() -> list[Any]:
    """Each live DataLoader iterator. It looks through all objects."""
    kinds = with_subclasses(torch.utils.data.dataloader._BaseDataLoaderIter)
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kinds[0])]


def dataloader_workers() -> dict[int, Any]:
    """The queue on which each DataLoader worker gets its indices, by its process id."""
    tables = map(vars, dataloader_iterators())
    pairs = (zip(each.get("_workers", ()), each.get("_index_queues", ()), strict=False) for each in tables)
    return {worker.pid: queue for each in pairs for worker, queue in each}


_BARRIER, _BETWEEN_TWO_RANKS = "c10d::barrier", ("c10d::send", "c10d::recv")


class CollectivesRefused(TorchDispatchMode):
    """Within it, a collective raises where it would wait for ranks that may never come."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.was_a_barrier = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self.was_a_barrier = func.name() == _BARRIER
            raise RuntimeError(f"it calls {func.name()}, which would wait for the other ranks")
        return func(*args, **(kwargs or {}))


class BeforeCollectives(TorchDispatchMode):
    """Within it, `action` runs before each collective of all the job's ranks, and is told whether that is a barrier."""

    def __init__(self, action: Callable[[bool], None]) -> None:
        TorchDispatchMode.__init__(self)
        self._action = action

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and not func.name().startswith(_BETWEEN_TWO_RANKS):
            boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
            if boxed is not None and _group_size(boxed) == torch.distributed.get_world_size():
                self._action(func.name() == _BARRIER)
        return func(*args, **(kwargs or {}))


def _group_size(boxed: torch.ScriptObject) -> int:
    return torch.distributed.ProcessGroup.unbox(boxed).size()


def sharded_save_error() -> type[BaseException]:
    """It is no `Exception`. A job that has not loaded it cannot raise it."""
    return getattr(sys.modules.get("torch.distributed.checkpoint.api"), "CheckpointException", Exception)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Of the kind with which an optimizer runs within backward."""
    return bool(tensor._post_accumulate_grad_hooks)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def may_have_cuda_graphs() -> bool:
    """Inductor's, or any that `torch.cuda.graph` has recorded on its own stream."""
    return "torch._inductor.cudagraph_trees" in sys.modules or torch.cuda.graph.default_capture_stream is not None


def allocator_snapshot() -> dict[str, Any]:
    return dict(torch.cuda.memory._snapshot())


def is_recording_allocations() -> bool:
    """Taken to be so where torch does not tell, since a recording of the user's must not be ended."""
    return bool(getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)())


def record_allocations(max_entries: int | None) -> None:
    """Have the CUDA allocator note the Python stack of each block that it hands out; None ends it."""
    if max_entries is None:
        torch.cuda.memory._record_memory_history(enabled=None)
    else:
        torch.cuda.memory._record_memory_history("state", context="state", stacks="python", max_entries=max_entries)
