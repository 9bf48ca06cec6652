"""The six output formats. JSON and YAML print a command's data, and the others call its text renderer."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any
lazy import json

import click

lazy from cleveragents.cli.views import tables
lazy from cleveragents.core.generated_yaml import dump_yaml

FORMATS = ("rich", "color", "table", "plain", "json", "yaml")
MIN_COLUMNS = 20
Cell = str | tuple[str, str]  # text, or (text, color)

# ANSI escape sequences, other control characters, bidirectional overrides and surrogates.
UNSAFE_PATTERN = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


class OutputSettings:
    format: str | None = None
    trace_json = False  # --trace-json: stdout has one JSON object per line


def get_format() -> str:
    return OutputSettings.format or ("rich" if sys.stdout.isatty() else "plain")


def is_structured() -> bool:
    return OutputSettings.trace_json or get_format() in ("json", "yaml")


def sanitize_text(text: str) -> str:
    """Remove escape sequences and replace control characters, so that untrusted `text` cannot control the terminal."""
    return UNSAFE_PATTERN.sub(lambda match: "" if len(match[0]) > 1 or match[0] == "\r" else "\ufffd", text)


def escape_control_chars(text: str) -> str:
    """Like `sanitize_text`, but replace each control character with a visible symbol."""

    def escape_match(match: re.Match[str]) -> str:
        code_point = ord(match[0][0])
        return (chr(0x2400 + code_point) if code_point < 0x20 else f"<U+{code_point:04X}>") + match[0][1:]

    return UNSAFE_PATTERN.sub(escape_match, text)


def get_terminal_width(stream: Any = None) -> int:
    """Like `shutil.get_terminal_size`, but importing shutil would be a tenth of the run time of `--help`."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return max(int(columns), MIN_COLUMNS)
    stream = stream or sys.stdout
    width = os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0
    return max(width or 80, MIN_COLUMNS)


def supports_color(stream: Any) -> bool:
    if OutputSettings.format in ("color", "plain", "table"):
        return OutputSettings.format == "color"
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and stream.isatty()


def style_cell(cell: Cell, stream: Any = None) -> str:
    text, color = (cell, "") if isinstance(cell, str) else cell
    if not color or not supports_color(stream or sys.stdout):
        return sanitize_text(text)
    return click.style(sanitize_text(text), **({color: True} if color in ("bold", "dim") else {"fg": color}))


def print_status(*cells: Cell) -> None:
    """Print one line to stderr."""
    click.echo("".join(style_cell(cell, sys.stderr) for cell in cells), err=True, color=True)


def print_wrapped(label: tuple[str, str], text: str) -> None:
    """Print `text` to stderr, word-wrapped on a terminal. Commands are never split, so that they can be copied."""
    lines, max_width = [], get_terminal_width(sys.stderr) if sys.stderr.isatty() else sys.maxsize
    for line in sanitize_text(label[0] + text).split("\n"):
        lines.append("")
        for word in re.findall(r"\s*(?:(?<=: )(?:cleveragents|git|pip) .*|(?:`[^`]*`|\S)+)", line.rstrip()):
            if lines[-1] not in ("", label[0].rstrip()) and len(lines[-1]) + len(word) > max_width:
                lines.append(f"  {word.lstrip()}")
            else:
                lines[-1] += word
    print_status(label, "\n".join(lines).removeprefix(label[0].rstrip()).removeprefix(" "))


class TextPrinter:
    def print_line(self, *cells: Cell) -> None:
        click.echo("".join(map(style_cell, cells)), color=True)

    def print_table(self, headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        """Print a table. If `headers` is empty, each row is a name and a value."""
        rows = [*([[(header, "bold") for header in headers]] if headers else []), *rows]
        cells = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
        cells = [[(re.sub("[\n\t]", " ", sanitize_text(text)), color) for text, color in row] for row in cells]
        max_width = get_terminal_width() if sys.stdout.isatty() and get_format() != "plain" else None
        if get_format() == "table":
            click.echo(tables.render_boxed_table(cells, bool(headers), max_width), nl=False)
        elif cells:
            lines = tables.fit_table(cells, bool(headers), max_width)
            click.echo("\n".join("".join(map(style_cell, line)) for line in lines), color=True)


def print_result(data: Any, render: Callable[[TextPrinter], object] = lambda printer: None) -> None:
    if not is_structured():
        render(TextPrinter())
    elif OutputSettings.trace_json:
        print_json({"type": "result", **data} if isinstance(data, dict) else {"type": "result", "plans": data})
    elif get_format() == "json":
        print_json(data, indent=2)
    else:
        click.echo(escape_yaml(dump_yaml(data)), nl=False)


def print_text_result(data: Any, *cells: Cell) -> None:
    print_result(data, lambda printer: printer.print_line(*cells))


def print_table_result(data: Any, headers: Sequence[str], rows: Sequence[Sequence[Cell]], if_empty: str = "") -> None:
    if if_empty and not rows:
        print_text_result(data, if_empty)
    else:
        print_result(data, lambda printer: printer.print_table(headers, rows))


def escape_yaml(text: str) -> str:
    """Escape unsafe characters. The dumper double-quotes every string that has one, so its value is unchanged."""
    return UNSAFE_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_json(data: Any, indent: int | None = None) -> None:
    click.echo(json.dumps(data, indent=indent))
