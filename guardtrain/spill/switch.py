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
from guardtrain.spill.buffers import Buffer
from guardtrain.spill.extents import Extent
from guardtrain.spill.native import word_at
from guardtrain.spill.plans import Plan
from guardtrain.spill.references import References, key_of
from guardtrain.spill.transaction import Transaction

_COMPARED_BYTES = 4 * MIB  # at a time, since a file's pages are part of RSS while they are compared

Proofs = dict[Buffer, dict[int, int]]
Freeing = Callable[[], object]


def unused_among(buffers: list[Buffer]) -> list[Buffer]:
    """List the buffers that nothing but their known containers refers to just now."""
    proofs, _ = _prove(buffers, _references_to(buffers))
    return list(proofs)


def switch_over(mapped: list[tuple[Plan, Extent]]) -> list[Buffer]:
    """Have each buffer use its copy in an extent, unless it has changed or come into use. Return those that do."""
    buffers = [buffer for plan, _ in mapped for buffer in plan.offsets]
    references = _references_to(buffers)
    proofs, found = _prove(buffers, references)
    switches = Transaction()
    moved: list[Buffer] = []
    to_free: list[Freeing] = []
    for plan, extent in mapped:
        lifeline = extent.as_storage()
        for buffer in filter(proofs.__contains__, plan.offsets):
            switch = Transaction()
            switch.expect_words(proofs[buffer])
            if plan.is_in_place:
                _map_in_place(switch, buffer, extent, buffer.address - plan.offsets[buffer])
                switch.call(setattr, extent, "free_original", _hand_over(switch, buffer, extent, lifeline))
            else:
                _point_to_copy(switch, buffer, extent.address + plan.offsets[buffer])
                switch.call(to_free.append, _hand_over(switch, buffer, extent, lifeline))
            switch.call(moved.append, buffer)
            switches.attempt(switch)
        if not plan.is_in_place:  # any later, this could undo a thread's write
            switches.call(native.advise, extent.address, extent.size, mmap.MADV_DONTNEED)

    with contextlib.suppress(RuntimeError):  # another thread has changed a container, and nothing has been switched
        everything = Transaction()
        # A thread that takes an object out of its container, and then works on it, leaves its count as it was.
        everything.expect(found, list, references.scan())
        everything.attempt(switches)
        everything.run()
    for free in to_free:
        free()
    return moved


def _references_to(buffers: list[Buffer]) -> References:
    keys = {key_of(member) for buffer in buffers for member in buffer.members.values()}
    return References(chain.from_iterable(buffer.places for buffer in buffers), keys)


def _prove(buffers: list[Buffer], references: References) -> tuple[Proofs, list[int]]:
    """Return the proof of each buffer that has one, and the references that the proofs count on."""
    try:
        found = list(references.scan())
    except RuntimeError:  # another thread has changed a container
        return {}, []
    counts = Counter(found)
    proofs = {buffer: buffer.proof(counts) for buffer in buffers}
    return {buffer: proof for buffer, proof in proofs.items() if proof is not None}, found


def _map_in_place(switch: Transaction, buffer: Buffer, extent: Extent, first_page: int) -> None:
    size = extent.size
    for start in range(0, size, _COMPARED_BYTES):
        length = min(_COMPARED_BYTES, size - start)
        switch.expect(0, native.compare, first_page + start, extent.address + start, length)
        switch.call(native.advise, extent.address + start, length, mmap.MADV_DONTNEED)
    switch.call(native.advise, extent.address, size, mmap.MADV_DONTNEED)  # a fault maps the pages around it too
    switch.expect(first_page, native.move_mapping, extent.address, size, size, native.MREMAP_TO_ADDRESS, first_page)
    switch.call(setattr, extent, "address", first_page)
    switch.call(setattr, extent, "readable", range(buffer.address, buffer.address + buffer.size))


def _point_to_copy(switch: Transaction, buffer: Buffer, copy: int) -> None:
    switch.expect(0, native.compare, buffer.address, copy, buffer.size)
    switch.write_words({word: pointer + copy - buffer.address for word, pointer in buffer.pointers().items()})


def _hand_over(switch: Transaction, buffer: Buffer, extent: Extent, lifeline: torch.UntypedStorage) -> Freeing:
    """Have a buffer's owner keep the extent alive, and not its allocation. Return what frees that allocation."""
    owner = buffer.members[buffer.owner]
    marks = layout.marks()
    if not issubclass(type(owner), torch.UntypedStorage):
        switch.call(native.add_reference, extent)
        switch.call(native.add_reference, extent.capsule)
        switch.write_words({id(owner) + layout.ARRAY_HANDLER: id(extent.capsule)})
        return partial(marks.free_array, buffer.address, buffer.size)
    # The owner and a slice of the lifeline trade their deleters.
    heir = lifeline[0:1]
    from_owner = {layout.STORAGE_DELETER: marks.usual_deleter, layout.STORAGE_CONTEXT: buffer.address}
    words = {}
    for offset, word in from_owner.items():
        words[internals.storage_id(owner) + offset] = word_at(internals.storage_id(heir) + offset)
        words[internals.storage_id(heir) + offset] = word
    switch.write_words(words)
    return [heir].clear
