"""Text rendering of decisions."""

import sys
from typing import Any

from cleveragents.cli.output import Cell, TextPrinter, get_terminal_width
from cleveragents.git.repo import format_single_line

DecisionDict = dict[str, Any]
DECISION_LABELS = {
    "prompt_definition": ("goal", "bold"),
    "invariant_enforced": ("invariant", "magenta"),
    "strategy_choice": ("strategy", "cyan"),
    "implementation_choice": ("choice", "green"),
    "subplan_spawn": ("subplans", "blue"),
    "error_recovery": ("recovery", "red"),
    "user_intervention": ("user", "yellow"),
}
AUTHORSHIP_MESSAGES = {
    "person": "A user wrote this line.",
    "revert": "This line was restored when a plan was reverted.",
    "unknown": "This line is older than this shallow clone. Run `git fetch --unshallow`.",
    "plan": "A plan wrote this line, and its record is not in this history.",
}


def print_tree(printer: TextPrinter, decisions: list[DecisionDict]) -> None:
    width = get_terminal_width() if sys.stdout.isatty() else 200
    children: dict[str | None, list[DecisionDict]] = {}
    ids = {item["id"] for item in decisions}
    for item in decisions:
        children.setdefault(item["parent"] if item["parent"] in ids else None, []).append(item)
    stack = [(item, "", "") for item in reversed(children.get(None, []))]
    while stack:
        item, prefix, indent = stack.pop()
        printer.print_line((prefix, "dim"), *_format_cells(item, width - len(prefix)))
        for index, child in enumerate(reversed(children.get(item["id"], []))):
            stack.append((child, indent + ("├─ " if index else "└─ "), indent + ("│  " if index else "   ")))


def print_explanation(printer: TextPrinter, decision: DecisionDict) -> None:
    printer.print_line((decision["question"], "bold"))
    printer.print_line(decision["chosen"], "\n")
    position = f"after step {decision['step']}, in turn {decision['turn']}, at {(decision['commit'] or '')[:10]}"
    rows = [
        ["decision", f"{decision['id']} ({decision['type']}{', superseded' if decision['superseded'] else ''})"],
        ["why", decision["rationale"]],
        *(["instead of", other] for other in decision["alternatives"]),
        ["confidence", "" if decision["confidence"] is None else f"{decision['confidence']:g}"],
        ["made", position if decision["commit"] else "with the plan"],
        *(["under", _format_decision(item)] for item in decision["ancestors"]),
        *(["led to", _format_decision(item)] for item in decision["children"]),
        *(["commit", f"{item['commit'][:8]} {item['subject']}"] for item in decision["commits"]),
    ]
    printer.print_table([], [row for row in rows if row[1]])


def print_undo_preview(printer: TextPrinter, preview: dict[str, Any]) -> None:
    rows = [
        *(["decision", _format_decision(item)] for item in preview["decisions"]),
        *(["commit", f"{item['commit'][:8]} {item['subject']}"] for item in preview["commits"]),
        *(["file", path] for path in preview["files"]),
        *(["subplan", name] for name in preview["subplans"]),
        *(["guidance", format_single_line(text)] for text in preview["guidance"]),
    ]
    heading = f"This would roll back to {preview['back_to'][:10]}, and undo:" if rows else "This would undo nothing."
    printer.print_line((heading, "bold"))
    printer.print_table([], rows)


def print_line_origin(printer: TextPrinter, origin: dict[str, Any]) -> None:
    printer.print_line((f"{origin['file']}:{origin['line']}", "bold"), "  ", (origin["text"].strip()[:200], "dim"))
    if not origin["commit"]:
        printer.print_line("This line is not committed yet.")
        return
    if origin["by"] != "plan" or not origin["goal"]:
        suffix = " It was a manual edit in this plan:" if origin["goal"] else ""
        printer.print_line(AUTHORSHIP_MESSAGES[origin["by"]] + suffix)
    rows = [["commit", f"{origin['commit'][:10]} {origin['subject']} ({origin['author']}, {origin['date']})"]]
    if origin["goal"]:
        missing_step = "not known: the plan's commits were squashed" if origin["is_squashed"] else ""
        rows += [
            ["plan", f"{origin['name']} ({origin['plan_file']})"],
            ["goal", format_single_line(origin["goal"], 400)],
            ["step", f"{origin['step']} ({origin['tool']})" if origin["step"] else missing_step],
            ["model", origin["model"] or origin["actor"]],
        ]
        for check in origin["checks"]:
            result = {True: "passed", False: "failed", None: "not run"}[check["passed"]]
            rows.append(["check", f"{check['name']}: {result}{', waived' if check['waived'] else ''}"])
        for decision in origin["decisions"]:
            if decision["parent"]:
                rationale = f". Why: {format_single_line(decision['rationale'], 200)}" if decision["rationale"] else ""
                rows.append(["decision", _format_decision(decision, 160) + rationale])
    printer.print_table([], [row for row in rows if row[1]])


def _format_cells(decision: DecisionDict, width: int) -> list[Cell]:
    label, color = DECISION_LABELS[decision["type"]]
    is_user_text = decision["type"] in ("prompt_definition", "user_intervention") and not decision["rationale"]
    omit_question = is_user_text or decision["type"] == "invariant_enforced"
    text = decision["chosen"] if omit_question else f"{decision['question']} -> {decision['chosen']}"
    suffix = "" if decision["confidence"] is None else f" ({decision['confidence']:g})"
    suffix += " [superseded]" if decision["superseded"] else ""
    max_chars = max(15, width - len(decision["id"] + label + suffix) - 3)
    if len(text) > max_chars:  # drop the question before truncating the answer
        text = decision["chosen"] or text
    text_cell = format_single_line(text, max_chars), "dim" if decision["superseded"] else ""
    return [(decision["id"], "dim"), " ", (label, color), " ", text_cell, (suffix, "dim")]


def _format_decision(decision: DecisionDict, width: int = 100) -> str:
    return "".join(cell if isinstance(cell, str) else cell[0] for cell in _format_cells(decision, width))
