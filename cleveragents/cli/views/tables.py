"""Table layout for a terminal. If `max_width` is None, each row is one line of any length."""

from collections.abc import Iterator
from itertools import zip_longest
lazy from textwrap import wrap

lazy from rich import box
lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

TableRow = list[tuple[str, str]]  # (text, color) for each cell
COLUMN_GAP = 2
MIN_WRAP_COLUMNS = 22  # no column is shrunk below this width


def fit_table(rows: list[TableRow], has_header: bool, max_width: int | None) -> Iterator[TableRow]:
    """Drop empty columns and wrap the widest. Failing that, give the last column, or else each cell, its own line."""
    if max_width and has_header and len(rows) > 1:
        used_columns = [index for index in range(len(rows[0])) if any(row[index][0] for row in rows[1:])] or [0]
        rows = [[row[index] for index in used_columns] for row in rows]
    widths = [max(get_display_width(text) for text, _ in column) for column in zip(*rows, strict=True)]
    fitted_widths = _shrink_widths(widths, max_width) if max_width else None
    if not max_width or fitted_widths:
        for row in rows:
            yield from _lay_out_row(row, fitted_widths or widths)
    elif leading_widths := _shrink_widths(widths[:-1], max_width):
        for *first, last in rows:
            yield from _lay_out_row(first, leading_widths)
            yield from _lay_out_row([("", ""), last], [0, max_width - COLUMN_GAP])
    else:
        labels = rows[0] if has_header else [("", "")] * len(widths)
        indent = min(max(get_display_width(text) for text, _ in labels), max_width // 2)
        for index, row in enumerate(rows[has_header:]):
            if index:
                yield []
            for pair in zip(labels, row, strict=True):
                yield from _lay_out_row(list(pair), [indent, max_width - indent - COLUMN_GAP])


def render_boxed_table(rows: list[TableRow], has_header: bool, max_width: int | None) -> str:
    table = Table(box=box.ASCII, show_header=has_header)
    for text, _ in rows[0] if rows else ():
        table.add_column(Text(text), overflow="fold")
    for row in rows[has_header:]:
        table.add_row(*(Text(text) for text, _ in row))
    with (console := Console(color_system=None, width=max_width or 1000)).capture() as captured:
        console.print(table)
    return captured.get()


def _shrink_widths(widths: list[int], max_width: int) -> list[int] | None:
    for limit in range(max_width, MIN_WRAP_COLUMNS - 1, -1):
        if sum(min(width, limit) + COLUMN_GAP for width in widths) - COLUMN_GAP <= max_width:
            return [min(width, limit) for width in widths]
    return None


def _lay_out_row(row: TableRow, widths: list[int]) -> Iterator[TableRow]:
    for parts in zip_longest(*(_wrap_text(text, width) for (text, _), width in zip(row, widths, strict=True))):
        texts = [part or "" for part in parts]
        last = max((index for index, text in enumerate(texts) if text), default=0)
        cells = zip(texts[:last], widths, strict=False)
        padded = [text + " " * (width + COLUMN_GAP - get_display_width(text)) for text, width in cells]
        yield [(text, color) for text, (_, color) in zip([*padded, texts[last]], row, strict=False)]


def _wrap_text(text: str, width: int) -> list[str]:
    if get_display_width(text) <= width:
        return [text] if text else []
    if text.isascii():
        return wrap(text, width, break_on_hyphens=False)
    return [line.plain.rstrip() for line in Text(text).wrap(Console(), width, overflow="fold")]


def get_display_width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
