"""Weighing what the memory consists of, now and then, for the log."""

import math
from collections.abc import Iterable

import torch
from torch.nn.parameter import is_lazy

from guardtrain.common.sizes import MIB
from guardtrain.diagnosis.program import Program
from guardtrain.engine.observe.observer import Observer
from guardtrain.engine.publish.spacing import Spacing
from guardtrain.log.write.run_log import RunLog
from guardtrain.policy.findings import HolderPath
from guardtrain.policy.reports import Account
from guardtrain.profiling.storages import storages_of
from guardtrain.sensing import pace
from guardtrain.sensing.mapped_files import file_mappings
from guardtrain.torch_internals import without_torch_function

_MOST_HOLDERS = 8
_NOT_WEIGHABLE = ("native", "compile")  # a census does not see their bytes


class ContentsMeter:
    """A weighing has a time budget, which is larger while memory reaches new heights."""

    def __init__(self, program: Program, observer: Observer) -> None:
        self._program, self._observer = program, observer
        self._spacing = Spacing()
        self._calm, self._rising = pace.Pace(share=0.0001, busy_share=0.002), pace.Pace(share=0.02)
        self._at_phases = pace.Pace(share=0.001, busy_share=0.1)
        self._rates: dict[HolderPath, dict[bool, float]] = {}  # by whether it is on the device
        self._too_large: set[HolderPath] = set()
        self._is_due = False

    def follow(self, accounts: list[Account]) -> None:
        """A holder stays among the contents once it has been named, whether or not it still grows."""
        for account in accounts:
            finding, path = account.finding, account.finding.path
            is_weighable = path is not None and not finding.is_in_children and finding.cause not in _NOT_WEIGHABLE
            if path and is_weighable and (path in self._rates or len(self._rates) < _MOST_HOLDERS):
                self._is_due |= path not in self._rates
                on_device = account.reading.device != "cpu"
                self._rates.setdefault(path, {})[on_device] = finding.bytes_per_step or finding.rate

    def look(self, log: RunLog, step: int) -> None:
        steps, levels = self._observer.steps_run, self._observer.levels_mib()
        if self._spacing.has_risen(levels):
            due_at = self._rising.due_at
        else:
            due_at = self._calm.due_at if self._spacing.has_waited(steps) else math.inf
        if self._is_due or (due_at < math.inf and pace.now() >= due_at):
            self._weigh_within(log, step, self._calm, self._rising)
            self._spacing.note(steps, levels)
            self._is_due = False

    def end_phase(self, log: RunLog, step: int) -> None:
        """The next `look` weighs too."""
        if self._rates and not self._is_due and pace.now() >= self._at_phases.due_at:
            self._weigh_within(log, step, self._at_phases)
            self._is_due = True

    def _weigh_within(self, log: RunLog, step: int, *budgets: pace.Pace) -> None:
        for budget in budgets:
            budget.begin()
        self._weigh(log, step)
        for budget in budgets:
            budget.end()

    def _weigh(self, log: RunLog, step: int) -> None:
        state, device = self._program.training_state(), self._observer.device
        own = host.used - host.workers if (host := self._observer.host) else 0
        paths = [each for each in self._rates if each not in self._too_large]
        weighed = self._program.weigh(paths, exempt=state.storages) if paths else {}
        held = {path: amounts for path, amounts in weighed.items() if amounts is not None}
        self._too_large |= weighed.keys() - held.keys()
        training = {name: getattr(state, name) for name in ("parameters", "buffers", "gradients", "optimizer")}
        for on_device in (False, True) if device else (False,):
            parts = {name: each.device if on_device else each.host for name, each in training.items()}
            parts["process"] = device.allocated if device and on_device else own
            if not on_device:
                parts["parameters"] -= _in_files(self._program.model.parameters())
                parts["buffers"] -= _in_files(self._program.model.buffers())
                parts["free"] = self._observer.host_free_space(may_be_old=not self._rates)  # a holder may be emptied
            holders = {
                path.short: (_mib(size), self._rates[path].get(on_device, 0.0) / MIB)
                for path, amounts in held.items()
                if (size := amounts.device if on_device else amounts.host) or on_device in self._rates[path]
            }
            kind = device.device.type if device and on_device else "host"
            sizes = {name: _mib(size) for name, size in parts.items() if size > 0}
            log.add_to_series(step, "contents", device=kind, parts=sizes, holders=holders)


def _in_files(tensors: Iterable[torch.Tensor]) -> int:
    """The bytes of the frozen ones that are mapped, as by ``torch.load(mmap=True)``, and so no part of `used`."""
    with without_torch_function():
        frozen = [each for each in tensors if each.is_cpu and not each.requires_grad and not is_lazy(each)]
        storages = (storage for each in frozen for storage in storages_of(each))
        borrowed = {each.data_ptr(): each.nbytes() for each in storages if not each.resizable()}
    mappings = file_mappings() if borrowed else []
    return sum(size for address, size in borrowed.items() if any(address in each for each in mappings))


def _mib(size: float) -> float:
    return round(size / MIB, 3)
