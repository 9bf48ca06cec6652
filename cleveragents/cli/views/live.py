"""Live display of events: plain lines and, on a terminal, a status line below them."""

import json
import sys
import time
from typing import Any

import click
lazy from rich.console import Console
lazy from rich.text import Text

from cleveragents.cli import base, output
from cleveragents.cli.output import Cell
from cleveragents.cli.views.plans import format_usage
from cleveragents.core.event_types import Event
from cleveragents.core.events import strip_provider_data
from cleveragents.git.repo import format_single_line
from cleveragents.tools.permissions.approvals import ApprovalAnswer

MAIN_ARGUMENTS = ("command", "pattern", "path", "source", "glob", "status", "question")


def format_event(event: Event) -> list[list[Cell]]:
    match event["type"]:
        case "started":
            source = "a snapshot of your uncommitted work" if event["dirty"] else event["target"] or "a detached HEAD"
            return [[(f"Plan {event['plan']}", "bold"), f" from {event['base'][:10]} ({source})"]]
        case "state" if event["state"] == "processing":
            return [[(event["phase"].capitalize(), "bold")]]
        case "sandbox":
            return [[(f"  sandbox: {event['backend']}{', with the network' if event['network'] else ''}", "dim")]]
        case "reply" if event["message"]["text"].strip():
            return [[(f"  {format_single_line(event['message']['text'], 200)}", "dim")]]
        case "tool_call":
            argument = next((event["arguments"][name] for name in MAIN_ARGUMENTS if event["arguments"].get(name)), "")
            text = f" {format_single_line(str(argument), 100)}".rstrip()
            return [["  ", (format_single_line(event["tool"]), "cyan"), text]]
        case "tool_result" if event["message"]["failed"]:
            text = event["message"]["text"][-200:] if event["tool"] == "run_command" else event["message"]["text"]
            return [[(f"    {format_single_line(text, 200)}", "yellow")]]
        case "tool_result" if strategy := event["data"].get("strategy"):
            steps = enumerate(strategy["steps"], 1)
            return [[f"    {number}. {format_single_line(step, 150)}"] for number, step in steps]
        case "tool_result" if todos := event["data"].get("todos"):
            items = ((format_single_line(todo["status"]), format_single_line(todo["content"], 150)) for todo in todos)
            return [[(f"    [{status}] {content}", "dim")] for status, content in items]
        case "commit":
            return [["    ", (event["commit"][:8], "green"), f" {format_single_line(event['subject'])}"]]
        case "left_out" | "undone":
            label, paths = event["type"].replace("_", " "), list(event["paths"].items())[:20]
            return [[(f"    {label}: {format_single_line(path, 150)} ({reason})", "yellow")] for path, reason in paths]
        case "check":
            label = f"  check {format_single_line(event['name'])}{' on the base commit' if event['on_base'] else ''}: "
            if event["passed"]:
                return [[label, ("passed", "green")]]
            return [[label, (f"failed ({format_single_line(event['how'], 200)})".removesuffix(" ()"), "red")]]
        case "retry":
            return [[(f"  {format_single_line(event['reason'], 200)} Retrying in {event['wait']:.0f} s.", "yellow")]]
        case "compacting":
            return [[("  compacting the conversation", "dim")]]
        case "applied":
            return [[("Applied", "green"), f" to {event['target']} as {event['commit'][:10]}"]]
        case "reverted":
            return [[("Reverted", "green"), f" on {event['target']} with {event['commit'][:10]}"]]
        case "estimate":
            return [[(f"  estimate: {format_single_line(event['text'], 400)}", "dim")]]
        case "decision" if event["made"]["type"] == "strategy_choice":
            return [[(f"  {format_single_line(event['made']['rationale'], 400)}", "dim")]]
        case "subplan" if event["news"]:
            return [["    ", (event["plan"].rpartition("-")[2], "green"), f" subplan {event['news']}"]]
        case "rewound":
            text = f" to {event['to'][:10]}. The undone commits are kept at {event['old_tip'][:10]}."
            return [[("Rolled back", "bold"), text]]
        case "note":
            return [[(event["text"], "yellow")]]
    return []


def format_trace_line(event: Event) -> list[Cell]:
    hidden_keys = ("type", "time", "system", "fingerprint")
    fields = {key: value for key, value in strip_provider_data(event).items() if key not in hidden_keys}
    timestamp = time.strftime("%H:%M:%S ", time.localtime(event["time"]))
    return [(timestamp, "dim"), (event["type"], "cyan"), f" {json.dumps(fields, ensure_ascii=False)[:2000]}"]


class EventDisplay:
    def __init__(self, trace: bool = False, quiet: bool = False) -> None:
        self._trace, self._quiet = trace, quiet
        self._is_animated = sys.stderr.isatty() and output.OutputSettings.format in (None, "rich") and not trace
        self._status: Any = None
        self._activity = "working"
        self._usage: dict[str, Any] = {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0}

    def __call__(self, event: Event) -> None:
        if self._quiet and event["type"] in ("started", "state", "reply", "sandbox", "estimate"):
            return
        try:
            if output.OutputSettings.trace_json:
                output.print_json(strip_provider_data(event))
            elif self._trace and event["type"] not in ("text", "waiting"):
                output.print_status(*format_trace_line(event))
            elif self._is_animated:
                self._update_status(event)
            else:
                for line in format_event(event):
                    output.print_status(*line)
        except OSError:
            pass  # a closed terminal or pipe must not fail the step

    def ask_confirmation(self, question: str) -> bool:
        self.close()
        return base.ask_confirmation(question)

    def ask_approval(self, question: str, topic: str) -> ApprovalAnswer:
        self.close()
        output.print_status((question.replace("\x1b", "\u241b").replace("\r", "\u240d"), "yellow"))
        choices = click.Choice(["y", "a", "n", "yes", "always", "no"], case_sensitive=False)
        prompt = output.sanitize_text(f"[y]es, this once; [a]lways, for {topic} in this plan; or [n]o")
        choice = click.prompt(prompt, type=choices, show_choices=False, err=True)[0]
        reason = click.prompt("Why not?", default="", show_default=False, err=True) if choice == "n" else ""
        return ApprovalAnswer(choice != "n", choice == "a", reason)

    def close(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None

    def _update_status(self, event: Event) -> None:
        if not self._status:
            self._status = Console(stderr=True, highlight=False).status("")
            self._status.start()
        for line in format_event(event):
            self._status.console.print(Text.from_ansi("".join(output.style_cell(cell, sys.stderr) for cell in line)))
        for key, amount in event.get("usage", {}).items():
            self._usage[key] = None if None in (amount, self._usage[key]) else self._usage[key] + amount
        labels = {"waiting": "thinking: ", "tool_call": event.get("tool"), "checking": f"checking {event.get('name')}"}
        if event["type"] == "text":
            self._activity = (self._activity + event["text"])[-400:]
        elif label := labels.get(event["type"]):
            self._activity = label
        status = f"{format_usage(self._usage)} | {format_single_line(self._activity, 400)[-60:]}"
        self._status.update(Text(status, "dim", no_wrap=True, overflow="ellipsis"))
