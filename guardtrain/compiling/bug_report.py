"""The text that a user can paste into an issue for torch or a backend, once a growth is laid to compilation."""

import platform

import torch

from guardtrain import __version__
from guardtrain import torch_internals as internals
from guardtrain.common.cards import USERS_SETTINGS, Card
from guardtrain.common.text import terminal_text
from guardtrain.compiling.ladder import Ladder
from guardtrain.compiling.rungs import Rung, triton_version
from guardtrain.compiling.words import describe_rungs, describe_step_time
from guardtrain.policy.reports import CuredByRung, RungFigures
from guardtrain.sensing.resources import BY_NAME


def bug_report(
    report: CuredByRung, explanation: str, ladder: Ladder, model: torch.nn.Module, device: torch.device | None
) -> str:
    """Return the text of the report. `explanation` is what the diagnosis says of the cause."""
    account = report.account
    spec = BY_NAME[account.resource]
    cure = account.finding.cure
    assert cure is not None
    cured_parts = [name for rung in cure.sound for name in rung.parts]
    card = Card.of(
        f"torch.compile: {spec.describe(account.reading)} grows by {spec.format(account.finding.rate)} a step",
        [
            ("Finding", explanation),
            ("Backend", _describe_settings(ladder.rung_at(cure.leaky.placement))),
            ("Module", _describe_classes(model, cured_parts or list(ladder.parts.names) or [""])),
            ("Growth", "\n".join(_describe_growth(account.resource, figures) for figures in report.figures)),
            ("Method", "one training run, whose backend was changed between steps, on the same weights and data"),
            ("Versions", _describe_versions()),
            ("System", f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}".rstrip(", ")),
            ("Device", _describe_device(device)),
        ],
    )
    return terminal_text(card.text) + "\n"


def _describe_settings(rung: Rung) -> str:
    settings = [f"{key}={value!r}" for key, value in rung.settings.items()]
    return ", ".join([USERS_SETTINGS if rung.is_users else rung.label, *settings])


def _describe_classes(model: torch.nn.Module, parts: list[str]) -> str:
    modules = dict(model.named_modules())
    classes = {name: type(internals.uncompiled(modules[name])) for name in parts if name in modules}
    return "\n".join(f"{name or 'the model'} ({kind.__qualname__})" for name, kind in classes.items())


def _describe_growth(resource: str, figures: RungFigures) -> str:
    rate = BY_NAME[resource].format(max(0.0, figures.rate))
    text = f"{describe_rungs(figures.rung)}: {rate} a step"
    if figures.step_time:
        text += f", which takes {describe_step_time(figures.step_time)}"
    return text


def _describe_versions() -> str:
    versions = {
        "torch": torch.__version__,
        "Triton": triton_version(),
        "CUDA": torch.version.cuda,
        "Python": platform.python_version(),
        "guardtrain": __version__,
    }
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _describe_device(device: torch.device | None) -> str:
    if device is not None and device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(device or "cpu")
