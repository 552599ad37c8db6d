"""Plain-text tables for logs and `inspect`."""

from collections.abc import Sequence

from megatron_lite.runtime.errors import printable

_MOST_LOGGED_LINES = 50


def cut_short(lines: Sequence[str]) -> list[str]:
    """For a log, which thousands of corpora would drown."""
    if len(lines) <= _MOST_LOGGED_LINES + 1:
        return list(lines)
    return [*lines[:_MOST_LOGGED_LINES], f"... and {len(lines) - _MOST_LOGGED_LINES:,} more"]


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """The first column is set to the left and the others to the right."""
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )
