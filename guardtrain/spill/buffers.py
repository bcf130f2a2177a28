"""Buffers, and the proof that one is safe to move.

A *buffer* is one allocation of torch's or NumPy's, or a bytes object under an array. Its *members* are the objects
that lead to it: tensors, their storage, and arrays. One of them owns it. Whatever else uses a buffer holds a reference
to a member: a thread that is inside an operator, a memoryview, a collective, another library. So a buffer is free to
move if the counts of references to its members are fully explained by the other members, by graphs that saved them,
and by plain containers.
"""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from guardtrain import torch_internals as internals
from guardtrain.spill import extents, layout
from guardtrain.spill.native import count_in, word_at
from guardtrain.spill.references import Place, key_of
from guardtrain.spill.transaction import Transaction

MEMBER_TYPES = (torch.Tensor, np.ndarray, torch.UntypedStorage)

# A subclass may override these.
_base_of = np.ndarray.__dict__["base"].__get__
_flags_of = np.ndarray.__dict__["flags"].__get__
_dtype_of = np.ndarray.__dict__["dtype"].__get__
_bytes_of = np.ndarray.__dict__["nbytes"].__get__


class Allocation(NamedTuple):
    """What an owner frees.

    Attributes:
        ownership: The words that the owner has for as long as it is not resized, shared or spilled, by address.
        in_bytes: The id of the bytes object that it lies in, if it does.
    """

    address: int
    size: int
    ownership: dict[int, int]
    in_bytes: int | None = None


@dataclass(slots=True)
class Proof:
    """What has to stay as it is for a buffer to be unused.

    Attributes:
        words: The counts of references, the pointers and the owner's state, each by its address.
        pointers: Those of the words that point into the buffer.
        references: A member's `key_of` for each reference that a plain container has to it.
    """

    words: dict[int, int] = field(default_factory=dict)
    pointers: dict[int, int] = field(default_factory=dict)
    references: list[int] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Buffer:
    """One allocation, with what is known to use it.

    Attributes:
        holder: The name of the holder in which it was found.
        owner: The id of the member that frees it.
        address, size, ownership, in_bytes: Its `Allocation`.
        members: Each member by its id. This has to be the only reference that the guard has to them.
        places: The containers that were seen to refer to a member.
        saved: The id of a member for each time that an autograd graph has saved it.
    """

    holder: str
    owner: int
    address: int
    size: int
    ownership: dict[int, int]
    in_bytes: int | None
    members: dict[int, Any] = field(default_factory=dict)
    places: list[Place] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)

    @property
    def records(self) -> int:
        """The number of references to members that have been noted, each of which takes memory."""
        return len(self.places) + len(self.saved)

    def expect_same_size(self, switch: Transaction) -> None:
        """Add the check that an array has not been resized. That may leave its address as it is."""
        if self.in_bytes is None and issubclass(type(self.members[self.owner]), np.ndarray):
            owners = map(self.members.__getitem__, [self.owner])  # the step itself must not refer to it
            switch.expect(self.size, next, map(_bytes_of, owners))

    def proof(self, in_containers: Mapping[int, int]) -> Proof | None:
        """Return the proof that nothing else uses the buffer, or None if something may.

        Args:
            in_containers: The number of references that plain containers have to each object, by its `key_of`.
        """
        proof = Proof()
        for address, count in self._expected_counts(in_containers, proof).items():
            proof.words[address] = word_at(address)
            if count_in(proof.words[address]) != count:
                return None
        if not all(self.address <= pointer <= self.address + self.size for pointer in proof.pointers.values()):
            return None
        proof.words |= proof.pointers
        proof.words |= self.ownership
        return proof

    def _expected_counts(self, in_containers: Mapping[int, int], proof: Proof) -> dict[int, int]:
        """Return what each count of references has to be, by its address. Fill in the rest of the proof meanwhile."""
        counts = dict.fromkeys(self.members, 1)  # an object's id is the address of its count, and `members` has one
        used_in_torch = list(self.saved)
        in_torch: dict[int, int] = {}  # the address of each member's C++ object, if it has one
        for identity, member in self.members.items():
            key = key_of(member)
            references = [key] * in_containers.get(key, 0)
            proof.references += references
            counts[identity] += len(references)
            if issubclass(type(member), torch.Tensor):
                in_torch[identity] = internals.tensor_id(member)
                used_in_torch += [id(member.untyped_storage()), id(internals.view_base(member))]
                continue
            if issubclass(type(member), np.ndarray):
                pointer = identity + layout.ARRAY_DATA
            else:
                in_torch[identity] = internals.storage_id(member)
                pointer = in_torch[identity] + layout.STORAGE_DATA
            proof.pointers[pointer] = word_at(pointer)
            lender = id(_lender_to(member))
            if lender in self.members:
                counts[lender] += 1
        if self.in_bytes is not None:
            counts[self.in_bytes] = 1
        for address in in_torch.values():
            counts[address + layout.USE_COUNT] = 1  # its Python object's
        for identity in filter(in_torch.__contains__, used_in_torch):
            counts[in_torch[identity] + layout.USE_COUNT] += 1
        for identity in in_torch.keys() & used_in_torch:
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
        if type(following) is bytes:
            return way
        if following is None:
            return way
        way.append(following)


