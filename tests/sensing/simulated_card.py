"""A SIMULATED CUDA device, since none is present. It answers torch.cuda's queries in torch's own layout.

Its tensors are untouched host tensors, so they take address space and next to no memory.
"""

import mmap
import sys
import traceback
import weakref

import torch

from guardtrain import torch_internals
from guardtrain.common.sizes import GIB, MIB
from guardtrain.diagnosis import program
from guardtrain.diagnosis.census import tensors


class SimulatedCard:
    total, context = 8 * GIB, 600 * MIB

    def __init__(self, monkeypatch, clock):
        self.options, self._clock = {}, clock
        self.allocated = self.peak = self.retries = self.stranded = self.emptied = self.pool = 0
        self.counts_pools, self.are_graphs_alive = True, False
        self.reserved = 2 * MIB
        self.fraction = 1.0
        self._addresses, self.is_recording = {}, False
        answers = {
            # torch itself must not believe in the card, or dynamo would reach for it.
            "is_initialized": lambda: sys._getframe(1).f_globals["__name__"].startswith("guardtrain"),
            "current_device": lambda: 0,
            "memory_stats_as_nested_dict": self._stats,
            "mem_get_info": self._ask_driver,
            "get_per_process_memory_fraction": lambda device: self.fraction,
            "get_allocator_backend": lambda: "native",
            "empty_cache": self._empty_cache,
            **dict.fromkeys(("synchronize", "reset_peak_memory_stats", "reset_max_memory_allocated"), self._forbidden),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer, raising=False)
        monkeypatch.setattr(torch_internals, "allocator_snapshot", self._snapshot)
        monkeypatch.setattr(torch_internals, "is_recording_allocations", lambda: self.is_recording)
        monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", self._record)
        for module in (program, tensors):
            monkeypatch.setattr(module, "is_on_device", lambda tensor: tensor.data_ptr() in self._addresses)

    def block(self, mib):
        size = int(mib * MIB)
        if self.context + self.pool + self.allocated + size > self.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {mib:.2f} MiB.")
        tensor = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        stack = traceback.walk_stack(sys._getframe(1)) if self.is_recording else ()
        frames = [{"filename": at.f_code.co_filename, "line": line, "name": at.f_code.co_name} for at, line in stack]
        self._addresses[tensor.data_ptr()] = {"size": size, "state": "active_allocated", "frames": frames}
        self.allocated += size
        self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.pool + self.allocated)
        weakref.finalize(tensor, self._free, tensor.data_ptr(), size)
        return tensor

    def fill(self, share, cached=False):
        size = share * self.total - self.context
        if not cached:
            return self.block((size - self.allocated) / MIB)
        self.reserved = max(self.reserved, int(size))
        return None

    def record_graph(self, mib):
        """Its tensors are freed as the recording ends, into a pool that only its replays can use."""
        self.block(mib)
        self.pool, self.are_graphs_alive = self.pool + int(mib * MIB), True

    def take_from_driver(self, mib):
        self.context += mib * MIB

    def _ask_driver(self, device):
        self._clock.spend(0.0005)  # a driver is slow to answer, which the sensor's budget has to allow for
        return self.total - self.context - self.reserved, self.total

    def _free(self, address, size):
        del self._addresses[address]
        self.allocated -= size

    def _record(self, enabled="all", **options):
        self.is_recording = enabled is not None

    def _snapshot(self):
        shared = {"device": 0, "segment_pool_id": (0, 0), "blocks": list(self._addresses.values())}
        private = {"device": 0, "segment_pool_id": (0, 1), "total_size": self.pool, "allocated_size": 0, "blocks": []}
        return {"segments": [shared, *[private] * bool(self.pool)]}

    def _empty_cache(self):
        self.pool *= self.are_graphs_alive
        self.reserved, self.emptied = max(self.pool + self.allocated, 2 * MIB), self.emptied + 1

    def _forbidden(self, *args):
        raise AssertionError("the guard must not synchronise, or reset the peak")

    def _stats(self, device):
        def pools(current, peak):
            stat = {"current": current, "peak": peak, "allocated": peak, "freed": peak - current}
            return {"all": stat, "large_pool": stat, "small_pool": dict.fromkeys(stat, 0)}

        in_use = pools(self.allocated, self.peak)
        by_pool = {(0, 1): pools(self.pool, self.pool)} if self.pool else {}
        return {
            **({"reserved_bytes_by_private_pools": by_pool} if self.counts_pools else {}),  # older torch does not
            **dict.fromkeys(("allocated_bytes", "active_bytes", "requested_bytes"), in_use),
            "reserved_bytes": pools(self.reserved, self.reserved),
            "inactive_split_bytes": pools(self.stranded, self.stranded),
            "num_alloc_retries": self.retries,
            "num_ooms": 0,
        }
