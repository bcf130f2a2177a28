"""Weighing what the memory consists of, now and then, for the log."""

from collections.abc import Iterable, Iterator

import torch
from torch.nn.parameter import is_lazy

from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.program import Program
from guardtrain.engine.observe.observer import Observer
from guardtrain.log.write.series_buffer import SeriesBuffer
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.reports import Account
from guardtrain.profiling.storages import storages_of
from guardtrain.sensing import pacing, spilled
from guardtrain.sensing.process import file_mappings
from guardtrain.torch_internals import without_torch_function

_MOST_HOLDERS = 8  # each is a layer of the chart
_NOT_WEIGHABLE = ("native", "compile")  # a census does not see the bytes of these causes
_MOVE_SHARE = 0.04  # of the highest level; a reader could not tell whose a larger move between two weighings was
_TRAINING_STATE = ("parameters", "buffers", "gradients", "optimizer")


class ContentsMeter:
    """Logs the sizes of the training state, of malloc's free space, and of the holders that have been named.

    Args:
        sparseness: How many times fewer weighings are wanted.
    """

    def __init__(self, program: Program, observer: Observer, sparseness: int = 1) -> None:
        self._program = program
        self._observer = observer
        self._spacing = pacing.RecordSpacing(sparseness)
        self._pacer = pacing.Pacer(pacing.CONTENTS)
        self._phase_pacer = pacing.Pacer(pacing.HOLDERS)
        self._rates: dict[HolderPath, dict[bool, float]] = {}  # by whether the growth is on the device
        self._too_large: set[HolderPath] = set()
        self._is_wanted = False
        self._weighed_at = 0  # the count of steps at the last weighing
        self._levels = (0, 0)  # at the last weighing
        self._held: dict[HolderPath, tuple[float, float]] = {}  # the bytes on the host and on the device then
        self._are_holders_still = False

    @property
    def has_holders(self) -> bool:
        """Whether any holder has been named."""
        return bool(self._rates)

    @property
    def has_unweighed_holders(self) -> bool:
        """Whether a holder has been named since the last weighing."""
        return bool(self._rates.keys() - self._held.keys() - self._too_large)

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

    def weigh_if_due(self, log: SeriesBuffer, step: int) -> None:
        """Log the contents after a step, if a holder is new, or they may have changed, or have waited long enough."""
        if self._has_moved() or self._may_have_grown_unseen():
            is_due = pacing.now() >= self._pacer.busy_due_at
        else:
            is_due = self._spacing.has_waited(self._observer.steps_run) and pacing.now() >= self._pacer.due_at
        if is_due or self._is_wanted:
            self._weigh(log, step, self._pacer, batches=None)
            self._is_wanted = False

    def weigh_if_moved(self, log: SeriesBuffer, step: int) -> None:
        """Log the contents after a validation batch, if memory has moved."""
        if self._has_moved() and pacing.now() >= self._pacer.busy_due_at:
            self.weigh_between_steps(log, step)

    def weigh_between_steps(self, log: SeriesBuffer, step: int) -> None:
        """Log the contents now, which is after that step's point."""
        self._weigh(log, step, self._pacer, batches=log.validation_batches)

    def end_phase(self, log: SeriesBuffer, step: int) -> None:
        """Log the contents as a phase ends, and again after the next step, if any holder has been named."""
        if self._rates and pacing.now() >= self._phase_pacer.due_at:
            self._weigh(log, step, self._phase_pacer, batches=log.validation_batches)
            self._is_wanted = True

    def _has_moved(self) -> bool:
        """Tell whether memory is at a new height, or has moved much in either direction while a holder is named."""
        levels = self._observer.levels_mib()
        if self._spacing.has_risen(levels):
            return True
        moves = zip(levels, self._levels, self._spacing.highest, strict=True)
        return bool(self._rates) and any(abs(now - then) > max(1, _MOVE_SHARE * top) for now, then, top in moves)

    def _may_have_grown_unseen(self) -> bool:
        """Tell whether the holders' rates add up to a large move. What refills malloc's free space moves no level."""
        if self._are_holders_still:
            return False
        rate = sum(rates.get(False, 0.0) for rates in self._rates.values()) / MIB
        highest_on_host, _ = self._spacing.highest
        return rate * (self._observer.steps_run - self._weighed_at) > _MOVE_SHARE * highest_on_host

    def _weigh(self, log: SeriesBuffer, step: int, pacer: pacing.Pacer, *, batches: int | None) -> None:
        """Log the contents, on that pacer's budget. A weighing between two steps has the validation `batches`."""
        held_before = self._held
        pacer.begin()
        for fields in self._contents():
            log.add_to_series(step, "contents", **fields, batches=batches)
        pacer.end()
        if self._observer.steps_run > self._weighed_at:
            self._are_holders_still = bool(held_before) and self._held == held_before
        self._weighed_at = self._observer.steps_run
        self._levels = self._observer.levels_mib()
        self._spacing.note_record(self._weighed_at, self._levels)

    def _contents(self) -> Iterator[dict[str, object]]:
        """Yield the fields of the host's record, and of the device's."""
        host = self._observer.host
        device = self._observer.device
        state = self._program.training_state()
        paths = [path for path in self._rates if path not in self._too_large]
        if spilled.of_holder(spilled.RESTORED):
            paths = []  # it is not known which of them have those bytes, which are not in memory
        weighed = self._program.weigh(paths, exempt=state.storages) if paths else {}
        held = {path: amounts for path, amounts in weighed.items() if amounts is not None}
        self._too_large |= weighed.keys() - held.keys()
        self._held = {path: (amounts.host, amounts.device) for path, amounts in held.items()}

        parts = {name: getattr(state, name).host for name in _TRAINING_STATE}
        parts["parameters"] -= _bytes_in_files(self._program.model.parameters())
        parts["buffers"] -= _bytes_in_files(self._program.model.buffers())
        parts["process"] = host.used - host.workers if host else 0
        in_memory = {path: max(0, amounts.host - spilled.of_holder(path.short)) for path, amounts in held.items()}
        parts["free"] = self._observer.host_free_space(may_be_old=not self._rates)  # a holder may have been emptied
        holders = self._holders(in_memory, on_device=False)
        yield {"device": "host", "parts": _in_mib(parts), "holders": holders}
        if device is None:
            return
        parts = {name: getattr(state, name).device for name in _TRAINING_STATE}
        parts["process"] = device.allocated
        holders = self._holders({path: amounts.device for path, amounts in held.items()}, on_device=True)
        yield {"device": device.device.type, "parts": _in_mib(parts), "holders": holders}

    def _holders(self, sizes: dict[HolderPath, float], *, on_device: bool) -> dict[str, tuple[float, float]]:
        """Return the size and the rate, in MiB, of each holder that has had bytes on that side, or has grown there."""
        holders = {}
        for path, size in sizes.items():
            rates = self._rates[path]
            if size or on_device in rates:
                holders[path.short] = (_mib(size), rates.setdefault(on_device, 0.0) / MIB)
        return holders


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
