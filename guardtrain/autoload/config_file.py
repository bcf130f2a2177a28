"""Reading the file that ``GUARDTRAIN=guard.yaml`` names: the guard's options, or a LightningCLI file with the guard.

PyYAML parses the file, and runs nothing in it. Scalars stay text until their option is known,
since ``no`` and ``010`` are a flag and a number in `compile`, but the names of folders in `dirpath`.
"""

import contextlib
import difflib
import json
import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import yaml

# This list is not taken from the callbacks' signatures, because `guardtrain run` checks a file without importing
# torch. A test compares the two.
OPTIONS = {
    "MemoryGuard": (
        "compile",
        "fallback",
        "max_growth",
        "host_limit",
        "device_limit",
        "on_limit",
        "on_oom",
        "resume",
        "spill",
        "ignore",
        "dirpath",
    ),
    "MemoryMonitor": ("dirpath",),
    "AutoCompile": ("compile", "fallback"),
}
_TRUE = ("true", "yes", "on")
_FALSE = ("false", "no", "off")
_NOTHING = ("", "none", "null")

_MOST_BYTES = 2**20  # a larger file was named by mistake, and may be a checkpoint
# Aliases let a small file stand for a huge or an endless value, so these two limits count through them.
_MOST_DEPTH = 20
_MOST_VALUES = 10_000
_TOO_DEEP = f"is nested more than {_MOST_DEPTH} deep, which no option needs."


@dataclass(frozen=True)
class Config:
    """The callback that a config file asks for.

    Attributes:
        callback: The name of the public callback.
        options: The callback's keyword arguments.
        unused: The keys of a LightningCLI file that only LightningCLI can apply.
    """

    callback: str = "MemoryGuard"
    options: dict[str, Any] = field(default_factory=dict)
    unused: tuple[str, ...] = ()


def read_config(path: str) -> Config:
    """Read a config file, and check its keys. The values are checked by the callback that they are given to.

    Raises:
        ValueError: If the file is missing or broken, or has a key that is no option.
    """
    content = _mapping(_load(_read_bytes(path)), "the file")
    if "class_path" in content:
        return _from_lightning_cli({"trainer": {"callbacks": content}})
    if "trainer" in content:
        return _from_lightning_cli(content)
    return Config(options=_options("MemoryGuard", content))


# From the file to plain data


def _read_bytes(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"the file cannot be read ({error.strerror}). Use 1, 0, or the path of a YAML file.") from None
    if len(data) > _MOST_BYTES:
        raise ValueError("the file is over 1 MiB, so it is no config. Give a YAML file of the guard's options.")
    return data


def _load(data: bytes) -> Any:
    """Return the one YAML document in `data`. Empty documents, as after a closing ``---``, do not count."""
    # YAML has the same encodings as JSON. Text in another one does no harm in a comment, and is refused in a value.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.reader.ReaderError as error:
        raise ValueError(f"the file is not text ({error.reason}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(_describe_syntax_error(error)) from None
    except RecursionError:
        raise ValueError(f"the file {_TOO_DEEP}") from None
    if len(documents) > 1:
        raise ValueError("a `---` starts a second document. Keep one.")
    return documents[0] if documents else None


def _describe_syntax_error(error: yaml.MarkedYAMLError) -> str:
    lines = {mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark is not None}
    where = " to ".join(map(str, sorted(lines)))
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return (
        f"line {where} is not valid YAML: {problem}. Write `key: value`, indent with spaces and not tabs, "
        "and quote a value that has any of * : [ { %."
    )


@dataclass(frozen=True)
class _Tagged:
    """A value with a tag, such as ``!!python/tuple``. It is harmless in a section that is not the guard's."""

    tag: str
    line: int

    def refusal(self) -> ValueError:
        return ValueError(
            f"line {self.line} has the tag {self.tag!r:.80}. Use plain values: nothing in a config is executed."
        )


class _Loader(yaml.SafeLoader):
    """A loader that gives only dicts, lists, text, None and `_Tagged`, and refuses a key that is given twice."""

    def peek(self, index: int = 0) -> str:
        """Show the scanner a stand-in for a character that it would trip on. A value keeps the real character.

        Text that is pasted from a page is separated by no-break spaces. A tab that is no indentation, and the ``?`` in
        ``[cache?]``, are valid YAML that PyYAML's scanner refuses.
        """
        character: str = super().peek(index)
        if character == "\N{NO-BREAK SPACE}":
            return " "
        may_be_indentation = self.allow_simple_key and not self.flow_level
        if character == "\t" and not may_be_indentation:
            return " "
        is_within_word = index > 0
        if character == "?" and is_within_word:
            return "_"
        return character

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Let an anchor's name be used again, which YAML allows and PyYAML refuses."""
        if not self.check_event(yaml.AliasEvent):
            self.anchors.pop(self.peek_event().anchor, None)  # type: ignore[no-untyped-call]
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        _check_nodes(node)
        return super().construct_document(node)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return self.construct_scalar(node)

    def construct_tagged(self, node: yaml.Node) -> _Tagged:
        return _Tagged(node.tag, node.start_mark.line + 1)


# These replace the safe constructors of every type but text, null, lists and mappings. None stands for any other tag.
for _kind in ("bool", "int", "float", "timestamp", "value", "merge"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_text)
for _kind in ("binary", "set", "omap", "pairs"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_tagged)
_Loader.add_constructor(None, _Loader.construct_tagged)


def _check_nodes(root: yaml.Node) -> None:
    """Refuse a document that is too deep or too large, or has a bad key."""
    pending = deque([(root, 0)])
    checked = 0
    while pending:
        if checked + len(pending) > _MOST_VALUES:
            raise ValueError(f"the file goes past {_MOST_VALUES:,} values, which no config needs.")
        node, depth = pending.popleft()
        checked += 1
        if depth > _MOST_DEPTH:
            raise ValueError(f"line {node.start_mark.line + 1} {_TOO_DEEP}")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            pending.extend((value, depth + 1) for _, value in node.value)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend((item, depth + 1) for item in node.value)
        elif "\N{REPLACEMENT CHARACTER}" in node.value:
            raise ValueError(f"line {node.start_mark.line + 1} is not UTF-8. Save the file as UTF-8.")


def _check_keys(mapping: yaml.MappingNode) -> None:
    """Refuse a key that is not a name or is given twice. PyYAML would silently keep the last value."""
    seen = set()
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"line {line} has a key that is not a name. Write `key: value`.")
        if key.value in seen:
            raise ValueError(f"line {line} gives {key.value!r:.80} a second time. Keep one.")
        seen.add(key.value)


