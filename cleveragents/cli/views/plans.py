"""Text rendering of plans, from the same data as the JSON output."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from cleveragents.cli.output import Cell, TextPrinter, get_terminal_width
from cleveragents.core.constants import get_short_id

STATE_COLORS = {"complete": "green", "applied": "green", "processing": "cyan", "errored": "red", "cancelled": "dim"}
MAX_DIFFSTAT_FILES = 30
COMMANDS_BY_ERROR_CODE = {
    "blocked": ['prompt {} "..."'],
    "approval_needed": ["approve {}", "deny {} --reason TEXT"],
    "check_cannot_run": ["execute {} --check CMD"],
}


def format_state(plan: Mapping[str, Any]) -> Cell:
    name = "interrupted" if plan["interrupted"] else "reverted" if plan["reverted"] else plan["processing_state"]
    return name, STATE_COLORS.get(plan["processing_state"], "yellow")


def format_usage(usage: Mapping[str, Any]) -> str:
    return f"{usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out, {_format_cost(usage)}"


def _format_cost(usage: Mapping[str, Any]) -> str:
    cost = usage["cost_usd"]
    return "no known price" if cost is None else f"${cost:.{2 if cost >= 0.1 else 4}f}"


def print_plan_table(printer: TextPrinter, plans: Sequence[Mapping[str, Any]]) -> None:
    if not plans:
        printer.print_line('No plans. Start one with: cleveragents run "GOAL"')
        return
    rows = []
    for plan in plans:
        checks, created = format_pass_count(plan), plan["created"][:10]
        rows.append([get_short_id(plan["name"]), format_state(plan), plan["phase"], checks, created, plan["title"]])
    printer.print_table(["ID", "STATE", "PHASE", "CHECKS", "CREATED", "TITLE"], rows)


def print_plan(printer: TextPrinter, plan: Mapping[str, Any], show_next_steps: bool = True) -> None:
    printer.print_line((plan["title"], "bold"))
    rows: list[list[Cell]] = [
        ["plan", f"{get_short_id(plan['name'])} ({plan['id']})"],
        ["state", format_state(plan)],
        ["branch", f"{plan['branch']} -> {plan['target'] or '(no target)'}, from {plan['base'][:10]}"],
        ["actor", plan["execution_actor"]],
    ]
    if plan["usage"]["input_tokens"]:
        rows.append(["usage", format_usage(plan["usage"])])
    if plan["reason"] and show_next_steps:
        rows.append(["reason", plan["reason"]])
    rows += [["check", format_check(check)] for check in plan["checks"]] or [["check", ("none set", "dim")]]
    if 0 < plan["confidence"] < 1:
        rows.append(["confidence", f"{plan['confidence']:g}"])
    rows += [[key, " ".join(plan[key])] for key in ("projects", "linked") if plan[key]]
    if plan["estimate"] and plan["processing_state"] in ("queued", "processing", "paused"):
        rows.append(["estimate", plan["estimate"]])
    if plan["parent"]:
        rows.append(["subplan of", plan["parent"][-6:].lower()])
    rows += [["subplan", _format_subplan(item)] for item in plan["subplans"]]
    rows += [["flagged", (flag, "yellow")] for flag in plan["flags"]]
    if merge := plan.get("merge"):
        rows += _build_merge_rows(merge)
        for other in plan["overlaps"]:
            rows.append(["overlaps", (f"{other['name']}: {', '.join(other['paths'][:10])}", "yellow")])
    printer.print_table([], rows)
    if plan["summary"]:
        printer.print_line("\n" + plan["summary"].strip())
    _print_diffstat(printer, plan["changes"])
    if show_next_steps and (commands := _list_next_commands(plan)):
        text = "\n      ".join(f"cleveragents plan {command}" for command in commands)
        printer.print_line("\n", ("Next: ", "bold"), text)


def format_check(check: Mapping[str, Any]) -> Cell:
    result, color = {True: ("passed", "green"), False: ("failed", "red"), None: ("not run", "yellow")}[check["passed"]]
    if check["passed"] is None and check["stale"]:
        result = "stale (the code has changed since)"
    elif check["skipped"]:
        result, color = "not needed (the plan does not touch it)", "dim"
    elif check["mode"] != "required":
        result, color = f"{result} (informational)", color.replace("red", "yellow")
    result += f": {check['message']}" if check["message"] else ""
    result += ", waived" if check["waived"] else ""
    if check["fails_on_base"] and check["passed"] is False:
        result += " (it fails on the base commit too)"
    return f"{check['name']}: {result}", color


def _format_subplan(subplan: Mapping[str, Any]) -> Cell:
    attempt = f", attempt {subplan['attempt']}" if subplan["attempt"] > 1 else ""
    note = subplan["note"].partition("\n")[0]
    color = {"merged": "yellow" if note else "green", "open": "cyan", "failed": "red"}.get(subplan["outcome"], "dim")
    text = f"{subplan['name']} ({subplan['id'][-6:].lower()}{attempt}): {subplan['outcome']}"
    return f"{text}. {note}" if note else text, color


def print_attempts_table(printer: TextPrinter, attempts: Sequence[Mapping[str, Any]]) -> None:
    rows = []
    for plan in attempts:
        short_id = get_short_id(plan["name"]), "bold" if plan is attempts[0] else ""
        diffstat = "+{} -{}".format(*_count_changed_lines(plan["changes"])) + (" (flagged)" if plan["flags"] else "")
        usage = _format_cost(plan["usage"]), f"{plan['seconds']:.0f} s"
        rows.append([short_id, format_state(plan), format_pass_count(plan), diffstat, *usage, plan["execution_actor"]])
    printer.print_table(["ID", "STATE", "CHECKS", "DIFF", "COST", "TIME", "ACTOR"], rows)


def format_pass_count(plan: Mapping[str, Any]) -> str:
    passed = sum(check["passed"] is True for check in plan["checks"])
    return f"{passed}/{len(plan['checks'])}" if plan["checks"] else "-"


def _count_changed_lines(changes: Sequence[Mapping[str, Any]]) -> list[int]:
    return [sum(change[key] or 0 for change in changes) for key in ("added", "removed")]


def _build_merge_rows(merge: Mapping[str, Any]) -> list[list[Cell]]:
    rows: list[list[Cell]] = [["conflict", (f"{item['path']} ({item['kind']})", "red")] for item in merge["conflicts"]]
    if merge["clean"]:
        suffix = ", which has moved: the checks will run on the merged tree" if merge["target_moved"] else ""
        rows.append(["merge", (f"merges cleanly into {merge['into']}{suffix}", "green")])
    if merge["obstacle"]:
        rows.append(["obstacle", (merge["obstacle"], "yellow")])
    return rows


def _print_diffstat(printer: TextPrinter, changes: Sequence[Mapping[str, Any]]) -> None:
    printer.print_line()
    shown = changes[:MAX_DIFFSTAT_FILES]
    names = [f"{change['from']} => {change['path']}" if "from" in change else change["path"] for change in shown]
    max_chars = max(20, get_terminal_width() - 16) if sys.stdout.isatty() else sys.maxsize
    names = [name if len(name) <= max_chars else f"...{name[3 - max_chars :]}" for name in names]
    for name, change in zip(names, changes, strict=False):
        counts: list[Cell] = [(f"+{change['added']}", "green"), " ", (f"-{change['removed']}", "red")]
        padded_name = name.replace("\n", " ").ljust(min(60, max(map(len, names))))
        printer.print_line(f" {padded_name} | ", *(["binary"] if change["added"] is None else counts))
    added, removed = _count_changed_lines(changes)
    noun = "file" if len(changes) == 1 else "files"
    printer.print_line(f" {len(changes)} {noun} changed, +{added} -{removed}" if changes else " No changes.")


def _list_next_commands(plan: Mapping[str, Any]) -> list[str]:
    if templates := COMMANDS_BY_ERROR_CODE.get(plan.get("waiting_for") or ""):
        return [template.format(get_short_id(plan["name"])) for template in templates]
    commands = {
        "complete": ["diff", "apply"] if plan["changes"] else ["artifacts" if plan["read_only"] else "cancel"],
        "conflicted": ["path", "apply"],
        "processing": ["trace --follow", "pause"],
        "applied": [],
        "cancelled": [],
    }.get(plan["processing_state"], ["execute"])
    return [f"{command} {get_short_id(plan['name'])}" for command in commands]
