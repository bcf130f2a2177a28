"""The words for those hops of a path that are Python's own names, and that the user's code therefore does not have.

Details:
    bound_argument: What a hop means that leads from a partial to one of its arguments.
"""

import re

from guardtrain.common.cards import ordinal
from guardtrain.policy.findings import Finding

# A thread, a task in a queue and a running call keep their positional arguments under these names.
_ARGUMENT = re.compile(r"\.(?P<hop>_?args\[(?P<index>\d+|\*)\])")
_SPECIAL = re.compile(r"\.(?P<hop>(?P<table>__closure__|__defaults__)\.(?P<name>\w+)|__self__)")
_MEANINGS = {
    "__closure__": "the variable {name}, which the function {owner} has captured",
    "__defaults__": "the default value of {name} in the function {owner}",
    None: "the object whose method is {owner}",
}


def explain(finding: Finding) -> str | None:
    """Say what each such hop means, on the way to the holder and from there to its memory. Each gets a line."""
    if finding.path is None:
        return None
    path = finding.path.short + str(finding.details.get("route") or "")
    spelling = str(finding.details.get("spelling") or "")
    lines = {}
    if bound := finding.details.get("bound_argument"):
        lines[0] = str(bound)
    for match in _ARGUMENT.finditer(path):
        if not spelling.startswith(f"self{match[0]}"):  # the user's own attribute may hold anything
            which = "a" if match["index"] == "*" else f"the {ordinal(int(match['index']) + 1)}"
            lines[match.start()] = f"{match['hop']} is {which} positional argument given to {path[: match.start()]}"
    for match in _SPECIAL.finditer(path):
        if match["name"] != re.split(r"\W", spelling)[0]:  # the row of the holder has explained the user's variable
            meaning = _MEANINGS[match["table"]].format(name=match["name"], owner=path[: match.start()])
            lines[match.start()] = f"{match['hop']} is {meaning}"
    return "\n".join(lines[start] for start in sorted(lines)) or None
