"""Weighing what the memory consists of, now and then, for the log."""

from collections.abc import Iterable

import torch
from torch.nn.parameter import is_lazy

from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.program import Program
from guardtrain.engine.observe.observer import Observer
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.reports import Account
from guardtrain.profiling.storages import storages_of
from guardtrain.sensing import pacing, spilled
from guardtrain.sensing.process import file_mappings
from guardtrain.torch_internals import without_torch_function

_MOST_HOLDERS = 8  # each is a layer of the chart
_NOT_WEIGHABLE = ("native", "compile")  # a census does not see the bytes of these causes
_TRAINING_STATE = ("parameters", "buffers", "gradients", "optimizer")


class ContentsMeter:
    """Logs the sizes of the training state, of malloc's free space, and of the holders that have been named."""

    def __init__(self, program: Program, observer: Observer) -> None:
        self._program = program
        self._observer = observer
        self._spacing = pacing.RecordSpacing()
        self._pacer = pacing.Pacer(pacing.CONTENTS)
        self._phase_pacer = pacing.Pacer(pacing.HOLDERS)
        self._rates: dict[HolderPath, dict[bool, float]] = {}  # by whether the growth is on the device
        self._too_large: set[HolderPath] = set()
        self._is_wanted = False

    def follow(self, accounts: list[Account]) -> None:
        """Add these growths' holders to the contents. A holder stays there, whether or not it still grows."""
        for account in accounts:
            finding = account.finding
            if not finding.path or finding.is_in_children or finding.cause in _NOT_WEIGHABLE:
                continue
            if finding.path not in self._rates:
                if len(self._rates) >= _MOST_HOLDERS:
                    continue
                self._rates[finding.path] = {}
                self._is_wanted = True
            on_device = account.reading.device != "cpu"
            self._rates[finding.path][on_device] = finding.bytes_per_step or finding.rate

    def weigh_if_due(self, log: RunLog, step: int) -> None:
        """Log the contents, if a holder is new, or memory is at a new height, or they have waited for long enough."""
        steps = self._observer.steps_run
        levels = self._observer.levels_mib()
        if self._spacing.has_risen(levels):
            is_due = pacing.now() >= self._pacer.busy_due_at
        else:
            is_due = self._spacing.has_waited(steps) and pacing.now() >= self._pacer.due_at
        if is_due or self._is_wanted:
            self._pacer.begin()
            self._weigh(log, step)
            self._pacer.end()
            self._spacing.note_record(steps, levels)
            self._is_wanted = False

    def end_phase(self, log: RunLog, step: int) -> None:
        """Log the contents as a phase ends, and again at the next chance, if any holder has been named."""
        if self._rates and not self._is_wanted and pacing.now() >= self._phase_pacer.due_at:
            self._phase_pacer.begin()
            self._weigh(log, step)
            self._phase_pacer.end()
            self._is_wanted = True

    def _weigh(self, log: RunLog, step: int) -> None:
        host = self._observer.host
        device = self._observer.device
        state = self._program.training_state()
        paths = [path for path in self._rates if path not in self._too_large]
        weighed = self._program.weigh(paths, exempt=state.storages) if paths else {}
        held = {path: amounts for path, amounts in weighed.items() if amounts is not None}
        self._too_large |= weighed.keys() - held.keys()

        parts = {name: getattr(state, name).host for name in _TRAINING_STATE}
        parts["parameters"] -= _bytes_in_files(self._program.model.parameters())
        parts["buffers"] -= _bytes_in_files(self._program.model.buffers())
        parts["process"] = host.used - host.workers if host else 0
        in_memory = {path: max(0, amounts.host - spilled.of_holder(path.short)) for path, amounts in held.items()}
        parts["free"] = self._observer.host_free_space(may_be_old=not self._rates)  # a holder may have been emptied
        holders = self._holders(in_memory, on_device=False)
        log.add_to_series(step, "contents", device="host", parts=_in_mib(parts), holders=holders)
        if device is None:
            return
        parts = {name: getattr(state, name).device for name in _TRAINING_STATE}
        parts["process"] = device.allocated
        holders = self._holders({path: amounts.device for path, amounts in held.items()}, on_device=True)
        log.add_to_series(step, "contents", device=device.device.type, parts=_in_mib(parts), holders=holders)

    def _holders(self, sizes: dict[HolderPath, float], *, on_device: bool) -> dict[str, tuple[float, float]]:
        """Return the size and the rate, in MiB, of each holder that has bytes on that side, or has grown there."""
        return {
            path.short: (_mib(size), self._rates[path].get(on_device, 0.0) / MIB)
            for path, size in sizes.items()
            if size or on_device in self._rates[path]
        }


def _bytes_in_files(tensors: Iterable[torch.Tensor]) -> int:
    """Add up the frozen tensors that are mapped, as by ``torch.load(mmap=True)``, and so are no part of `used`."""
    with without_torch_function():
        frozen = [tensor for tensor in tensors if tensor.is_cpu and not tensor.requires_grad and not is_lazy(tensor)]
        storages = (storage for tensor in frozen for storage in storages_of(tensor))
        borrowed = {storage.data_ptr(): storage.nbytes() for storage in storages if not storage.resizable()}
    mappings = file_mappings() if borrowed else []
    return sum(size for address, size in borrowed.items() if any(address in mapping for mapping in mappings))


def _in_mib(sizes: dict[str, float]) -> dict[str, float]:
    return {name: _mib(size) for name, size in sizes.items() if size > 0}


def _mib(size: float) -> float:
    return round(size / MIB, 3)
