"""Render the plan list in each format. It is assembled from cached text, because it can have thousands of rows."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from operator import add
from typing import NamedTuple

import click

from cleveragents.cli import output
from cleveragents.cli.views import plans, tables
from cleveragents.plans.history.listing import PlanListing
from cleveragents.plans.summary import PlanSummary
lazy from cleveragents.core.generated_yaml import dump_yaml

HEADERS = ("ID", "STATE", "PHASE", "CHECKS", "CREATED", "TITLE")
MAX_WRAPPED_ROWS = 300  # a longer table is not wrapped to the terminal width


class PlanRow(NamedTuple):
    id: str
    name: str
    parent: str | None
    title: str
    action: str
    projects: list[str]
    phase: str
    state: str
    state_label: str  # the state as displayed
    color: str
    checks: str
    created: str


def show_listing(listing: PlanListing, row_filter: Callable[[PlanRow], object] | None) -> None:
    """Print the plans that match `row_filter`, oldest first."""
    if output.is_structured():
        is_json = output.get_format() == "json"
        format_name, serialize = ("json", _serialize_json) if is_json else ("yaml", _serialize_yaml)
        texts = listing.render_summaries(format_name, serialize)
        names = [row.name for row in _load_rows(listing) if row_filter(row)] if row_filter else texts
        selected = [texts[name] for name in names]
        if not selected:
            output.print_result([])
        elif is_json:
            print("[", ",\n".join(selected), "]", sep="\n")
        else:
            print("".join(selected), end="")
    elif not (rows := list(_nest_subplans(list(filter(row_filter, _load_rows(listing)))))):
        plans.print_plan_table(output.TextPrinter(), [])
    elif len(rows) <= MAX_WRAPPED_ROWS:
        cells: list[list[output.Cell]] = []
        for row, title in rows:
            cells.append([row.name[-6:], (row.state_label, row.color), row.phase, row.checks, row.created, title])
        output.TextPrinter().print_table(HEADERS, cells)
    else:
        click.echo("\n".join(_render_large_table(rows)), color=True)


def _load_rows(listing: PlanListing) -> Iterator[PlanRow]:
    return map(PlanRow._make, json.loads(f"[{','.join(listing.render_summaries('rows', _serialize_row).values())}]"))


def _serialize_json(plan: PlanSummary) -> str:
    return json.dumps([plan], indent=2)[2:-2]


def _serialize_row(plan: PlanSummary) -> str:
    fields = (plan[key] for key in ("id", "name", "parent", "title", "action", "projects", "phase", "processing_state"))
    created = _flatten_text(plan["created"])[:10]
    return json.dumps([*fields, *plans.format_state(plan), plans.format_pass_count(plan), created])


def _serialize_yaml(plan: PlanSummary) -> str:
    # Drop the document end marker, which follows a string with trailing blank lines, because more items follow.
    return output.escape_yaml(re.sub(r"(?m)^\.\.\.\n\Z", "", dump_yaml([plan])))


def _nest_subplans(rows: list[PlanRow]) -> Iterator[tuple[PlanRow, str]]:
    """Yield each row with its display title. A subplan is indented under its parent, or names an unlisted parent."""
    listed_ids = {row.id for row in rows}
    children: dict[str | None, list[PlanRow]] = defaultdict(list)
    for row in rows:
        # A parent's id is less than its subplans' ids. Checking that stops a corrupt record from creating a cycle.
        children[row.parent if row.parent in listed_ids and row.parent < row.id else None].append(row)
    stack = [(row, 0) for row in reversed(children[None])]
    while stack:
        row, depth = stack.pop()
        title = _flatten_text(row.title)
        if depth:
            title = f"{'  ' * depth}- {title}"
        elif row.parent:
            title += f" (subplan of {row.parent[-6:].lower()})"
        yield row, title
        if row.id in children:
            stack += [(child, depth + 1) for child in reversed(children.pop(row.id))]


def _flatten_text(text: str) -> str:
    return text if text.isprintable() else output.sanitize_text(text).replace("\n", " ").replace("\t", " ")


def _render_large_table(rows: list[tuple[PlanRow, str]]) -> Iterator[str]:
    """Yield the table's lines. `TextPrinter.print_table` lays out each cell, which would take seconds."""
    # The columns between the id and the title have few distinct values, so each combination is formatted once.
    combinations = {(row.state_label, row.phase, row.checks, row.created, row.color) for row, _ in rows}
    combinations.add((*HEADERS[1:5], ""))
    widths = [max(len(cells[column]) for cells in combinations) for column in range(4)]
    gap = " | " if (is_boxed := output.get_format() == "table") else "  "

    @cache
    def format_middle(*cells: str) -> str:
        state, *others = (text.ljust(width) for text, width in zip(cells, widths, strict=False))
        return gap.join(["", output.style_cell((state, cells[4])), *others, ""])

    prefixes = [f"{HEADERS[0]:6}{format_middle(*HEADERS[1:5], '')}"]
    for row, _ in rows:
        prefixes.append(row.name[-6:] + format_middle(row.state_label, row.phase, row.checks, row.created, row.color))
    titles = [HEADERS[5], *(title for _, title in rows)]
    if not is_boxed:
        yield output.style_cell((prefixes[0] + titles[0], "bold"))
        yield from map(add, prefixes[1:], titles[1:], strict=False)
        return
    title_width = max(title_widths := list(map(tables.get_display_width, titles)))
    columns = zip(prefixes, titles, title_widths, strict=True)
    header, *lines = (f"| {prefix}{title}{' ' * (title_width - width)} |" for prefix, title, width in columns)
    separator = "+".join("-" * (width + 2) for width in (6, *widths, title_width))
    border = f"+{'-' * len(separator)}+"
    yield from (border, header, f"|{separator}|", *lines, border)
