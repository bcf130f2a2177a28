"""Buffers, and the proof that one is safe to move.

A *buffer* is one allocation of torch's or NumPy's. Its *members* are the objects that lead to it: tensors, their
storage, and arrays. One of them owns it. Whatever else uses a buffer holds a reference to a member: a thread that is
inside an operator, a memoryview, a collective, another library. So a buffer is free to move if the counts of references
to its members are fully explained by the other members, by graphs that saved them, and by plain containers.
"""

import ctypes
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from guardtrain import torch_internals as internals
from guardtrain.spill import extents, layout
from guardtrain.spill.native import count_in, word_at
from guardtrain.spill.references import Place, key_of

MEMBER_TYPES = (torch.Tensor, np.ndarray, torch.UntypedStorage)

# A subclass may override these.
_base_of = np.ndarray.__dict__["base"].__get__
_flags_of = np.ndarray.__dict__["flags"].__get__
_dtype_of = np.ndarray.__dict__["dtype"].__get__
_bytes_of = np.ndarray.__dict__["nbytes"].__get__


@dataclass(slots=True, eq=False)
class Buffer:
    """One allocation, with what is known to use it.

    Attributes:
        holder: The name of the holder in which it was found.
        owner: The id of the member that frees it.
        members: Each member by its id. This has to be the only reference that the guard has to them.
        places: The containers that were seen to refer to a member.
        saved: The id of a member for each time that an autograd graph has saved it.
    """

    holder: str
    owner: int
    address: int
    size: int
    members: dict[int, Any] = field(default_factory=dict)
    places: list[Place] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)

    def pointers(self) -> dict[int, int]:
        """Return each word of the members that points into the buffer, by the word's own address."""
        addresses = filter(None, map(_pointer_in, self.members.values()))
        return {address: word_at(address) for address in addresses}

    def proof(self, in_containers: Mapping[int, int]) -> dict[int, int] | None:
        """Return the words that show that nothing else uses the buffer, by address, or None if something may.

        Args:
            in_containers: The number of references that plain containers have to each object, by its `key_of`.
        """
        words = self.pointers()
        if not all(self.address <= pointer <= self.address + self.size for pointer in words.values()):
            return None
        words |= _ownership(self.members[self.owner], self.address, self.size)
        for address, count in self._expected_counts(in_containers).items():
            words[address] = word_at(address)
            if count_in(words[address]) != count:
                return None
        return words

    def _expected_counts(self, in_containers: Mapping[int, int]) -> dict[int, int]:
        """Return what each count of references has to be, by its address."""
        in_python = dict.fromkeys(self.members, 1)  # that of `members`
        in_torch = Counter(self.saved)
        for member in self.members.values():
            in_python[id(member)] += in_containers.get(key_of(member), 0)
            if issubclass(type(member), torch.Tensor):
                in_torch[id(member.untyped_storage())] += 1
                in_torch[id(internals.view_base(member))] += 1
            elif id(lender := _lender_to(member)) in in_python:
                in_python[id(lender)] += 1
        counts = dict(in_python)  # an object's id is the address of its count
        for identity, member in self.members.items():
            if not issubclass(type(member), np.ndarray):
                counts[_torch_address(member) + layout.USE_COUNT] = 1 + in_torch[identity]
                if in_torch[identity]:
                    counts[identity] += layout.marks().kept_by_torch
        return counts


def way_to_owner(member: Any) -> list[Any]:
    """List a member and each one from which the last has its bytes. The last of all may be no member."""
    way = [member]
    while True:
        last = way[-1]
        if issubclass(type(last), torch.Tensor):
            following = last.untyped_storage() if internals.has_plain_storage(last) else None
        else:
            following = _lender_to(last)
        if following is None:
            return way
        way.append(following)


def allocation_of(owner: Any) -> tuple[int, int] | None:
    """Return the address and size of what an object owns, if that is from its library's usual host allocator."""
    marks = layout.marks()
    if issubclass(type(owner), torch.UntypedStorage):
        address = internals.storage_id(owner)
        if word_at(address + layout.STORAGE_DELETER) == marks.usual_deleter:
            return word_at(address + layout.STORAGE_DATA), owner.nbytes()
    elif _is_owning_array(owner) and word_at(id(owner) + layout.ARRAY_HANDLER) == marks.usual_handler:
        return word_at(id(owner) + layout.ARRAY_DATA), _bytes_of(owner)
    return None


def is_spilled(owner: Any) -> bool:
    """Tell whether an object owns a buffer that has been spilled."""
    if issubclass(type(owner), torch.UntypedStorage):
        return word_at(internals.storage_id(owner) + layout.STORAGE_CONTEXT) in extents.IN_USE
    return _is_owning_array(owner) and word_at(id(owner) + layout.ARRAY_HANDLER) in extents.IN_USE


def is_registered_with_a_device(buffer: Buffer) -> bool:
    """Tell whether usual memory has been pinned afterwards, as by `cudaHostRegister`."""
    if not torch.cuda.is_initialized():
        return False
    first_byte = (ctypes.c_char * 1).from_address(buffer.address)
    return torch.frombuffer(first_byte, dtype=torch.uint8).is_pinned()


def _is_owning_array(value: Any) -> bool:
    if not issubclass(type(value), np.ndarray):
        return False
    return bool(_flags_of(value).owndata and not _dtype_of(value).hasobject)


def _lender_to(member: Any) -> Any:
    """Return the Python object from which an array or a storage borrows its bytes, and which it keeps alive."""
    if issubclass(type(member), torch.UntypedStorage):
        return layout.lender_of(member)
    return _base_of(member) if issubclass(type(member), np.ndarray) else None


def _torch_address(member: Any) -> int:
    return internals.tensor_id(member) if issubclass(type(member), torch.Tensor) else internals.storage_id(member)


def _pointer_in(member: Any) -> int | None:
    """Return the address of the word that tells where a member's bytes lie. A tensor asks its storage."""
    if issubclass(type(member), torch.UntypedStorage):
        return internals.storage_id(member) + layout.STORAGE_DATA
    return id(member) + layout.ARRAY_DATA if issubclass(type(member), np.ndarray) else None


def _ownership(owner: Any, address: int, size: int) -> dict[int, int]:
    """Return the words that an owner has for as long as it has not been resized, shared or spilled."""
    marks = layout.marks()
    if issubclass(type(owner), np.ndarray):
        return {id(owner) + layout.ARRAY_DATA: address, id(owner) + layout.ARRAY_HANDLER: marks.usual_handler}
    storage = internals.storage_id(owner)
    return {
        storage + layout.STORAGE_DATA: address,
        storage + layout.STORAGE_DELETER: marks.usual_deleter,
        storage + layout.STORAGE_CONTEXT: address,
        storage + layout.STORAGE_SIZE: size,
    }
