"""The `add`, `list`, `show` and `remove` commands, which every kind of definition shares."""

from collections.abc import Callable
from typing import Any
lazy import json
lazy from pathlib import Path

import click

from cleveragents.cli import base, output
from cleveragents.cli.help import KIND_DESCRIPTIONS
from cleveragents.core.errors import Error, NotARepoError
lazy from cleveragents.core import config, redaction
lazy from cleveragents.core.config import Config
lazy from cleveragents.core.generated_yaml import dump_yaml
lazy from cleveragents.definitions import schemas, store, trust
lazy from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry, qualify_name
lazy from cleveragents.definitions.resources import ResourceResolver
lazy from cleveragents.definitions.summaries import collect_tool_names, summarize_definition
lazy from cleveragents.plans.store.plan_store import PlanStore
lazy from cleveragents.services.creation.action_resolver import is_archived
lazy from cleveragents.tools import tool_registry

ADD_REMOVE_COMMAND_NAMES = {"action": ("create", "remove"), "project": ("create", "delete")}

user_option = click.option("--user", "to_user", is_flag=True, help="Save it in your user directory, not in the repo.")
update_option = click.option("--update", is_flag=True, help="Replace a definition with the same name and version.")
config_option = click.option("--config", "-c", "file", type=click.Path(exists=True, dir_okay=False), help="YAML file.")


def open_registry() -> DefinitionRegistry:
    """Open the repo's registry or, outside a repo, one that still has the user's definitions."""
    try:
        return DefinitionRegistry(base.open_repo())
    except NotARepoError:
        return DefinitionRegistry(None)


def find_entry(registry: DefinitionRegistry, kind: str, name: str) -> DefinitionEntry:
    if kind == "resource" and registry.repo:
        return ResourceResolver(registry, registry.repo).get_resource(name)
    builtin_entry = _get_builtin_tool_entries().get(name.removeprefix("builtin/")) if kind == "tool" else None
    return builtin_entry or registry.get_entry(kind, name)


def add_entry(kind: str, file: str | None, data: dict[str, Any] | None, to_user: bool, update: bool) -> None:
    """Add a definition from `file`, or from the command line's `data`, and trust it."""
    if bool(file) == bool(data):
        raise base.UsageError(f"The {kind} needs exactly one source.", "Pass --config FILE, or see --help.")
    registry = open_registry()
    fields = {key: value for key, value in (data or {}).items() if value}
    text = config.read_text(Path(file)) if file else dump_yaml(fields)
    entry = store.add_definition(registry, kind, text, file or "the command line", to_user, update)
    if registry.repo:
        trust.grant_trust(registry.repo, [trust.create_entry_request(registry, entry).digest])
    for secret in redaction.find_secrets(text):
        line = text.count("\n", 0, secret.start) + 1
        warning = f"{entry.source}:{line} contains a credential. Write ${{VARIABLE}} there before you commit it."
        output.print_status((warning, "yellow"))
    report_change(entry, "Added")


def edit_entry(
    registry: DefinitionRegistry, entry: DefinitionEntry, edit: Callable[[Any], object], verb: str = "Changed"
) -> None:
    """Apply `edit` to the file of `entry`. The result is trusted only if the original was."""
    edited_entry = store.edit_definition(registry, entry, edit)
    if registry.repo:
        request = trust.create_entry_request(registry, entry, include_unset_variables=True)
        if not trust.filter_untrusted(registry.repo, [request]):
            trust.grant_trust(registry.repo, [trust.create_entry_request(registry, edited_entry).digest])
    report_change(edited_entry, verb)


def report_change(entry: DefinitionEntry, verb: str) -> None:
    output.print_text_result(summarize_definition(entry), f"{verb} the {entry.kind} {entry.label}, in {entry.source}")


def create_kind_group(kind: str) -> click.Group:
    group = base.CliGroup(kind, help=KIND_DESCRIPTIONS[kind])
    add_name, remove_name = ADD_REMOVE_COMMAND_NAMES.get(kind, ("add", "remove"))

    @group.command(add_name, help=f"Add a definition from a YAML file to .cleveragents/{kind}s/.")
    @config_option
    @user_option
    @update_option
    def add_definition(file: str | None, to_user: bool, update: bool) -> None:
        add_entry(kind, file, None, to_user, update)

    @group.command("list", help="List the definitions in every scope.")
    @click.option("--namespace", metavar="NAME", help="Only those in this namespace.")
    @click.option("--state", type=click.Choice(["available", "archived"]), help="Only those in this state.")
    @click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only those with this tag.")
    @click.option("--capability", metavar="TOOL", help="Only those that can use this tool.")
    def list_definitions(**filters: Any) -> None:
        list_entries(kind, **filters)

    @group.command("show", help="Show a definition. NAME@1.2.0 or NAME@1 selects a version.")
    @click.argument("name")
    @click.option("--history", is_flag=True, help="List its revisions, in files and in git.")
    def show_definition(name: str, history: bool) -> None:
        _show_entry(kind, name, history)

    @group.command(remove_name, help="Remove a definition, unless it is in use.")
    @click.argument("name")
    def remove_definition(name: str) -> None:
        remove_entry(kind, name)

    return group


