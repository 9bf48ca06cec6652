"""Markdown rendering of a plan's envelope."""

import html
import json
import re
from typing import Any

from cleveragents.cli.views.plans import format_check, format_usage


def render_markdown(envelope: dict[str, Any]) -> str:
    result, metadata, verification = envelope["result"], envelope["metadata"], envelope["verification"]

    def format_code(text: str) -> str:
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{fence} {' '.join(text.split())} {fence}" if len(fence) > 1 else f"`{' '.join(text.split())}`"

    def format_section(title: str, items: list[str]) -> str:
        return f"## {title}\n\n" + "\n".join(f"- {item}" for item in items) if items else ""

    output = "\n".join(f"    {line}" for line in json.dumps(result["output"], indent=2).split("\n"))
    details = [f"Plan {format_code(metadata['plan'])}, {metadata['processing_state']}"]
    details += [f"Actor {format_code(metadata['actor'])}", f"{metadata['started']} to {metadata['updated']}"]
    verifiers = [format_code(format_check(check)[0]) for check in verification["verifiers"]]
    parts = [
        f"# {html.escape(metadata['title'], quote=False)}",
        html.escape(result["summary"], quote=False),
        f"## Output\n\n{output}" if result["output"] is not None else "",
        format_section("Changed files", [format_code(path) for path in result["changed_files"]]),
        format_section("Verification", [f"Confidence {verification['confidence']:g}", *verifiers]),
        format_section("Flagged", [format_code(flag) for flag in verification["flags"]]),
        format_section("About", [*details, format_usage(metadata["usage"])]),
    ]
    return "\n\n".join(filter(None, parts))
