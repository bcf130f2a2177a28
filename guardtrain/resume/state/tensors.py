"""The fields of tensors and arrays. Their bytes belong to a storage or a base, which is a node of its own."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from guardtrain.resume.state.buffers import Buffer
from guardtrain.resume.state.containers import ITEMS, Fields, Items, Removed

BYTES = "<bytes>"  # of a storage, or of an array that is no view
DATA = "<data>"  # a tensor's storage and its `TensorLayout`, or else its `OpaqueValues`
GRADIENT = "<grad>"
REQUIRES_GRAD = "<requires_grad>"
VIEW = "<view>"  # an array's base, and where in that its values are
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class TensorLayout(NamedTuple):
    """Where in its storage a tensor's values are."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def size(self) -> int:
        """Return the bytes that the tensor's values take."""
        return math.prod(self.shape) * self.dtype.itemsize


def data_of(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, TensorLayout] | None:
    """Return a tensor's storage and layout, or None if it is more than that, as a sparse or a sharded one is."""
    with torch._C.DisableTorchFunctionSubclass():
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
        if is_wrapper or is_odd or tensor.layout is not torch.strided:
            return None
        layout = TensorLayout(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.size()), tensor.stride())
        return tensor.untyped_storage(), layout


def storage_in(fields: Fields) -> torch.UntypedStorage | None:
    """Return the storage that a tensor's fields name, if they name one."""
    data = fields.get(DATA)
    return data[0] if type(data) is tuple else None


def is_freed(storage: torch.UntypedStorage, layout: TensorLayout) -> bool:
    """Tell whether the storage has been taken from under a tensor, as FSDP does."""
    return not storage.nbytes() and all(layout.shape)


def view_of(storage: torch.UntypedStorage, layout: TensorLayout) -> torch.Tensor:
    """Make a tensor with this layout that shares the storage."""
    tensor = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return tensor.set_(storage, layout.offset, layout.shape, layout.stride)


class OpaqueValues:
    """The values of a tensor for which `data_of` gives None. They go through `torch.save` when they are needed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.as_bytes(),)

    def as_bytes(self) -> bytes:
        file = io.BytesIO()
        with torch._C.DisableTorchFunctionSubclass():
            torch.save(self._tensor.detach(), file)
        return file.getvalue()


def with_data(data: Any) -> torch.Tensor:
    """Make a tensor from a `DATA` field that has been loaded."""
    if type(data) is bytes:  # as `OpaqueValues` are pickled
        return torch.load(io.BytesIO(data), weights_only=False)  # type: ignore[no-any-return]
    return view_of(*data)


def read_tensor(tensor: torch.Tensor, *, with_values: bool) -> Fields:
    """Return a tensor's fields, other than its attributes. Its data and its gradient come only `with_values`."""
    fields: Fields = {}
    with torch._C.DisableTorchFunctionSubclass():
        if with_values:
            fields[DATA] = data_of(tensor) or OpaqueValues(tensor)
        fields[REQUIRES_GRAD] = tensor.requires_grad
        if with_values and tensor.is_leaf:
            fields[GRADIENT] = tensor.grad
        for name in _HOOKS:
            if hooks := getattr(tensor, name, None):
                fields[f"<{name}>"] = hooks
    return fields


def write_tensor(tensor: torch.Tensor, label: str, value: Any) -> None:
    """Set one of the fields that `read_tensor` gives."""
    with torch._C.DisableTorchFunctionSubclass():
        if label == DATA:
            tensor.data = with_data(value)
        elif label != REQUIRES_GRAD or tensor.is_leaf:
            setattr(tensor, label.strip("<>"), None if value is Removed else value)


def is_contiguous(array: np.ndarray) -> bool:
    return array.flags.c_contiguous or array.flags.f_contiguous


def base_of(array: np.ndarray) -> np.ndarray | None:
    """Return the array whose bytes this one is a view of, if there is one."""
    base = array.base
    return base if isinstance(base, np.ndarray) and is_contiguous(base) and not base.dtype.hasobject else None


def offset_in(base: np.ndarray, array: np.ndarray) -> int:
    """Return how many bytes after the start of its base an array begins."""
    return int(array.__array_interface__["data"][0] - base.__array_interface__["data"][0])


def read_array(array: np.ndarray) -> Fields:
    """Return an array's one field: its objects, its place in its base, or its bytes."""
    if type(array) is not np.memmap and base_of(array) is None:
        array = np.asarray(array)  # so that no code of a subclass runs
    if array.dtype.hasobject:
        return {ITEMS: Items(array)}
    base = base_of(array)
    if base is not None:
        return {VIEW: (base, offset_in(base, array), array.shape, array.strides)}
    return {BYTES: Buffer(array if is_contiguous(array) else array.copy())}


def write_array(array: np.ndarray, label: str, value: Any) -> None:
    """Set an array's objects or its bytes. A view needs nothing, since its base has its bytes."""
    if label == ITEMS:
        for index, member in enumerate(value):
            array.flat[index] = member
    elif label == BYTES and is_contiguous(array):
        value.copy_into(array)
    elif label == BYTES:
        contiguous = array.copy()
        value.copy_into(contiguous)
        np.copyto(array, contiguous)
