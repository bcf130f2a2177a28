"""Two worlds that are built and changed alike, of which one is spilled now and then. They must never differ.

python -m tests.spill.twins FIRST_SEED COUNT
"""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import gc
import io
import os
import pickle
import random
import resource
import sys
import threading
import types
import zlib

import numpy as np
import torch

from guardtrain.sensing import heap, spilled
from guardtrain.spill.layout import USE_COUNT
from tests.spill.support import Keeper, moved_by, spill

COUNTS = (3, 70, 300, 1021, 5000, 40_000, 140_000, 300_000)  # the last two may stay in place
TENSOR_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.int64, torch.bool, torch.complex64)
ARRAY_TYPES = ("f4", "f8", ">i2", "u1", "c16", "M8[s]", "S3", "i1,f8", "O")


@dataclasses.dataclass(slots=True)
class Record:
    value: object


def new_tensor(dice, dtype=None):
    count = dice.choice(COUNTS)
    return ((torch.arange(2 * count) * dice.randrange(1, 99)) % 113).to(dtype or dice.choice(TENSOR_TYPES))


def new_array(dice, dtype=None):
    dtype = dtype or dice.choice(ARRAY_TYPES)
    count = dice.choice(COUNTS[:4] if dtype in ("O", "S3") else COUNTS)
    array = (np.arange(2 * count) * dice.randrange(1, 99) % 113).astype(dtype)
    return np.asfortranarray(array.reshape(2, -1)) if dice.random() < 0.2 else array


def with_views(dice):
    tensor = new_tensor(dice)
    return [tensor.view(2, -1).t(), tensor[1::3], tensor[2:3].expand(5), tensor.detach(), tensor[:0]][
        dice.randrange(4) :
    ]


def with_array_views(dice):
    array = new_array(dice)
    return [array, array[::-3], array.T[1:], array[:0]][dice.randrange(3) :]


def tensor_and_its_array(dice):
    tensor = new_tensor(dice, torch.float32)
    return [tensor, tensor.numpy()[1:], torch.from_numpy(tensor.numpy())][dice.randrange(3) :]


def array_and_its_tensor(dice):
    array = new_array(dice, "f8")
    return [array, torch.from_numpy(array), torch.from_numpy(array)[1:].numpy()][dice.randrange(3) :]


def with_a_raw_pointer(dice):
    array = new_array(dice, "f4").ravel().copy()
    tensor = new_tensor(dice, torch.float32)
    windows = np.lib.stride_tricks.sliding_window_view(array, 2)
    through_a_buffer = np.frombuffer(memoryview(array), "f4")
    through_a_slice = torch.empty(0).set_(tensor.untyped_storage()[4:16])
    return [array, tensor, dice.choice([windows, through_a_buffer, np.from_dlpack(tensor), through_a_slice])]


def with_a_graph(dice):
    weight = torch.nn.Parameter(torch.full((1,), dice.random()))
    given = new_tensor(dice, torch.float32) / 113
    hidden = (given * weight).tanh()
    return [weight, (hidden * hidden).sum(), *dice.choice([[], [given], [hidden.detach()]])]


def in_inference_mode(dice):
    with torch.inference_mode():
        tensor = new_tensor(dice)
        return [tensor, tensor[1:]]


MAKERS = (
    lambda dice: [new_tensor(dice)],
    lambda dice: [new_array(dice)],
    lambda dice: 2 * [new_tensor(dice)],
    lambda dice: [pickle.loads(pickle.dumps(new_array(dice)))],
    with_views,
    with_array_views,
    tensor_and_its_array,
    array_and_its_tensor,
    with_a_raw_pointer,
    with_a_graph,
    in_inference_mode,
)
WRAPPERS = (
    lambda value: [value],
    lambda value: {"output": ({1.5: value},)},
    lambda value: collections.deque([value]),
    Record,
    lambda value: types.SimpleNamespace(value=[value]),
)


def unwrap(entry):
    while not isinstance(entry, (torch.Tensor, np.ndarray)):
        if isinstance(entry, dict):
            entry = next(iter(entry.values()))
        else:
            entry = entry.value if hasattr(entry, "value") else entry[0]
    return entry


def describe(value):
    if isinstance(value, np.ndarray):
        contents = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        flags = (value.flags.owndata, value.flags.writeable, value.flags.aligned, value.base is None)
        return type(value), value.dtype, value.shape, value.strides, flags, zlib.crc32(contents)
    storage = value.untyped_storage()
    contents = value.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
    version = None if value.is_inference() else value._version
    flags = (storage.resizable(), storage.nbytes(), storage.is_shared(), version, value._base is None)
    return type(value), value.dtype, value.shape, value.stride(), flags, zlib.crc32(contents.numpy())


