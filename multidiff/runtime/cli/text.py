"""Formats sizes, counts and tables as text."""

from collections.abc import Sequence

from ..errors import escape_text


def format_size(size: int) -> str:
    """Format `size` with three significant digits and a decimal unit: `27.4 MB`."""
    value = float(size)
    for unit in ("B", "kB", "MB", "GB", "TB"):  # noqa: B007
        if value < 999.5:
            break
        value /= 1000
    return f"{value:.3g} {unit}"


def format_count(quantity: int, noun: str) -> str:
    return f"{quantity} {noun}{'' if quantity == 1 else 's'}"


def format_table(rows: Sequence[Sequence[str | int]]) -> str:
    """Format `rows` in columns: integers right-aligned, and strings escaped and left-aligned."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else escape_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{'>' if isinstance(cell, int) else '<'}{width}" for cell, width in zip(rows[-1], widths, strict=True)]
    lines = ("  ".join(map(format, row, formats)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)
