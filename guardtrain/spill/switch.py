"""Switching buffers over to their copies in extents, in one transaction."""

import contextlib
import mmap
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain

import torch

from guardtrain import torch_internals as internals
from guardtrain.common.sizes import MIB
from guardtrain.spill import layout, native
from guardtrain.spill.buffers import Buffer, Proof
from guardtrain.spill.extents import Extent
from guardtrain.spill.native import word_at
from guardtrain.spill.plans import Plan
from guardtrain.spill.references import References, key_of
from guardtrain.spill.transaction import Transaction

_COMPARED_BYTES = 4 * MIB  # at a time, since a file's pages are part of RSS while they are compared

Freeing = Callable[[], None]


def prove_unused(buffers: list[Buffer]) -> dict[Buffer, Proof]:
    """Return the proof for each of the buffers that nothing but its known containers refers to just now."""
    try:
        counts = Counter(_references_to(buffers).scan())
    except RuntimeError:  # another thread has changed a container
        return {}
    proofs = {buffer: buffer.proof(counts) for buffer in buffers}
    return {buffer: proof for buffer, proof in proofs.items() if proof is not None}


def switch_over(mapped: list[tuple[Plan, Extent]], proofs: dict[Buffer, Proof]) -> list[Buffer]:
    """Have each buffer use its copy in an extent, unless it has changed or come into use. Return those that do."""
    buffers = [buffer for plan, _ in mapped for buffer in plan.offsets]
    references = _references_to(buffers)
    counted_on = sorted(chain.from_iterable(proofs[buffer].references for buffer in buffers))
    switches = Transaction()
    moved: list[Buffer] = []
    to_free: list[Freeing] = []
    for plan, extent in mapped:
        lifeline = extent.as_storage()
        for buffer in plan.offsets:
            hand_over, free = _hand_over(buffer, extent, lifeline)
            switch = Transaction()
            switch.expect_words(proofs[buffer].words)
            buffer.expect_same_size(switch)
            if plan.is_in_place:
                _map_in_place(switch, buffer, extent, buffer.address - plan.offsets[buffer], free)
            else:
                _point_to_copy(switch, buffer, proofs[buffer], extent.address + plan.offsets[buffer])
                switch.call(to_free.append, free)
            switch.steps += hand_over.steps
            switch.call(moved.append, buffer)
            switches.attempt(switch)
        if not plan.is_in_place:  # any later, this could undo a thread's write
            switches.call(native.advise, extent.address, extent.size, mmap.MADV_DONTNEED)

    with contextlib.suppress(RuntimeError):  # another thread has changed a container, and nothing has been switched
        everything = Transaction()
        # A thread that takes an object out of its container, and then works on it, leaves its count as it was.
        everything.expect(counted_on, sorted, references.scan())
        everything.attempt(switches)
        everything.run()
    for free in to_free:
        free()
    return moved


def _references_to(buffers: list[Buffer]) -> References:
    keys = {key_of(member) for buffer in buffers for member in buffer.members.values()}
    return References(chain.from_iterable(buffer.places for buffer in buffers), keys)


def _map_in_place(switch: Transaction, buffer: Buffer, extent: Extent, first_page: int, free: Freeing) -> None:
    for start in range(0, extent.size, _COMPARED_BYTES):
        length = min(_COMPARED_BYTES, extent.size - start)
        switch.expect(0, native.compare, first_page + start, extent.address + start, length)
        switch.call(native.advise, extent.address + start, length, mmap.MADV_DONTNEED)
    switch.call(native.advise, extent.address, extent.size, mmap.MADV_DONTNEED)  # a fault maps the pages around it too
    extent.lie_over(switch, range(buffer.address, buffer.address + buffer.size), first_page, free)


def _point_to_copy(switch: Transaction, buffer: Buffer, proof: Proof, copy: int) -> None:
    switch.expect(0, native.compare, buffer.address, copy, buffer.size)
    switch.write_words({word: pointer + copy - buffer.address for word, pointer in proof.pointers.items()})


def _hand_over(buffer: Buffer, extent: Extent, lifeline: torch.UntypedStorage) -> tuple[Transaction, Freeing]:
    """Return the steps after which a buffer's owner keeps the extent alive, and what then frees its old allocation."""
    owner = buffer.members[buffer.owner]
    steps = Transaction()
    if issubclass(type(owner), torch.UntypedStorage):
        # The owner and a slice of the lifeline trade their deleters.
        heir = lifeline[0:1]
        words = {}
        for offset in (layout.STORAGE_DELETER, layout.STORAGE_CONTEXT):
            owners = internals.storage_id(owner) + offset
            heirs = internals.storage_id(heir) + offset
            words[owners] = word_at(heirs)
            words[heirs] = buffer.ownership[owners]
        steps.write_words(words)
        return steps, [heir].clear
    steps.call(native.add_reference, extent)
    if buffer.in_bytes is not None:
        steps.write_words({buffer.owner + layout.ARRAY_BASE: id(extent)})
        return steps, partial(native.drop_reference, buffer.in_bytes)
    steps.call(native.add_reference, extent.capsule)
    steps.write_words({buffer.owner + layout.ARRAY_HANDLER: id(extent.capsule)})
    return steps, partial(layout.marks().free_array, buffer.address, buffer.size)
