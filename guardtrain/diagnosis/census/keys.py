"""How a dict's key is shown in a holder's path, which reaches the console, the log and the report.

Programs key their connections and caches by URL, DSN or token. A list of what secrets look like would never be
complete, so the rule goes the other way: a key is shown only if it reads as a name, such as ``val/loss`` or ``acc@5``.
"""

import json
import re

from guardtrain.diagnosis.census.classes import class_name

_HIDDEN = "<hidden>"
_LONGEST_SHOWN = 60
_LONGEST_CHECKED = 1000

# URLs, DSNs, headers and JSON join their fields with these. Names use them only before a last small number, or a k.
_JOINED_FIELDS = re.compile(r"[:=@?&;#](?!(?:\d{1,3}(?:\.\d+)?|[kK])\Z)")
_SCHEME = re.compile(r"[a-z][a-z0-9+]{0,23}://")
_WORD = re.compile(r"[A-Za-z0-9]+")
# Random text switches between digits, small letters and capitals far more often than a name does.
_SWITCH = re.compile(r"[a-z](?=[A-Z])|[A-Za-z](?=\d)|\d(?=[A-Za-z])")
_MOST_SWITCHES = 5
_LONGEST_WORD = 31
_LONGEST_WORD_WITH_DIGITS = 15


def key_label(key: object) -> str:
    """Return the key's hop in a path. Other keys than text and numbers go by their type, whatever is inside them."""
    if type(key) is str:
        text = without_credentials(key)
        if len(text) > _LONGEST_SHOWN:
            text = text[: _LONGEST_SHOWN - 3] + "..."
        return f"[{json.dumps(text, ensure_ascii=False)}]"
    if type(key) is int and key.bit_length() < 128:
        return f"[{key}]"
    return f"[<{class_name(type(key))}>]"


def without_credentials(key: str) -> str:
    """Return the key if it reads as a name, and else a placeholder.

    Only a URL's scheme is kept, since an unescaped password can pass for its host, and a path can be a token. There is
    no digest of the key either, which would let a weak password be guessed.
    """
    start = key[:_LONGEST_CHECKED]
    if not _JOINED_FIELDS.search(start) and not _looks_random(start):
        return key
    scheme = _SCHEME.match(start)
    return scheme[0] + _HIDDEN if scheme else _HIDDEN


def _looks_random(text: str) -> bool:
    for word in _WORD.findall(text):
        longest = _LONGEST_WORD if word.isalpha() else _LONGEST_WORD_WITH_DIGITS
        if len(word) > longest:
            return True
    return len(_SWITCH.findall(text)) > _MOST_SWITCHES
