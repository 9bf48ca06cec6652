"""Auditing definitions for load errors, unresolved references, credentials and risky commands."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from cleveragents.core import redaction
from cleveragents.core.config import Config
from cleveragents.core.errors import DefinitionNotFoundError, Error
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry
from cleveragents.definitions.resources import ResourceResolver
from cleveragents.definitions.schemas import DEFINITION_KINDS
from cleveragents.services.creation.pinning import pin_definition
from cleveragents.tools import tool_registry
from cleveragents.tools.custom import agent_skills

Severity = Literal["high", "medium", "low"]
RISKY_PATTERNS: list[tuple[Severity, str, str]] = [
    ("high", "runs a download", r"\b(curl|wget)\b[^|\n]*\|\s*(sudo\s+)?(\w*sh|python\d?)\b"),
    ("high", "deletes a root or home directory", r"\brm\s+(-\S+\s+)+[\"']?(/|~|\$\{?HOME\}?)/?\*?[\"']?(\s|$)"),
    ("high", "runs decoded text", r"base64\s+(-d|--decode)[^|\n]*\|\s*\w*sh\b"),
    ("medium", "runs text as code", r"\b(eval|exec)\s*\(|\beval\s+[\"$]|__import__|pickle\.loads"),
    ("medium", "builds a shell command", r"os\.system\(|shell\s*=\s*True"),
    ("medium", "accesses a credential file", r"\.ssh/|\.aws/|\.netrc|\.git-credentials|/etc/shadow"),
    ("medium", "runs as root", r"\bsudo\s"),
    ("low", "disables a safeguard", r"--no-verify|--insecure|verify\s*=\s*False|push\s.*--force|chmod\s+(-R\s+)?777"),
]
HARDCODED_SECRET_PATTERN = (
    r"(?i)^\s*-?\s*[\w-]*(api[_-]?key|token|secret|password)\s*:\s*[\"']?(?!\$\{|\{\{)[^\s\"'{\[]{8,}[\"']?\s*$"
)


@dataclass(frozen=True)
class AuditFinding:
    file: str
    line_number: int
    severity: Severity
    description: str
    is_credential: bool = False


def find_definition_errors(registry: DefinitionRegistry, config: Config) -> Iterator[Error]:
    # No definition is run or displayed here, so trust is not required.
    definitions = PinnedDefinitions(registry, needs_trust=False)
    resources = ResourceResolver(registry, registry.repo) if registry.repo else None
    for entry in list_custom_entries(registry):
        try:
            if entry.kind not in ("resource", "project", "invariant"):
                pin_definition(definitions, config, entry.kind, entry.label, needs_key=False)
            else:
                for kind, name in entry.definition.iter_references():
                    if kind == "resource" and resources:
                        resources.get_resource(name)
                    elif kind != "tool" or not tool_registry.find_builtin_tool(name):
                        registry.get_entry(kind, name)
            if entry.kind == "skill" and registry.repo:
                agent_skills.load_agent_skills(entry, registry.repo)
        except Error as error:
            if isinstance(error, DefinitionNotFoundError):
                error.set_location(entry.source)
            yield error
    yield from (error for _, error in registry.load_errors.values())


def list_custom_entries(registry: DefinitionRegistry) -> list[DefinitionEntry]:
    return [entry for kind in DEFINITION_KINDS for entry in registry.list_entries(kind) if entry.scope != "builtin"]


def audit_entry(entry: DefinitionEntry) -> Iterator[AuditFinding]:
    text = entry.text
    secret_labels = {text.count("\n", 0, secret.start) + 1: secret.label for secret in redaction.find_secrets(text)}
    for line_number, line in enumerate(text.split("\n"), 1):
        if line_number in secret_labels or re.match(HARDCODED_SECRET_PATTERN, line[:2000]):
            label = f" ({secret_labels[line_number]})" if line_number in secret_labels else ""
            yield AuditFinding(entry.source, line_number, "high", f"contains a credential{label}", is_credential=True)
        if not line.lstrip().startswith("#"):
            for severity, description, pattern in RISKY_PATTERNS:
                if re.search(pattern, line[:2000]):
                    yield AuditFinding(entry.source, line_number, severity, description)