class World(Keeper):
    """`kept` is what is spilled. `elsewhere` has aliases of it, and `hidden` some that no search finds."""

    def __init__(self, seed):
        super().__init__()
        self.dice = random.Random(seed)
        self.elsewhere = []
        self.hidden = np.empty(0, object)
        self.outcomes = []

    def values(self):
        return [*map(unwrap, self.kept), *self.elsewhere, *(box[0] for box in self.hidden)]

    def state(self):
        return list(map(describe, self.values())), self.outcomes

    def act(self):
        acts = [self.add] * 4 + [self.write, self.write, self.resize, self.free, self.copy, self.backward, self.calloc]
        act = self.dice.choice(acts) if self.kept else self.add
        try:
            self.outcomes.append(act())
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            self.outcomes.append(type(error))

    def add(self):
        for value in self.dice.choice(MAKERS)(self.dice):
            where = self.dice.random()
            if where < 0.85:
                self.kept.append(self.dice.choice(WRAPPERS)(value))
            elif where < 0.95:
                self.elsewhere.append(value)
            else:
                self.hidden = np.append(self.hidden, np.array([None]))
                self.hidden[-1] = [value]

    def write(self):
        value = self.dice.choice(self.values())
        value[:: self.dice.choice([1, 7, 2000])] = self.dice.randrange(2)

    def resize(self):
        entry = self.dice.choice(self.kept)
        factor = self.dice.choice([0.5, 1.5, 3])
        if isinstance(value := unwrap(entry), torch.Tensor):
            storage_users = ctypes.c_uint32.from_address(value.untyped_storage()._cdata + USE_COUNT).value
            if value._use_count() == 1 and storage_users == 2:  # or an alias would be left dangling, in both worlds
                count = value.numel()
                if value.untyped_storage().resizable() and value.is_contiguous() and not value.is_inference():
                    value.resize_(int(factor * count))[count:] = 1
        elif value.flags.owndata and ctypes.c_uint32.from_address(id(value)).value == 2:  # its entry and `value`
            value.resize(int(factor * value.size), refcheck=False)

    def free(self):
        start = self.dice.randrange(len(self.kept))
        del self.kept[start : start + self.dice.choice([1, 3, 100])]

    def copy(self):
        value = self.dice.choice(self.values())
        if isinstance(value, np.ndarray):
            return describe(pickle.loads(pickle.dumps(value)))[-1]
        file = io.BytesIO()
        torch.save(value.detach(), file)
        file.seek(0)
        return describe(torch.load(file))[-1], describe(copy.deepcopy(value.detach()))[-1]

    def backward(self):
        losses = [value for value in self.values() if getattr(value, "grad_fn", None)]
        weights = [value for value in self.values() if isinstance(value, torch.nn.Parameter)]
        grads = torch.autograd.grad(sum(losses), weights, retain_graph=True, allow_unused=True) if losses else ()
        return [repr(grad) if grad is None else grad.numpy().tobytes() for grad in grads]

    def calloc(self):
        heap.give_back()
        return not any(np.zeros(count).any() for count in COUNTS[-4:])


def fork_and_compare(world, twin):
    """The child keeps the values of the fork, whatever its parent writes or frees. Its own writes stay its own."""
    before = twin.state()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reader, 1)
            is_same = world.state() == before
            for _ in range(6):
                world.act()
            world.kept.clear()
            os._exit(0 if is_same else 1)
        finally:
            os._exit(2)
    for _ in range(6):
        world.act()
        twin.act()
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(reader)
    os.close(writer)


@contextlib.contextmanager
def a_thread_that_writes(counters):
    """It adds 1 to each counter in turn, and takes some out of their list meanwhile. No addition may be lost."""
    additions = [0] * len(counters)
    before = [float(counter[0]) for counter in counters]
    must_end = threading.Event()

    def write(dice):
        while not must_end.wait(dice.choice([0, 0, 1e-3])):
            index = dice.randrange(len(counters))
            counter = counters[index]
            if dice.random() < 0.5:
                counters[index] = None
            counter += 1
            counters[index] = counter
            del counter
            additions[index] += 1

    thread = threading.Thread(target=write, args=(random.Random(0),))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        must_end.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert all(
        (counter == start + count).all() for counter, start, count in zip(counters, before, additions, strict=True)
    )


@contextlib.contextmanager
def files_of_at_most(size):
    """A write beyond that size is cut short and then fails, as on a full disk."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def spill_with_trouble(world, dice):
    trouble = dice.random()
    if trouble < 0.15:
        with files_of_at_most(dice.choice([0, 5000, 1_500_000])):
            return spill(world)
    if trouble < 0.4:
        counters = [make(count) for make in (torch.zeros, np.zeros) for count in (300, 5000, 100_000, 400_000)]
        world.kept.append(counters)
        with a_thread_that_writes(counters):
            outcome = spill(world)
        world.kept.pop()
        return outcome
    return spill(world, grown=dice.choice([0, 2**40]))


def live(seed, rounds=4):
    """Return the bytes that were moved."""
    dice = random.Random(seed)
    on_disk = spilled.total()
    world = World(seed)
    twin = World(seed)
    moved = 0
    for _ in range(rounds):
        for _ in range(12):
            world.act()
            twin.act()
        identities = list(map(id, world.values()))
        moved += moved_by(spill_with_trouble(world, dice))
        assert list(map(id, world.values())) == identities
        assert world.state() == twin.state()
        if dice.random() < 0.25:
            fork_and_compare(world, twin)
            assert world.state() == twin.state()
    del world
    gc.collect(1)
    assert spilled.total() == on_disk
    return moved


if __name__ == "__main__":
    gc.freeze()
    first, count = map(int, sys.argv[1:])
    print(heap.allocator_name(), sum(live(seed) for seed in range(first, first + count)))
