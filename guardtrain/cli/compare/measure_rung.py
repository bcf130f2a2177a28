"""What `compare` does in its child processes: choosing the rungs, and measuring one."""

import dataclasses
from typing import Any

import torch

from guardtrain.cli.backends import default_device, other_backends, why_unusable
from guardtrain.cli.compare.meter import Meter
from guardtrain.cli.compare.workload import Workload, load, moved, tensors_within
from guardtrain.cli.errors import CommandError
from guardtrain.compiling.ladder import Ladder
from guardtrain.compiling.rungs import EAGER, Rung, parse_rung
from guardtrain.compiling.user_compiled import find_user_compiled

_ALWAYS = ("eager", "inductor", "inductor:reduce-overhead", "inductor:max-autotune")


def plan(path: str, function: str, rungs: list[str] | None, device: str | None) -> dict[str, Any]:
    """Check the user's input before any time is spent on it, and fill in the defaults."""
    chosen = _check_device(device)
    built_in, others = set(torch.compiler.list_backends(exclude_tags=())), other_backends()
    workload = load(path, function)
    if part := find_user_compiled(workload.module):
        raise CommandError(f"{function} returned a module in which {part} is compiled already. Return it uncompiled.")
    if rungs is None:
        registered = sorted(set(torch.compiler.list_backends(exclude_tags=())) - built_in)
        rungs = [*_ALWAYS, *(name for name in others if why_unusable(name, chosen) is None), *registered]
    try:
        eager = [name for name in rungs if parse_rung(name, "--rungs") == EAGER]
    except ValueError as error:
        raise CommandError(str(error)) from None
    return {"rungs": rungs, "eager": eager[0] if eager else None, "device": str(chosen)}


def measure(path: str, function: str, rung: str, device: str, forward_only: bool) -> dict[str, Any]:
    target = torch.device(device)
    if target.type in ("cuda", "xpu"):
        getattr(torch, target.type).set_device(target)
    workload = load(path, function)
    chosen, meter = parse_rung(rung), Meter(target, cycle=len(workload.batches or [None]))
    if workload.batches is None:
        ladder: Ladder | None = _run_plain(workload, chosen, meter, target, forward_only)
    else:
        from guardtrain.cli.compare.metered_run import run_metered

        ladder = run_metered(workload.module, workload.batches, chosen, meter, device=target, forward_only=forward_only)
    if ladder is None or not meter.is_done:
        raise CommandError("the module stopped the Trainer before it had been measured")
    if ladder.is_idle:
        raise CommandError("nothing was compiled: the step calls no module that torch.compile can trace")
    result = meter.result()
    return dataclasses.asdict(dataclasses.replace(result, compile_seconds=0.0) if chosen == EAGER else result)


def _run_plain(workload: Workload, rung: Rung, meter: Meter, device: torch.device, forward_only: bool) -> Ladder:
    module = workload.module.to(device)
    if forward_only:
        module.eval()
    args, kwargs = moved(workload.args, device), moved(workload.kwargs, device)
    ladder = Ladder(module, [rung])
    ladder.install()
    with torch.set_grad_enabled(not forward_only):
        while not meter.is_done:
            ladder.begin_batch()
            meter.begin()
            _step(module, args, kwargs)
            meter.end()
    return ladder


def _step(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    outputs = module(*args, **kwargs)
    if torch.is_grad_enabled():
        sums = [each.sum() for each in tensors_within(outputs) if each.requires_grad]
        if not sums:
            raise CommandError("no output requires a gradient, so there is no backward. Use --forward-only.")
        torch.autograd.backward(sums)
        module.zero_grad()
        for each in tensors_within((args, kwargs)):
            each.grad = None


def _check_device(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    counts = {kind: getattr(torch, kind).device_count() for kind in ("cuda", "xpu", "mps")}
    present = ["cpu", *(f"{kind}:{index}" for kind, count in counts.items() for index in range(count))]
    wanted = name.strip().lower()
    for candidate in (wanted, f"{wanted}:0"):
        if candidate in present:
            return torch.device(candidate)
    raise CommandError(f"--device={name!r} is not a device of this machine. Use {', '.join(present)}.")
