"""Summaries of definitions for `list` and `show`."""

from contextlib import suppress
from typing import Any

from cleveragents.core.errors import Error
from cleveragents.core.yaml_files import to_snake_case
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry

TOOL_PROVIDER_KINDS = ("actor", "skill", "tool")


def summarize_definition(entry: DefinitionEntry) -> dict[str, Any]:
    """Return the fields of `entry`, including defaults, with each `${VAR}` unexpanded."""
    fields: dict[str, Any] = entry.static_definition.model_dump(mode="json", by_alias=True)
    if entry.variables:
        fields |= {to_snake_case(key): value for key, value in entry.data.items() if value is not None}
    return fields | {"name": entry.name, "scope": entry.scope, "source": entry.source}


def collect_tool_names(registry: DefinitionRegistry, entry: DefinitionEntry, default_tools: list[str]) -> set[str]:
    """Return the names of the tools reachable from `entry`. An MCP server contributes only its `include` filter."""
    tool_names: set[str] = set()
    entries = [entry]
    for member in entries:
        definition = member.static_definition
        actors = definition.execution_candidates if member.kind == "action" else None
        uses_plain_model = actors is not None and not (actors and registry.find_entry("actor", actors[0]))
        if uses_plain_model or (member.kind == "actor" and definition.type == "llm" and definition.tools is None):
            tool_names.update(default_tools)
        elif member.kind == "tool":
            tool_names.add(member.name)
        tool_names.update(tool.name for tool in getattr(definition, "inline_tools", ()))
        for server in getattr(definition, "mcp_servers", ()):
            tool_names.update(server.tool_filter.include if server.tool_filter else ())
        tool_names.update(name for kind, name in definition.iter_references() if kind == "tool")
        for kind, name in definition.iter_references():
            with suppress(Error):
                if kind in TOOL_PROVIDER_KINDS and (other := registry.find_entry(kind, name)) and other not in entries:
                    entries.append(other)
    return {name.partition("@")[0].rpartition("/")[2] for name in tool_names}
