"""Reading a small YAML file into dicts, lists, text and None, in bounded time, with nothing in it executed."""

import codecs
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

MOST_BYTES = 2**20
_MOST_DEPTH = 20
_MOST_VALUES = 10_000
_NO_BREAK_SPACE = "\xa0"
_NULLS = ("", "~", "null")
_PLAIN_TAGS = (
    None,
    "!",
    *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")),
)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_yaml(path: str) -> Any:
    """Scalars stay text, since only their option knows whether ``no`` or ``010`` is a word or a number.

    Raises:
        ValueError: If the file is missing, too large, too deep or broken.
    """
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"the file cannot be read ({error.strerror}). Use 1, 0, or the path of a YAML file.") from None
    if len(data) > MOST_BYTES:
        raise ValueError("the file is over 1 MiB, so it is no config. Give a YAML file of the guard's options.")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    # Another encoding does no harm in a comment. In a value it is refused.
    text = data.decode(encoding, errors="replace")
    try:
        return _Builder(_with_plain_spaces(text) if _NO_BREAK_SPACE in text else text).document()
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark is not None]
        where = " to ".join(map(str, dict.fromkeys(marks)))
        raise ValueError(
            f"line {where} is not valid YAML: {error.problem}. Write `key: value`, indent with spaces and not tabs, "
            "and quote a value that has any of * : [ { %."
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(f"the file is not text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None


def _with_plain_spaces(text: str) -> str:
    """Text that was pasted from a page is indented and separated by no-break spaces. Within a value they are meant."""
    plain = text.replace(_NO_BREAK_SPACE, " ")
    (builder := _Builder(plain)).document()
    pieces, done = [], 0
    for start, end in builder.scalar_spans:
        pieces += [plain[done:start], re.sub(r"(?<=\n)[ \xa0]+", lambda indent: " " * len(indent[0]), text[start:end])]
        done = end
    return "".join([*pieces, plain[done:]])


class _Builder:
    """Builds values from the parser's events, so that it can stop at the first sign of excess."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.scalar_spans: list[tuple[int, int]] = []
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, 0)) is not None:
                if found is not None:
                    raise _refuse(event, "starts a second document. Keep one")
                found = value
        return found

    def _value(self, event: Any, depth: int) -> Any:
        before, value = self._count, None
        self._count += 1
        if depth > _MOST_DEPTH:
            raise _refuse(event, f"is nested more than {_MOST_DEPTH} deep, which no option needs")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _refuse(event, f"has *{event.anchor:.80}, which refers to nothing. Quote a pattern that has a *")
            value, size = self._anchors[event.anchor]
            self._count += size
        if self._count > _MOST_VALUES:
            raise _refuse(event, f"takes the file past {_MOST_VALUES:,} values, which no config needs")
        if isinstance(event, yaml.AliasEvent):
            return value
        if event.tag not in _PLAIN_TAGS:
            raise _refuse(event, f"has the tag {event.tag!r:.80}. Use plain values: nothing in a config is executed")
        if isinstance(event, yaml.ScalarEvent):
            if "\ufffd" in event.value:
                raise _refuse(event, "is not UTF-8. Save the file as UTF-8")
            self.scalar_spans.append(_span(event))
            value = None if not event.style and event.value.lower() in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(each, depth + 1) for each in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = (value, self._count - before)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self._children():
            key = self._value(event, depth)
            if not isinstance(key, str):
                raise _refuse(event, "has a key that is not a name. Write `key: value`")
            if key in own:
                raise _refuse(event, f"gives {key!r:.80} a second time. Keep one")
            own[key] = self._value(next(self._events), depth)
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise ValueError(f"`<<` merges {base!r:.80}, which is not a mapping.")
            own = {**base, **own}
        return own

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event


def _span(event: Any) -> tuple[int, int]:
    return event.start_mark.index, event.end_mark.index


def _refuse(event: Any, fault: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1} {fault}.")
