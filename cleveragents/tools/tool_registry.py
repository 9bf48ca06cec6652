"""Resolution of tool and skill references to the tools of one workspace."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.definitions.registry import BUILTIN_PREFIX, DefinitionEntry, qualify_name
from cleveragents.tools.builtin import files, forge, history, notes, reporting, search, shell, subplans
from cleveragents.tools.custom import agent_skills
from cleveragents.tools.custom.programs import CustomTool
from cleveragents.tools.tool import Tool
from cleveragents.tools.workspace import Workspace
lazy from cleveragents.tools.custom.mcp import McpConnection

DEFAULT_TOOLS: list[Tool] = [*files.TOOLS, *search.TOOLS, shell.RUN_COMMAND, notes.PROPOSE_NOTE]
BUILTIN_TOOLS: dict[str, Tool] = {
    tool.name: tool
    for tool in (*DEFAULT_TOOLS, *reporting.TOOLS, *history.TOOLS, *forge.TOOLS, subplans.SPAWN_SUBPLANS)
}


def find_builtin_tool(reference: str) -> Tool | None:
    return BUILTIN_TOOLS.get(reference.removeprefix(BUILTIN_PREFIX))


def get_tool_key(reference: str) -> str:
    """Return a key that is equal for all references to the same tool."""
    return tool.name if (tool := find_builtin_tool(reference)) else qualify_name(reference.partition("@")[0])


@dataclass(frozen=True)
class ResolvedTool:
    tool: Tool
    key: str  # identifies the tool, regardless of which skill provided it
    origin: str


class ToolRegistry(ExitStack):
    """The tools of a workspace. Closing the registry stops the MCP servers that it started."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, self._definitions = workspace, workspace.definitions
        self._mcp_tools: dict[str, list[Tool]] = {}

    def get_tool(self, reference: str, skills: Iterable[str] = ()) -> Tool:
        return self.resolve_tool(reference, skills).tool

    def resolve_tool(self, reference: str, skills: Iterable[str] = ()) -> ResolvedTool:
        """Resolve `reference` to a built-in tool, a tool of one of `skills`, or a standalone tool, in that order."""
        if tool := find_builtin_tool(reference):
            return ResolvedTool(tool, tool.name, "")
        for include_mcp in (False, True):  # start MCP servers only if the tool is not found without them
            for resolved in self.list_skill_tools(skills, include_mcp):
                if reference in (resolved.tool.name, resolved.key):
                    return resolved
        entry = self._definitions.get_entry("tool", reference)
        return ResolvedTool(CustomTool(entry.definition, self.get_tool), entry.name, "")

    def list_skill_tools(self, skills: Iterable[str], include_mcp: bool = True) -> list[ResolvedTool]:
        """Return the tools of `skills` and of the skills that they include, without duplicates."""
        tools_by_key: dict[str, ResolvedTool] = {}
        loaded_skills: list[agent_skills.AgentSkill] = []
        for skill, path in flatten_skills(self._definitions.get_entry, skills):
            origin = " > ".join(path)
            for resolved in self._iter_direct_tools(skill, origin, include_mcp):
                tools_by_key.setdefault(resolved.key, resolved)
            loaded_skills += agent_skills.load_agent_skills(skill, self._workspace.worktree.repo)
        if loaded_skills:
            origin = f"SKILL.md: {', '.join(item.name for item in loaded_skills)}"
            tools_by_key["use_skill"] = ResolvedTool(agent_skills.create_skill_tool(loaded_skills), "use_skill", origin)
        return list(tools_by_key.values())

    def _iter_direct_tools(self, skill: DefinitionEntry, origin: str, include_mcp: bool) -> Iterator[ResolvedTool]:
        yield from (replace(self.resolve_tool(reference), origin=origin) for reference in skill.definition.tools)
        inline_tools: dict[str, Tool] = {}
        for definition in skill.definition.inline_tools:
            # An inline tool's steps can use those before it, so they cannot form a cycle.
            tool = CustomTool(definition, partial(self._get_step_tool, dict(inline_tools)))
            inline_tools |= {definition.name: tool, tool.name: tool}
            yield ResolvedTool(tool, f"{skill.name}/{tool.name}", f"{origin} (inline)")
        for spec in skill.definition.mcp_servers if include_mcp else ():
            if (key := spec.model_dump_json()) not in self._mcp_tools:
                self._workspace.prepare_sandbox()
                server = McpConnection(spec, self._workspace.worktree.root, self._workspace.worktree.repo.root)
                self.callback(server.close)
                self._mcp_tools[key] = list(server.list_tools())
            for mcp_tool in self._mcp_tools[key]:
                yield ResolvedTool(mcp_tool, f"{spec.name}/{mcp_tool.name}", f"{origin} (MCP server {spec.name})")

    def _get_step_tool(self, inline_tools: dict[str, Tool], reference: str) -> Tool:
        return inline_tools.get(reference) or self.get_tool(reference)


def flatten_skills(
    get_entry: Callable[[str, str], DefinitionEntry], skills: Iterable[str]
) -> Iterator[tuple[DefinitionEntry, tuple[str, ...]]]:
    """Yield each skill once, with the include path that first reached it."""
    seen: set[str] = set()

    def visit_skill(reference: str, path: tuple[str, ...]) -> Iterator[tuple[DefinitionEntry, tuple[str, ...]]]:
        skill = get_entry("skill", reference)
        if skill.label in path:
            message = f"Skills include each other in a cycle: {' -> '.join([*path, skill.label])}"
            raise Error("bad_definition", message, "Remove one of those includes.", EXIT_USAGE)
        if skill.label not in seen:
            seen.add(skill.label)
            yield skill, (*path, skill.label)
            for included in skill.static_definition.includes:
                yield from visit_skill(included, (*path, skill.label))

    for reference in skills:
        yield from visit_skill(reference, ())


def index_tools_by_name(resolved_tools: Iterable[ResolvedTool]) -> dict[str, Tool]:
    """Index the tools by names that providers accept. A tool whose name is taken uses its qualified name."""
    tools_by_name: dict[str, Tool] = {}
    for resolved in {resolved.key: resolved for resolved in resolved_tools}.values():
        names = (resolved.tool.name, resolved.key)
        short_name, qualified_name = (re.sub(r"[^A-Za-z0-9_-]", "_", name)[-64:] for name in names)
        tools_by_name[qualified_name if short_name in tools_by_name else short_name] = resolved.tool
    return tools_by_name


_registries: dict[Workspace, ToolRegistry] = {}


def get_tool_registry(workspace: Workspace) -> ToolRegistry:
    """Return the registry of `workspace`, which is created on first use and closed with it."""
    if workspace not in _registries:
        _registries[workspace] = workspace.resources.enter_context(ToolRegistry(workspace))
        workspace.resources.callback(_registries.pop, workspace)
    return _registries[workspace]
