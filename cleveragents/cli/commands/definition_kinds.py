"""The commands that only one kind of definition has."""

import re
from collections.abc import Callable
from typing import Any
lazy import os
lazy import posixpath
lazy from contextlib import suppress

import click

from cleveragents.cli import base, output
from cleveragents.cli.commands import definitions
from cleveragents.cli.commands.definitions import GROUPS, config_option, update_option, user_option
from cleveragents.core.errors import EXIT_USAGE, Error
lazy from cleveragents.cli.interactive import open_plan, show_plan
lazy from cleveragents.definitions.pinned import PinnedDefinitions
lazy from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry, qualify_name
lazy from cleveragents.definitions.resources import ResourceResolver
lazy from cleveragents.definitions.store import get_key_spelling
lazy from cleveragents.services.creation import amendments
lazy from cleveragents.services.creation.checks import create_resource_checks, create_validation_check
lazy from cleveragents.services.creation.invariants import resolve_invariants
lazy from cleveragents.tools.permissions.allowances import is_within_directory

EDGE_KINDS = ("contains", "references", "derived_from")


@GROUPS["action"].command("archive")
@click.argument("name")
def archive_action(name: str) -> None:
    """Archive an action. It is kept, but no new plan can use it."""
    registry = definitions.open_registry()
    entry = registry.get_entry("action", name)
    definitions.edit_entry(registry, entry, lambda document: document.update(state="archived"), "Archived")


def _add_owner_options(function: Callable[..., None]) -> Callable[..., None]:
    for name in ("plan", "project", "resource", "action"):
        function = click.option(f"--{name}", metavar="NAME", help=f"For this {name}.")(function)
    return click.argument("name")(function)


@GROUPS["validation"].command("attach")
@_add_owner_options
def attach_validation(name: str, **owners: str | None) -> None:
    """Attach a validation to an action, a project, a plan or a resource.

    With --resource, adding --project or --plan limits the validation to those plans.
    """
    _update_attachment(name, True, **owners)


@GROUPS["validation"].command("detach")
@_add_owner_options
def detach_validation(name: str, **owners: str | None) -> None:
    """Undo `validation attach`."""
    _update_attachment(name, False, **owners)


def _update_attachment(
    name: str, should_attach: bool, action: str | None, resource: str | None, project: str | None, plan: str | None
) -> None:
    owner_names = [value for value in (action, resource, project, plan) if value]
    if not owner_names or len(owner_names) > (2 if resource and not action else 1):
        hint = "Pass --action, --project, --plan or --resource. Only --resource combines with --project or --plan."
        raise base.UsageError("The validation needs exactly one owner.", hint)
    registry = definitions.open_registry()
    full_name = registry.get_entry("validation", name).name + "".join(name.partition("@")[1:])
    if plan:
        _update_plan_attachment(full_name, should_attach, resource, plan)
        return
    kind = "resource" if resource else "action" if action else "project"
    owner = definitions.find_entry(registry, kind, resource or owner_names[0])
    item: Any = full_name
    if resource and project:
        item = {"name": full_name, "project": registry.get_entry("project", project).name}
    _edit_list(owner, "validations", item, should_attach)


def _update_plan_attachment(name: str, should_attach: bool, resource: str | None, plan: str) -> None:
    with open_plan(base.find_plan(plan)) as context:
        resources = ResourceResolver(context.definitions.registry, context.plan.repo)
        if not should_attach:
            amendments.detach_validation(context, name.partition("@")[0])
        elif resource:
            entry = resources.get_resource(resource)
            checks = create_resource_checks(context.definitions, resources, entry, [name])
            amendments.attach_checks(context, checks)
        else:
            amendments.attach_checks(context, [create_validation_check(context.definitions, name)])
    show_plan(context.plan)


