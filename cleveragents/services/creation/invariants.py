"""Resolving the invariants, or natural-language rules, that apply to a plan."""

from cleveragents.core import files
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry, qualify_name
from cleveragents.plans.record import PlanInvariant
from cleveragents.services.creation.goal import sanitize_text


def resolve_invariants(
    definitions: PinnedDefinitions,
    action: DefinitionEntry | None,
    projects: list[DefinitionEntry],
    plan_invariants: list[str],
) -> list[PlanInvariant]:
    """Return the plan's invariants without duplicates, narrowest scope first."""
    by_source: dict[str, list[str]] = {
        "plan": [sanitize_text(text) for text in plan_invariants],
        "action": list(action.definition.invariants) if action else [],
        "project": [text for project in projects for text in project.definition.invariants],
        "global": [],
    }
    owners = {(owner.kind, owner.name) for owner in (action, *projects) if owner}
    non_overridable_texts = set()
    for entry in _list_invariant_entries(definitions.registry):
        rule = entry.static_definition
        source, name = ("action", rule.action) if rule.action else ("project", rule.project)
        if not name or owners & {(source, qualify_name(name)), (source, f"builtin/{name}")}:
            by_source[source if name else "global"].append(definitions.pin_entry(entry).definition.text)
        if rule.non_overridable:
            non_overridable_texts.add(rule.text)
    invariants: dict[str, PlanInvariant] = {}
    for source, texts in by_source.items():
        for text in texts:
            is_final = text in non_overridable_texts
            invariant = PlanInvariant(text=text, source="global" if is_final else source, non_overridable=is_final)
            invariants.setdefault(text, invariant)
    return list(invariants.values())


def _list_invariant_entries(registry: DefinitionRegistry) -> list[DefinitionEntry]:
    """Return the invariant entries, including the user's non-overridable ones that the repo shadows by name."""
    user_entries = registry.load_scope_entries("invariant", "user", files.get_user_dir())
    non_overridable = [entry for entry in user_entries if entry.static_definition.non_overridable]
    return [*registry.list_latest_entries("invariant"), *non_overridable]
