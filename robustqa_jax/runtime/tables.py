"""A table of strings, rendered both for the terminal and in the report."""

import dataclasses
import io
from collections.abc import Sequence

_TERMINAL_WIDTH = 120


@dataclasses.dataclass(frozen=True)
class Table:
    """Each row is a name, then `numeric_column_count` right-aligned cells, then any others."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric_column_count: int
    notes: Sequence[str] = ()
    wrapping_columns: Sequence[int] = (0,)  # These wrap if the table exceeds the terminal width.

    def __str__(self) -> str:
        from rich import box, console, table, text

        grid = table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for column, title in enumerate(self.header):
            grid.add_column(
                text.Text(title),
                justify="right" if 0 < column <= self.numeric_column_count else "left",
                no_wrap=column not in self.wrapping_columns,
                overflow="fold",
            )
        for row in self.rows:
            grid.add_row(*(text.Text(escape_control_characters(cell)) for cell in row))
        buffer = io.StringIO()
        terminal = console.Console(
            file=buffer, width=_TERMINAL_WIDTH, color_system=None, force_jupyter=False
        )
        terminal.print(
            grid, *(text.Text(escape_control_characters(note)) for note in self.notes), sep="\n"
        )
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def escape_control_characters(text: str) -> str:
    """A terminal would interpret control characters, and an SVG file can't contain them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
