"""The work of `compare` in its child processes: choosing the rungs, and measuring one."""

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

_USUAL_RUNGS = ("eager", "inductor", "inductor:reduce-overhead", "inductor:max-autotune")


def plan(path: str, function: str, rungs: list[str] | None, device: str | None) -> dict[str, Any]:
    """Check the user's input before any time is spent on it, and fill in the defaults.

    Returns:
        The ``rungs`` to measure, the name of ``eager`` among them or None, and the ``device``.
    """
    chosen_device = _check_device(device)
    # These are listed before the user's file runs, since it may register backends of its own.
    built_in = _all_backends()
    others = other_backends()
    workload = load(path, function)
    if compiled := find_user_compiled(workload.module):
        raise CommandError(
            f"{function} returned a module in which {compiled} is compiled already. Return it uncompiled."
        )
    if rungs is None:
        registered = sorted(_all_backends() - built_in)
        usable = [name for name in others if why_unusable(name, chosen_device) is None]
        rungs = [*_USUAL_RUNGS, *usable, *registered]
    try:
        eager_names = [name for name in rungs if parse_rung(name, "--rungs") == EAGER]
    except ValueError as error:
        raise CommandError(str(error)) from None
    return {"rungs": rungs, "eager": next(iter(eager_names), None), "device": str(chosen_device)}


def measure(path: str, function: str, rung: str, device: str, forward_only: bool) -> dict[str, Any]:
    """Run the user's workload on one rung, and return the fields of the meter's result."""
    chosen_device = torch.device(device)
    if chosen_device.type in ("cuda", "xpu"):
        getattr(torch, chosen_device.type).set_device(chosen_device)
    workload = load(path, function)
    chosen_rung = parse_rung(rung)
    ladder: Ladder | None
    if workload.batches is None:
        meter = Meter(chosen_device)
        ladder = _run_plain(workload, chosen_rung, meter, device=chosen_device, forward_only=forward_only)
    else:
        meter = Meter(chosen_device, cycle=len(workload.batches))
        from guardtrain.cli.compare.metered_run import run_metered  # a plain module needs no Lightning

        ladder = run_metered(
            workload.module, workload.batches, chosen_rung, meter, device=chosen_device, forward_only=forward_only
        )
    if ladder is None or not meter.is_done:
        raise CommandError("the module stopped the Trainer before it had been measured")
    if ladder.is_idle:
        raise CommandError("nothing was compiled: the step calls no module that torch.compile can trace")
    result = meter.result()
    if chosen_rung == EAGER:
        result = dataclasses.replace(result, compile_seconds=0.0)
    return dataclasses.asdict(result)


def _all_backends() -> set[str]:
    return set(torch.compiler.list_backends(exclude_tags=()))


def _run_plain(workload: Workload, rung: Rung, meter: Meter, *, device: torch.device, forward_only: bool) -> Ladder:
    """Step a plain module until `meter` is done, and return the ladder that it ran on."""
    module = workload.module.to(device)
    if forward_only:
        module.eval()
    args = moved(workload.args, device)
    kwargs = moved(workload.kwargs, device)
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
    if not torch.is_grad_enabled():
        return
    sums = [output.sum() for output in tensors_within(outputs) if output.requires_grad]
    if not sums:
        raise CommandError("no output requires a gradient, so there is no backward. Use --forward-only.")
    torch.autograd.backward(sums)
    module.zero_grad()
    for argument in tensors_within((args, kwargs)):
        argument.grad = None


def _check_device(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    present = ["cpu"]
    for kind in ("cuda", "xpu", "mps"):
        present += [f"{kind}:{index}" for index in range(getattr(torch, kind).device_count())]
    wanted = name.strip().lower()
    for candidate in (wanted, f"{wanted}:0"):
        if candidate in present:
            return torch.device(candidate)
    raise CommandError(f"--device={name!r} is not a device of this machine. Use {', '.join(present)}.")
