"""Resolving projects and resources into the scope of the plan in each repo."""

from pathlib import Path
from typing import Any

from cleveragents.core.config import Config
from cleveragents.core.errors import Error
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry, qualify_name
from cleveragents.definitions.resources import ResourceResolver
from cleveragents.plans.check import Check
from cleveragents.services.creation.checks import create_resource_checks
from cleveragents.services.creation.pinning import pin_definition
from cleveragents.tools import tool_registry


def resolve_repo_scopes(
    definitions: PinnedDefinitions, resources: ResourceResolver, projects: list[DefinitionEntry]
) -> dict[Path, dict[str, Any]]:
    """Return, for each repo that `projects` write to, the record fields for its writable paths, checks and tools."""
    links = [link for project in projects for link in project.definition.resources]
    linked = [definitions.pin_entry(resources.get_resource(link.name)) for link in links]
    locations = [(resources.locate_resource(entry), link.read_only) for entry, link in zip(linked, links, strict=True)]
    roots = dict.fromkeys(location.repo_root for location, read_only in locations if not read_only)
    scopes = {}
    for root in sorted(roots or [resources.repo.root], key=lambda root: root != resources.repo.root):
        defined = resources.defined.values()
        relevant = [entry for entry in defined if _is_relevant_resource(definitions, resources, entry, root, linked)]
        # Without a project, the resources that cover the whole repo provide the tools.
        bound = linked or [entry for entry in relevant if resources.locate_resource(entry).path == "."]
        checks = _collect_checks(definitions, resources, relevant, projects)
        scopes[root] = {"checks": checks, **_collect_tools(definitions, resources, bound)}
        if links:
            paths = [(location.path, read_only) for location, read_only in locations if location.repo_root == root]
            scopes[root]["inside"] = [path for path, read_only in paths if not read_only]
            scopes[root]["read_only_paths"] = [path for path, read_only in paths if read_only]
    return scopes


def _is_relevant_resource(
    definitions: PinnedDefinitions,
    resources: ResourceResolver,
    entry: DefinitionEntry,
    root: Path,
    linked_resources: list[DefinitionEntry],
) -> bool:
    """Return whether the resource `entry` is in the repo at `root` and has validations or tools."""
    if not (entry.static_definition.validations or entry.static_definition.tools):
        return False
    if entry in linked_resources:
        return resources.locate_resource(entry).repo_root == root
    if entry.scope == "repo":
        if any(entry.static_definition.iter_permissions()):
            return False  # a resource outside the repo is accessed only if a project links it
        return resources.locate_resource(definitions.pin_entry(entry)).repo_root == root
    try:
        return resources.locate_resource(entry).repo_root == root
    except Error:
        return False  # a user-scope resource whose repo no longer exists


def _collect_checks(
    definitions: PinnedDefinitions,
    resources: ResourceResolver,
    repo_resources: list[DefinitionEntry],
    projects: list[DefinitionEntry],
) -> list[Check]:
    project_names, checks = {project.name for project in projects}, []
    for entry in repo_resources:
        validations = entry.definition.validations
        names = [item.name for item in validations if not item.project or qualify_name(item.project) in project_names]
        if names:
            checks += create_resource_checks(definitions, resources, entry, names)
    return checks


def _collect_tools(
    definitions: PinnedDefinitions, resources: ResourceResolver, bound_resources: list[DefinitionEntry]
) -> dict[str, list[str]]:
    def pin_tool(name: str) -> str:
        if tool_registry.find_builtin_tool(name):
            return name
        return definitions.qualify_reference(pin_definition(definitions, Config(None), "tool", name), name)

    tools = [pin_tool(name) for entry in bound_resources for name in entry.static_definition.tools]
    all_tools = [name for entry in resources.defined.values() for name in entry.static_definition.tools]
    withheld_keys = set(map(tool_registry.get_tool_key, all_tools)) - set(map(tool_registry.get_tool_key, tools))
    return {"tools": tools, "withheld_tools": sorted(withheld_keys)}
