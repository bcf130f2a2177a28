"""The text that a user can paste into an issue for torch or a backend, once a growth is laid to compilation."""

import platform

import torch

from guardtrain import __version__
from guardtrain import torch_internals as internals
from guardtrain.common.cards import Card
from guardtrain.common.text import terminal_text
from guardtrain.compiling.ladder import Ladder, fingerprint
from guardtrain.compiling.words import describe_rungs, describe_step_time
from guardtrain.policy.reports import CuredByRung, RungFigures
from guardtrain.sensing.resources import BY_NAME


def bug_report(
    report: CuredByRung, explanation: str, ladder: Ladder, model: torch.nn.Module, device: torch.device | None
) -> str:
    """Return the text of the report. `explanation` is what the diagnosis says of the cause."""
    account, cure, spec = report.account, report.account.finding.cure, BY_NAME[report.account.resource]
    assert cure is not None
    modules, is_on_cuda = dict(model.named_modules()), device and device.type == "cuda"
    rung = ladder.rung_at(cure.leaky.placement)
    names = [name for each in cure.sound for name in each.parts] or ladder.parts.names or [""]
    kinds = {name: type(internals.uncompiled(modules[name])) for name in names if name in modules}
    versions = {
        "torch": torch.__version__,
        "Triton": fingerprint([])["triton"],
        "CUDA": torch.version.cuda,
        "Python": platform.python_version(),
        "guardtrain": __version__,
    }

    def describe(figures: RungFigures) -> str:
        time = f", which takes {describe_step_time(figures.step_time)}" if figures.step_time else ""
        return f"{describe_rungs(figures.rung)}: {spec.format(max(0.0, figures.rate))} a step{time}"

    card = Card.of(
        f"torch.compile: {spec.describe(account.reading)} grows by {spec.format(account.finding.rate)} a step",
        [
            ("Finding", explanation),
            ("Rung", ", ".join([rung.label, *(f"{key}={value!r}" for key, value in rung.settings.items())])),
            ("Part", "\n".join(f"{name or 'the model'} ({kind.__qualname__})" for name, kind in kinds.items())),
            ("Growth", "\n".join(map(describe, report.figures))),
            ("Method", "one training run, moved from rung to rung between steps, with its weights and data"),
            ("Versions", ", ".join(f"{name} {version}" for name, version in versions.items() if version)),
            ("System", f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}".rstrip(", ")),
            ("Device", torch.cuda.get_device_name(device) if is_on_cuda else str(device or "cpu")),
        ],
    )
    return terminal_text(card.text) + "\n"