def list_entries(
    kind: str, namespace: str | None, state: str | None, tags: tuple[str, ...], capability: str | None
) -> None:
    registry = open_registry()
    if kind == "resource" and registry.repo:
        entries = ResourceResolver(registry, registry.repo).list_resources()
    else:
        entries = registry.list_entries(kind)
    if kind == "tool":
        entries += _get_builtin_tool_entries().values()
    for _, load_error in registry.load_errors.values():
        output.print_status((load_error.message, "yellow"))
    default_tools = [tool.name for tool in tool_registry.DEFAULT_TOOLS] if capability else []
    summaries, rows = [], []
    for entry in entries:
        try:
            summary = summarize_definition(entry) | {"state": _get_entry_state(registry, entry)}
            tools = collect_tool_names(registry, entry, default_tools) if capability else set()
        except Error as error:
            output.print_status((error.message, "yellow"))
            continue
        is_match = namespace in (None, entry.name.partition("/")[0]) and state in (None, summary["state"])
        has_capability = not capability or capability.rpartition("/")[2] in tools
        if is_match and has_capability and set(tags) <= set(summary["tags"]):
            summaries.append(summary)
    for summary in summaries:
        scope = f"{summary['scope']}, archived" if summary["state"] == "archived" else summary["scope"]
        description = summary.get("text") or summary["description"] or summary.get("path") or ""
        rows.append([summary["name"], summary["version"] or "", scope, description])
    output.print_table_result(summaries, ["NAME", "VERSION", "SCOPE", "ABOUT"], rows, f"No {kind}s.")


def remove_entry(kind: str, name: str) -> None:
    registry = open_registry()
    entry = find_entry(registry, kind, name)
    plans = PlanStore(registry.repo).list_open_plans() if registry.repo else []
    dependents = [f"plan {plan.name}" for plan in plans if entry.digest in plan.record.definitions.values()]
    setting = {"automation-profile": "plan.automation_profile", "actor": "plan.escalation_actor"}.get(kind)
    if setting and qualify_name(Config(registry.repo.root if registry.repo else None)[setting] or "") == entry.name:
        dependents.append(f"the setting {setting}")
    removed = [item.source for item in store.remove_definition(registry, entry, "@" not in name, dependents)]
    output.print_text_result({"name": entry.name, "removed": removed}, f"Removed {', '.join(removed)}")


def _show_entry(kind: str, name: str, history: bool) -> None:
    registry = open_registry()
    if history and (entries := registry.list_revisions(kind, name.partition("@")[0])):
        revisions = [{"version": entry.version, "source": entry.source, "hash": entry.digest} for entry in entries]
        rows = [[revision["version"] or "", revision["hash"] or "", revision["source"] or ""] for revision in revisions]
        output.print_table_result(revisions, ["VERSION", "HASH", "SOURCE"], rows)
        return
    entry = find_entry(registry, kind, name)
    data = summarize_definition(entry) | {"state": _get_entry_state(registry, entry)}
    header = f"# {entry.scope}{', archived' if data['state'] == 'archived' else ''}: {entry.source}\n"
    output.print_text_result(data, (header, "dim"), entry.text.rstrip())


def _get_entry_state(registry: DefinitionRegistry, entry: DefinitionEntry) -> str:
    if entry.kind != "action":
        return "available"
    if entry.static_definition.reusable or not registry.repo:
        return str(entry.static_definition.state)
    return "archived" if is_archived(registry.repo, entry) else "available"


def _get_builtin_tool_entries() -> dict[str, DefinitionEntry]:
    """Return placeholder entries for the built-in tools, which are functions and have no definition file."""
    entries = {}
    for name, tool in tool_registry.BUILTIN_TOOLS.items():
        data = {"name": f"builtin/{name}", "description": tool.description, "input_schema": tool.schema}
        data |= {"read_only": not tool.can_write and not tool.is_interruptible}  # type: ignore[dict-item]
        text = json.dumps(data, indent=2)
        entries[name] = DefinitionEntry("tool", "builtin", "built in", text, data | {"code": "built in"})
    return entries


@click.command("schema", cls=base.CliCommand)
@click.argument("kind", type=click.Choice(list(KIND_DESCRIPTIONS)), metavar="KIND")
def print_schema(kind: str) -> None:
    """Print the JSON Schema of a kind of definition, for your editor."""
    schema = schemas.DEFINITION_KINDS[kind].model_json_schema()
    document = {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
    output.print_result(document, lambda printer: output.print_json(document, indent=2))


GROUPS = {kind: create_kind_group(kind) for kind in KIND_DESCRIPTIONS}