def _edit_list(owner: DefinitionEntry, key: str, item: Any, should_add: bool) -> None:
    """Add `item` to the `key` list of `owner`, replacing an entry of the same name, or remove it."""
    registry = definitions.open_registry()

    def get_identity(entry: Any) -> tuple[str, str]:
        fields = {"name": entry} if isinstance(entry, str) else entry
        name = qualify_name(fields["name"].partition("@")[0])
        with suppress(Error):  # an entry whose definition was deleted can still be removed
            name = definitions.find_entry(registry, key.removesuffix("s"), fields["name"]).name
        return name, qualify_name(fields.get("project") or "")

    def edit_document(document: Any) -> None:
        document_key = get_key_spelling(document, key)
        items = document[document_key] = document.get(document_key) or []
        indexes = [index for index, other in enumerate(items) if get_identity(other) == get_identity(item)]
        if not should_add and not indexes:
            message = f"{get_identity(item)[0]} is not among the {key} of {owner.name}."
            raise Error("not_attached", message, f"See `cleveragents {owner.kind} show {owner.name}`.", EXIT_USAGE)
        if should_add and indexes:
            items[indexes[0]] = item
        elif should_add:
            items.append(item)
        else:
            for index in reversed(indexes):
                del items[index]
            document[document_key] = items or []

    definitions.edit_entry(registry, owner, edit_document)


@GROUPS["resource"].command("add")
@click.argument("name", required=False)
@click.argument("path", type=click.Path(exists=True), required=False)
@click.option("--type", "kind", metavar="TYPE", help="Its resource type.  [default: repo, folder or file]")
@config_option
@user_option
@update_option
def add_resource(
    name: str | None, path: str | None, kind: str | None, file: str | None, to_user: bool, update: bool
) -> None:
    """Add a repo, directory or file: by NAME and PATH, or from a YAML file."""
    data = None
    if name and path:
        registry = definitions.open_registry()
        default_type = "repo" if os.path.exists(f"{path}/.git") else "folder" if os.path.isdir(path) else "file"
        registry.get_entry("resource-type", kind or default_type)
        path = os.path.realpath(path)
        if registry.repo and not to_user:
            path = os.path.relpath(path, registry.repo.root)
        data = {"name": name, "type": kind or default_type, "path": path}
    definitions.add_entry("resource", file, data, to_user, update)


@GROUPS["resource"].command("tree")
def show_resource_tree() -> None:
    """Show the resources as a tree of paths, with their edges."""
    repo = base.open_repo()
    nodes: list[dict[str, Any]] = []
    entries = ResourceResolver(DefinitionRegistry(repo), repo).list_resources()
    for entry in sorted(entries, key=lambda entry: posixpath.normpath(entry.static_definition.path).split("/")):
        resource, path = entry.static_definition, posixpath.normpath(entry.static_definition.path)
        candidates = [] if path.startswith(("/", "..")) else nodes
        ancestors = [node for node in candidates if is_within_directory(path, node["path"]) and path != node["path"]]
        fields = {"name": entry.name, "type": resource.type, "path": path, "discovered": entry.scope == "discovered"}
        edges = dict(zip(EDGE_KINDS, (resource.contains, resource.references_, resource.derived_from), strict=True))
        nodes.append(fields | edges | {"parent": ancestors[-1]["name"] if ancestors else None, "depth": len(ancestors)})

    def render_text(printer: output.TextPrinter) -> None:
        printer.print_line((repo.root.name, "bold"))
        for node in nodes:
            notes = [node["type"].removeprefix("builtin/") + (", discovered" if node["discovered"] else "")]
            notes += [f"{key} {', '.join(node[key])}" for key in EDGE_KINDS if node[key]]
            indent = "  " * (node["depth"] + 1)
            printer.print_line(indent, (node["name"], "cyan"), f" {node['path']} ({'; '.join(notes)})")

    output.print_result(nodes, render_text)


@GROUPS["project"].command("create")
@click.argument("name", required=False)
@click.option("--resource", "resources", metavar="NAME", multiple=True, help="A writable resource. Repeatable.")
@click.option("--description", metavar="TEXT", help="A one-line description.")
@config_option
@user_option
@update_option
def create_project(
    name: str | None, resources: tuple[str, ...], description: str | None, file: str | None, to_user: bool, update: bool
) -> None:
    """Add a project: by NAME, or from a YAML file."""
    names = [definitions.find_entry(definitions.open_registry(), "resource", resource).name for resource in resources]
    data = {"name": name, "description": description, "resources": names} if name else None
    definitions.add_entry("project", file, data, to_user, update)


@GROUPS["project"].command("link-resource")
@click.argument("project")
@click.argument("resource")
@click.option("--read-only", is_flag=True, help="Plans may not change the resource.")
def link_resource(project: str, resource: str, read_only: bool) -> None:
    """Add a resource to a project."""
    registry = definitions.open_registry()
    name = definitions.find_entry(registry, "resource", resource).name
    item = {"name": name, "read_only": True} if read_only else name
    _edit_list(registry.get_entry("project", project), "resources", item, should_add=True)


