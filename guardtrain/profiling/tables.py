"""A table for a terminal or for Markdown, whose cells stay text in both."""

from dataclasses import dataclass

from guardtrain.common.text import markdown_text, terminal_text


@dataclass(frozen=True)
class Table:
    """Rows of text under a header. Columns hold figures, and so align right, unless they are in `text_columns`."""

    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)

    def text(self) -> str:
        lines = [[terminal_text(cell).replace("\n", " ") for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        sides = ["<" if index in self.text_columns else ">" for index in range(len(widths))]
        layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
        return "\n".join(layout.format(*line).rstrip() for line in lines)

    def markdown(self) -> str:
        rule = [":--" if index in self.text_columns else "--:" for index in range(len(self.header))]
        header, *rows = ([markdown_text(cell) for cell in row] for row in (self.header, *self.rows))
        return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))