def _mapping(value: Any, name: str) -> dict[str, Any]:
    """Return a copy of a section that has to be a mapping, or empty. `name` is for the message."""
    if value is None:
        return {}
    if isinstance(value, _Tagged):
        raise value.refusal()
    if not isinstance(value, dict):
        raise ValueError(f"{name} has {value!r:.80}, and not options. Write one a line, such as `max_growth: 1GiB`.")
    return {str(key): item for key, item in value.items()}


# Finding the guard in a LightningCLI file


def _from_lightning_cli(content: dict[str, Any]) -> Config:
    trainer = _mapping(content.pop("trainer"), "trainer")
    entries = _callback_entries(trainer.pop("callbacks", None)) + _callback_entries(trainer.pop("callbacks+", None))
    guard = _only_guard(entries)
    name = _class_name(guard)

    misplaced = [key for key in [*guard, *content] if key in OPTIONS[name]]
    if not misplaced:
        misplaced = [key for key in guard if key not in ("class_path", "init_args")]
    if misplaced:
        raise ValueError(f"{min(misplaced)!r:.80} is out of place. Put the options of {name} under its init_args.")

    unused = list(content)
    unused += [f"trainer.{key}" for key in trainer]
    unused += [_class_name(entry) for entry in entries if entry is not guard]
    options = _options(name, _mapping(guard.get("init_args"), "init_args"))
    return Config(name, options, tuple(unused))


def _callback_entries(given: Any) -> list[dict[str, Any]]:
    """Spell out LightningCLI's short forms: one callback in place of a list, and a class's name in place of a dict."""
    if not given:
        return []
    if isinstance(given, list):
        return [entry for item in given for entry in _callback_entries(item)]
    if isinstance(given, dict):
        return [_mapping(given, "a callback")]
    if isinstance(given, _Tagged):
        return [{"class_path": f"the callback in line {given.line}"}]
    return [{"class_path": given}]


def _only_guard(entries: list[dict[str, Any]]) -> dict[str, Any]:
    guards = [entry for entry in entries if _class_name(entry) in OPTIONS]
    if len(guards) != 1:
        names = ", ".join(f"guardtrain.{name}" for name in OPTIONS)
        raise ValueError(f"trainer.callbacks has {len(guards)} of {names}. Give exactly one.")
    return guards[0]


def _class_name(entry: dict[str, Any]) -> str:
    return str(entry.get("class_path")).strip().rpartition(".")[2]


# From text to the values of the options


def _options(callback: str, given: dict[str, Any]) -> dict[str, Any]:
    """Turn a section of the file into the keyword arguments of `callback`."""
    known = OPTIONS[callback]
    options = {}
    for key, value in given.items():
        name = key.strip().lower().replace("-", "_")
        if name == "on_event" and callback == "MemoryGuard":
            if value is None:
                continue  # as `--print_config` writes it
            raise ValueError("on_event is code, which this file never runs. Set it in the script, or by LightningCLI.")
        if name not in known:
            close = difflib.get_close_matches(name[:80], known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{key!r:.80} is not an option of {callback}.{hint} Use {', '.join(known)}.")
        if name in options:
            raise ValueError(f"{key!r} is given twice. Keep one.")
        options[name] = _option_value(name, _stripped(value))
    # An option left empty keeps its default. For AutoCompile, that is not None.
    return {name: value for name, value in options.items() if value is not None}


def _stripped(value: Any) -> Any:
    """Return `value` without the blanks around each text in it, and refuse a tag in it."""
    if isinstance(value, _Tagged):
        raise value.refusal()
    if isinstance(value, dict):
        return {str(key): _stripped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_stripped(item) for item in value]
    return None if value is None else value.strip()


def _option_value(name: str, value: Any) -> Any:
    """Give a value the type that its option takes. Sizes, choices, patterns and paths stay text."""
    if isinstance(value, str) and value.lower() in _NOTHING:
        return None
    if name in ("resume", "spill") and isinstance(value, str):
        return _flag_or_text(value)
    if name in ("compile", "fallback", "resume"):
        return _literal(value)
    if isinstance(value, dict):
        raise ValueError(f"{name} has the mapping {value!r:.80}. Give a value, and quote one that has a colon.")
    return value


def _flag_or_text(text: str) -> bool | str:
    if text == "1" or text.lower() in _TRUE:
        return True
    if text == "0" or text.lower() in _FALSE:
        return False
    return text


def _literal(value: Any) -> Any:
    """Turn each text in `value` that spells a flag, a number or None into that, even if it was in quotes."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if value is None or value.lower() in _NOTHING:
        return None
    if value.lower() in _TRUE:
        return True
    if value.lower() in _FALSE:
        return False
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(value)
    return value