@GROUPS["project"].command("unlink-resource")
@click.argument("project")
@click.argument("resource")
def unlink_resource(project: str, resource: str) -> None:
    """Remove a resource from a project."""
    _edit_list(definitions.open_registry().get_entry("project", project), "resources", resource, should_add=False)


@GROUPS["invariant"].command("add")
@click.argument("text", required=False)
@click.option("--name", metavar="NAME", help="The rule's name.  [default: from the text]")
@click.option("--project", metavar="NAME", help="For this project's plans.")
@click.option("--action", metavar="NAME", help="For this action's plans.")
@click.option("--plan", metavar="PLAN", help="For this plan.")
@click.option("--non-overridable", is_flag=True, help="A global rule that no narrower one can override.")
@config_option
@user_option
@update_option
def add_invariant(
    text: str | None, name: str | None, plan: str | None, file: str | None, to_user: bool, update: bool, **scope: Any
) -> None:
    """Add a rule. It is global, unless it is for a project, an action or a plan."""
    if plan and text and not any((name, file, to_user, *scope.values())):
        _edit_plan_invariants(plan, lambda texts: [*texts, text])
        return
    if plan:
        raise base.UsageError("--plan takes the rule's text and no other option.", "Omit the others.")
    registry = definitions.open_registry()
    scope |= {kind: registry.get_entry(kind, scope[kind]).name for kind in ("project", "action") if scope[kind]}
    owner = (scope["project"] or scope["action"] or "").rpartition("/")[2]
    name = name or "-".join(re.findall(r"\w+", f"{owner} {text}".lower())[:8]) or "rule"
    definitions.add_entry("invariant", file, {"name": name, "text": text, **scope} if text else None, to_user, update)


@GROUPS["invariant"].command("remove")
@click.argument("name")
@click.option("--plan", metavar="PLAN", help="Remove the rule with this text from a plan.")
def remove_invariant(name: str, plan: str | None) -> None:
    """Remove a rule, by its name or its text."""

    def remove_text(texts: list[str]) -> list[str]:
        if name not in texts:
            raise Error("not_found", "The plan has no rule of its own with that text.", f"It has: {texts}", EXIT_USAGE)
        return [text for text in texts if text != name]

    if plan:
        _edit_plan_invariants(plan, remove_text)
        return
    entries = definitions.open_registry().list_entries("invariant")
    matches = [entry.name for entry in entries if entry.data.get("text") == name]
    definitions.remove_entry("invariant", matches[0] if len(matches) == 1 else name)


def _edit_plan_invariants(plan: str, edit: Callable[[list[str]], list[str]]) -> None:
    with open_plan(base.find_plan(plan)) as context:
        texts = [rule.text for rule in context.plan.record.invariants if rule.source == "plan"]
        amendments.set_invariants(context, edit(texts))
    show_plan(context.plan)


@GROUPS["invariant"].command("list")
@click.option("--effective", is_flag=True, help="Show the rules that apply to a plan, narrowest scope first.")
@click.option("--project", "projects", metavar="NAME", multiple=True, help="With --effective: on this project.")
@click.option("--action", metavar="NAME", help="With --effective: from this action.")
@click.option("--plan", metavar="PLAN", help="The rules of this plan.")
@click.option("--namespace", metavar="NAME", help="Only those in this namespace.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only those with this tag.")
def list_invariants(
    effective: bool,
    projects: tuple[str, ...],
    action: str | None,
    plan: str | None,
    namespace: str | None,
    tags: tuple[str, ...],
) -> None:
    """List the rules."""
    if not (effective or projects or action or plan):
        definitions.list_entries("invariant", namespace, None, tags, None)
        return
    if namespace or tags:
        raise base.UsageError("The effective rules cannot be filtered.", "Omit --namespace and --tag.")
    if plan:
        rules = base.find_plan(plan).record.invariants
    else:
        pinned = PinnedDefinitions(definitions.open_registry(), needs_trust=False)  # variables are not expanded
        owners = [pinned.get_entry("project", name) for name in projects]
        rules = resolve_invariants(pinned, pinned.get_entry("action", action) if action else None, owners, [])
    rows = [[f"{rule.source}, non-overridable" if rule.non_overridable else rule.source, rule.text] for rule in rules]
    output.print_table_result([rule.model_dump() for rule in rules], ["SOURCE", "RULE"], rows, "No rules.")
