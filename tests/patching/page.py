"""Writes the manual's page on private names from the table. ``make private-names`` runs it."""

from pathlib import Path

from guardtrain.patching.table import TABLE

PAGE = Path(__file__).parents[2] / "docs/reference/private-names.md"
HEAD = """# Private names

Where torch and Lightning have no hook, the guard uses their private names. This page lists them all. It is made from
[`table.py`](../../guardtrain/patching/table.py) by `make private-names`.

- A name is *read*, *set* as its owner itself would set it, or *patched*. A patch comes off when the stage ends, by an
  exception too.
- The names are looked up as a stage starts. If your version lacks one, the feature that needs it is off, a notice names
  both, and the job runs. A restart that would need it is refused.
- An *optional* name is missing in some supported version, and the guard does without it.

With `pytorch_lightning`, the same names are used in that package.
"""


def page():
    text = HEAD
    for feature in dict.fromkeys(row.features[0] for row in TABLE):
        title = feature.value[0].upper() + feature.value[1:]
        text += f"\n## {title}\n\n| Owner | Names | Purpose |\n|---|---|---|\n"
        text += "".join(line(row) for row in TABLE if row.features[0] is feature)
    return text


def line(row):
    uses = {"patched": row.patches, "set": row.sets, "read": row.reads}
    names = [f"{use}: `{'`, `'.join(names.split())}`" for use, names in uses.items() if names]
    if row.is_optional:
        names.append("optional")
    owner = row.owner.replace(":", ".").removeprefix("lightning.pytorch.")
    return f"| `{owner}` | {'; '.join(names)} | {row.purpose} |\n"


if __name__ == "__main__":
    PAGE.write_text(page())
