"""Text rendering of chat sessions."""

from typing import Any

from cleveragents.cli import output
from cleveragents.cli.views.plans import format_usage
from cleveragents.git.repo import format_single_line


def print_session(printer: output.TextPrinter, details: dict[str, Any]) -> None:
    rows = {
        "session": f"{details['short_id']} ({details['id']})",
        "imported from": details["imported_from"],
        "actor": details["actor"] or "the default model",
        "checks": "; ".join(details["checks"]),
        "plans": " ".join(details["plans"]),
        "usage": format_usage(details["usage"]),
    }
    printer.print_table([], [row for row in rows.items() if row[1]])
    print_messages(printer, details["messages"])


def print_messages(printer: output.TextPrinter, messages: list[dict[str, Any]]) -> None:
    for message in messages:
        usage = f", so far {format_usage(message['usage'])}" if message["role"] == "assistant" else ""
        metadata = f" {message['time']}{usage}{', stopped' if message['stopped'] else ''}"
        printer.print_line("\n", (f"{message['sequence']} {message['role']}", "bold"), (metadata, "dim"))
        for call in message["calls"]:
            arguments = format_single_line(call["arguments"], 100)
            printer.print_line("  ", (format_single_line(call["tool"]), "cyan"), (f" {arguments}", "dim"))
        if message["text"]:  # indented, so that it cannot spoof another message's heading
            printer.print_line("  " + message["text"].replace("\n", "\n  "))
