"""A table for a terminal or for Markdown, whose cells stay text in both.

It imports no torch, because `guardtrain compare` prints one too.
"""

from dataclasses import dataclass

from guardtrain.common.text import markdown_text, terminal_text


@dataclass(frozen=True)
class Table:
    """Rows of text under a header.

    Attributes:
        text_column: The index of the column that aligns left. The others hold figures, and align right.
    """

    header: list[str]
    rows: list[list[str]]
    text_column: int = 0

    def text(self) -> str:
        """Return the table for a terminal."""
        rows = [[terminal_text(cell).replace("\n", " ") for cell in row] for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
            cells[self.text_column] = row[self.text_column].ljust(widths[self.text_column])
            lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)

    def markdown(self) -> str:
        """Return the table as Markdown."""
        rule = ["--:"] * len(self.header)
        rule[self.text_column] = ":--"
        rows = [[markdown_text(cell) for cell in row] for row in [self.header, *self.rows]]
        rows.insert(1, rule)
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
