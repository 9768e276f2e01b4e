"""Formats tables to a fixed width, for terminals and build logs."""

import itertools
import re
import textwrap
from collections.abc import Sequence

from multidiff.runtime.cli.text import format_table
from multidiff.runtime.errors import escape_text

WIDTH = 120
_COLUMN_SPACING, _ELLIPSIS = 2, "..."
_LABEL = re.compile(r"^\[\d+\] ")

Row = Sequence[str | int]


def format_fitted_table(rows: Sequence[Row], wrap_names: bool) -> str:
    """Format `rows` within `WIDTH` by wrapping the widest text columns.

    Unless `wrap_names` is set, the first column is truncated on the left instead, after any label such as `[2]`.
    """
    cells = [[f"{cell:,}" if isinstance(cell, int) else escape_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric_flags = [any(isinstance(cell, int) for cell in column) for column in zip(*rows, strict=True)]
    text_columns = [index for index, is_number in enumerate(numeric_flags) if not is_number]
    for _ in range(sum(widths) + _COLUMN_SPACING * (len(widths) - 1) - WIDTH):
        widths[max(text_columns, key=widths.__getitem__)] -= 1
    lines: list[Row] = []
    for row in cells:
        if not wrap_names and len(row[0]) > widths[0]:
            prefix = "".join(_LABEL.findall(row[0])) + _ELLIPSIS
            row[0] = prefix + row[0][len(prefix) - widths[0] :]
        parts = (
            [cell.rjust(width)] if is_number else _wrap_cell(cell, width)
            for cell, width, is_number in zip(row, widths, numeric_flags, strict=True)
        )
        lines += itertools.zip_longest(*parts, fillvalue="")
    return format_table(lines)


def _wrap_cell(text: str, width: int) -> list[str]:
    """Wrap `text`, between list items if each fits. NUL marks unbreakable spaces: escaped text contains none."""
    items = text.split(", ")
    if max(map(len, items)) < width:
        text = ", ".join(item.replace(" ", "\0") for item in items)
    return [line.replace("\0", " ") for line in textwrap.wrap(text, width, break_on_hyphens=False)]
