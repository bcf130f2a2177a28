"""Tensors and their storages."""

from typing import Any

import torch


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
