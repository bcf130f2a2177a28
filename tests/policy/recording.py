"""What a controller was given and what it did, as compressed JSON lines. Nothing here needs torch.

The first line is about the run. Each later one has an input, and a line of text for each action that it led to.
"""

import dataclasses
import json
import lzma
from pathlib import Path

from guardtrain.policy import arrangement, findings, observations, settings

FOLDER = Path(__file__).parent / "recordings"
SUFFIX = ".jsonl.xz"
_TYPES = {name: kind for home in (arrangement, findings, observations, settings) for name, kind in vars(home).items()}
_UNSHOWN = ("account", "reading", "error", "history", "figures", "step_time")


def describe(action):
    """Its kind, its cause and holder, and whatever else it has that is no measurement."""
    words = [type(action).__name__]
    if account := getattr(action, "account", None):
        words += [account.resource, account.finding.cause, account.finding.holder or "-"]
    for field in dataclasses.fields(action):
        value = getattr(action, field.name)
        if dataclasses.is_dataclass(value) and field.name not in _UNSHOWN:
            words.append(describe(value))
        elif field.name not in _UNSHOWN and not isinstance(value, float):
            words.append(f"{field.name}={'+'.join(map(str, value)) if isinstance(value, tuple) else value}")
    return " ".join(words)


def line(content):
    return json.dumps(_encode(content), separators=(",", ":")) + "\n"


def exchange_line(seen, actions):
    return line({"input": seen, "actions": list(map(describe, actions))})


def read(path):
    """What it is about, and each input with its actions."""
    about, *lines = (_decode(json.loads(line)) for line in lzma.decompress(Path(path).read_bytes()).splitlines())
    return about, [(line["input"], list(line["actions"])) for line in lines]


def _encode(value):
    if isinstance(value, findings.SourceLine):  # its folder is the recording machine's
        value = dataclasses.replace(value, path=Path(value.path).name, title=value.location)
    if dataclasses.is_dataclass(value):
        given = (each.name for each in dataclasses.fields(value) if getattr(value, each.name) != each.default)
        return {"type": type(value).__name__, **{name: _encode(getattr(value, name)) for name in given}}
    if isinstance(value, dict):
        return {key: _encode(each) for key, each in value.items()}
    return list(map(_encode, value)) if isinstance(value, (list, tuple)) else value


def _decode(value):
    if isinstance(value, dict):
        fields = {key: _decode(each) for key, each in value.items() if key != "type"}
        return _TYPES[value["type"]](**fields) if "type" in value else fields
    return tuple(map(_decode, value)) if isinstance(value, list) else value
