"""The file that ``GUARDTRAIN=guard.yaml`` names: the guard's options, or a LightningCLI file that has the guard."""

import contextlib
import difflib
from dataclasses import dataclass, field
from typing import Any

from guardtrain.autoload.yaml_file import read_yaml

OPTIONS = {
    "MemoryGuard": (
        *("compile", "fallback", "max_growth", "host_limit", "device_limit"),
        *("on_limit", "on_oom", "resume", "ignore", "dirpath"),
    ),
    "MemoryMonitor": ("dirpath",),
    "AutoCompile": ("compile", "fallback"),
}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None}


@dataclass(frozen=True)
class Config:
    """What a config file asks for.

    Attributes:
        unused: The keys of a LightningCLI file that only LightningCLI can apply.
    """

    callback: str = "MemoryGuard"
    options: dict[str, Any] = field(default_factory=dict)
    unused: tuple[str, ...] = ()


def read_config(path: str) -> Config:
    """The values are checked by the callback that they are given to.

    Raises:
        ValueError: If the file is broken, or has a key that is no option.
    """
    content = _mapping(read_yaml(path), "the file")
    if "trainer" not in content and "class_path" not in content:
        return Config(options=_options("MemoryGuard", content))
    if "class_path" in content:
        content = {"trainer": {"callbacks": content}}
    trainer = _mapping(content.pop("trainer"), "trainer")
    listed = [trainer.pop(key, None) or [] for key in ("callbacks", "callbacks+")]
    entries = [each for given in listed for each in (given if isinstance(given, list) else [given])]
    entries = [each if isinstance(each, dict) else {"class_path": each} for each in entries]
    ours = [each for each in entries if _class_name(each) in OPTIONS]
    if len(ours) != 1:
        names = ", ".join(f"guardtrain.{name}" for name in OPTIONS)
        raise ValueError(f"trainer.callbacks has {len(ours)} of {names}. Give exactly one.")
    name = _class_name(ours[0])
    if stray := [key for key in (*ours[0], *content) if key in OPTIONS[name]] or set(ours[0]) - {
        "class_path",
        "init_args",
    }:
        raise ValueError(f"{min(stray)!r:.80} is out of place. Put the options of {name} under its init_args.")
    unused = [*content, *(f"trainer.{key}" for key in trainer), *(_class_name(e) for e in entries if e is not ours[0])]
    return Config(name, _options(name, _mapping(ours[0].get("init_args"), "init_args")), tuple(unused))


def _class_name(entry: dict[str, Any]) -> str:
    return str(entry.get("class_path")).strip().rpartition(".")[2]


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, (dict, type(None))):
        raise ValueError(f"{name} has {value!r:.80}, and not options. Write one a line, such as `max_growth: 1GiB`.")
    return dict(value or {})


def _options(callback: str, given: dict[str, Any]) -> dict[str, Any]:
    known, options = OPTIONS[callback], {}
    for key, value in given.items():
        name = key.strip().lower().replace("-", "_")
        if name == "on_event" and callback == "MemoryGuard":
            if value is None:
                continue  # as `--print_config` writes it
            raise ValueError("on_event is code, which this file never runs. Set it in the script, or by LightningCLI.")
        if name not in known:
            close = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name[:80], known, n=1))
            raise ValueError(f"{key!r:.80} is not an option of {callback}.{close} Use {', '.join(known)}.")
        if name in options:
            raise ValueError(f"{key!r} is given twice. Keep one.")
        options[name] = _typed(name, value)
    # An option left empty keeps its default. For AutoCompile, that is not None.
    return {name: value for name, value in options.items() if value is not None}


def _typed(name: str, value: Any) -> Any:
    if name == "resume" and isinstance(value, str):
        text = value.strip()
        return {**_WORDS, "1": True, "0": False, "": None}.get(text.lower(), text)
    if name in ("compile", "fallback", "resume"):
        return _literal(value)
    if isinstance(value, list):
        return [each.strip() if isinstance(each, str) else each for each in value]
    if isinstance(value, dict):
        raise ValueError(f"{name} has the mapping {value!r:.80}. Give a value, and quote one that has a colon.")
    return None if value is None or value.strip().lower() in ("", "none", "null") else value.strip()


def _literal(value: Any) -> Any:
    """A rung or a flag. Flags and numbers count as such even in quotes."""
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_literal(each) for each in value]
    if value is None or not (text := value.strip()):
        return None
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)