def allocation_of(owner: Any) -> Allocation | None:
    """Return what an object owns, if that is from its library's usual host allocator or is a bytes object."""
    marks = layout.marks()
    if issubclass(type(owner), torch.UntypedStorage):
        offsets = (layout.STORAGE_DATA, layout.STORAGE_SIZE, layout.STORAGE_DELETER, layout.STORAGE_CONTEXT)
        words = _words_of(internals.storage_id(owner), *offsets)
        address, size, deleter, context = words.values()
        return Allocation(address, size, words) if deleter == marks.usual_deleter and context == address else None
    if not issubclass(type(owner), np.ndarray) or _dtype_of(owner).hasobject:
        return None
    words = _words_of(id(owner), layout.ARRAY_DATA, layout.ARRAY_HANDLER, layout.ARRAY_BASE)
    address, handler, base = words.values()
    if type(_base_of(owner)) is bytes:  # as it is after unpickling, or for an image from Pillow
        return Allocation(base + layout.BYTES_DATA, len(_base_of(owner)), words, in_bytes=base)
    is_usual = _flags_of(owner).owndata and handler == marks.usual_handler and not base
    return Allocation(address, _bytes_of(owner), words) if is_usual else None


def is_spilled(owner: Any) -> bool:
    """Tell whether an object owns a buffer that has been spilled."""
    if issubclass(type(owner), torch.UntypedStorage):
        return word_at(internals.storage_id(owner) + layout.STORAGE_CONTEXT) in extents.IN_USE
    if issubclass(type(owner), np.ndarray):
        return word_at(id(owner) + layout.ARRAY_HANDLER) in extents.IN_USE
    return id(owner) in extents.IN_USE


def host_bytes_of(member: Any) -> int:
    """Return about how much of the host's memory a member stands for, whoever owns that."""
    if issubclass(type(member), np.ndarray):
        return int(_bytes_of(member))
    if issubclass(type(member), torch.Tensor):
        return member.numel() * member.element_size() if internals.has_plain_storage(member) else 0
    return member.nbytes() if member.device.type == "cpu" else 0


def is_registered_with_a_device(buffer: Buffer) -> bool:
    """Tell whether usual memory has been pinned afterwards, as by `cudaHostRegister`."""
    if not torch.cuda.is_initialized():
        return False
    first_byte = (ctypes.c_char * 1).from_address(buffer.address)
    return torch.frombuffer(first_byte, dtype=torch.uint8).is_pinned()


def _lender_to(member: Any) -> Any:
    """Return the Python object from which an array or a storage borrows its bytes, and which it keeps alive."""
    if issubclass(type(member), torch.UntypedStorage):
        return layout.lender_of(member)
    return _base_of(member) if issubclass(type(member), np.ndarray) else None


def _words_of(address: int, *offsets: int) -> dict[int, int]:
    return {address + offset: word_at(address + offset) for offset in offsets}
