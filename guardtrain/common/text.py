"""Keeping users' paths, keys and names as text wherever they are shown."""

import re

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKUP = re.compile(r"[\\`*_{}\[\]<>()#+!|&~]")


def terminal_text(text: str) -> str:
    """Spell out the characters that a terminal would obey. Line breaks stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def markdown_text(text: str) -> str:
    """Return one line that Markdown shows as plain text, in a table cell too."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", terminal_text(text).replace("\n", " "))
