"""Creating a plan's checks from validations and reviewer actors."""

from typing import Any

from cleveragents.core.config import Config
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry
from cleveragents.definitions.resources import ResourceResolver
from cleveragents.definitions.schemas import Action
from cleveragents.plans.check import Check
from cleveragents.plans.record import PlanInvariant
from cleveragents.services.creation.pinning import pin_definition


def create_validation_check(
    definitions: PinnedDefinitions, name: str, directory: str = "", when: list[str] = []
) -> Check:
    entry = pin_definition(definitions, Config(None), "validation", name)
    # The tools' digests are part of `basis`, so that changing a tool invalidates the cached verdict.
    has_tools = any(entry.definition.iter_references())
    tools = sorted(item.digest[:8] for item in definitions.pinned.values() if has_tools and item.kind == "tool")
    return Check(
        kind="validation",
        subject=definitions.qualify_reference(entry, name),
        folder=directory,
        when=when,
        mode=entry.definition.mode,
        weight=entry.definition.weight,
        basis=" ".join([entry.digest[:12], *tools]),
    )


def create_resource_checks(
    definitions: PinnedDefinitions, resources: ResourceResolver, entry: DefinitionEntry, names: list[str]
) -> list[Check]:
    location = resources.locate_resource(entry)
    closure = resources.list_dependency_closure(entry)
    dependencies = [resources.locate_resource(definitions.pin_entry(item)) for item in closure]
    when = [dependency.path for dependency in dependencies if dependency.repo_root == location.repo_root]
    directory = location.path if (location.repo_root / location.path).is_dir() and location.path != "." else ""
    return [create_validation_check(definitions, name, directory, when) for name in names]


def create_reviewer_checks(
    action: Action | None, roles: dict[str, Any], invariants: list[PlanInvariant]
) -> list[Check]:
    checks = [Check(kind="contract")] if action and action.contract else []
    checks += [Check(kind="output")] if action and action.outputs_schema else []
    checks += [Check(kind="invariant", subject=rule.text) for rule in invariants if roles["invariant_actor"]]
    return checks + ([Check(kind="review")] if roles["review_actor"] else [])


def deduplicate_checks(checks: list[Check]) -> list[Check]:
    """Merge `checks` of the same name into one, which applies whenever any of them would."""
    checks_by_name: dict[str, Check] = {}
    for check in checks:
        if earlier := checks_by_name.get(check.name):
            earlier.when = [*earlier.when, *check.when] if earlier.when and check.when else []
        else:
            checks_by_name[check.name] = check.model_copy()
    return list(checks_by_name.values())
