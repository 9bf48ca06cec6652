"""Resolving and pinning the definitions that a plan's actors need, before the plan starts."""

from typing import Any

from cleveragents.core.config import Config
from cleveragents.core.errors import EXIT_USAGE, DefinitionNotFoundError, Error, NoKeyError
from cleveragents.definitions import templates
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry
from cleveragents.definitions.schemas import Action
from cleveragents.git.repo import Repo
from cleveragents.plans.local.options import PlanOptions
from cleveragents.providers.factory import select_model
from cleveragents.services.execution import actor_factory
from cleveragents.tools import tool_registry
lazy from cleveragents.plans.history.ranking import select_best_actor


def assign_actors(
    definitions: PinnedDefinitions, config: Config, roles: dict[str, str | None], options: PlanOptions
) -> dict[str, str | None]:
    """Return the actor for each of `roles`, with the overrides in `options` applied, and pin its dependencies."""
    settings = actor_factory.build_provider_settings(config)
    model = options.model and select_model(options.model, settings)
    actors = roles | ({"strategy_actor": model, "execution_actor": model} if model else {}) | options.actors
    actors["execution_actor"] = actors["execution_actor"] or select_model(config["provider.model"], settings)
    actors["strategy_actor"] = actors["strategy_actor"] or actors["execution_actor"]
    for role, reference in actors.items():
        if reference and reference != actor_factory.USER_ACTOR:
            actors[role] = _pin_actor(definitions, config, reference, role)
    return actors


def select_actor(
    repo: Repo, definitions: PinnedDefinitions, config: Config, action: DefinitionEntry, options: PlanOptions
) -> list[dict[str, Any]]:
    """Return the decision that selects one of the actors that `action` lists, or [] if there is no choice."""
    candidates = action.static_definition.execution_candidates
    if len(candidates) < 2 or options.model or "execution_actor" in options.actors:
        return []
    names, errors = [], []
    for name in candidates:
        try:
            names.append(_pin_actor(definitions, config, name, "execution_actor"))
        except NoKeyError as error:  # a teammate may have a key that this user lacks
            errors.append(error)
    if not names:
        raise errors[0]
    chosen, rationale = select_best_actor(repo, action.name, names)
    decision = {"question": "Which actor is to do the work?", "chosen": chosen, "rationale": rationale}
    return [{"type": "strategy_choice", **decision, "alternatives": [name for name in names if name != chosen]}]


def pin_subplan_definitions(definitions: PinnedDefinitions, config: Config, action: Action) -> list[str]:
    """Pin the definitions that the subplans of `action` use, and return the names of its delegates."""
    for kind, name in action.iter_subplan_references():
        if kind == "actor":
            _pin_actor(definitions, config, name, "subplans")
        else:
            pin_definition(definitions, config, kind, name)
    return [_pin_actor(definitions, config, name, "delegates") for name in action.delegates]


def pin_definition(
    definitions: PinnedDefinitions,
    config: Config,
    kind: str,
    reference: str,
    ancestors: tuple[str, ...] = (),
    needs_key: bool = True,
) -> DefinitionEntry:
    """Pin the definition `reference` and all that it references, so that errors are raised before the plan starts."""
    entry = definitions.get_entry(kind, reference)
    label, definition = f"{kind} {entry.label}", entry.definition
    if label in ancestors:
        cycle = " -> ".join(step.partition(" ")[2] for step in (*ancestors[ancestors.index(label) :], label))
        message = f"These definitions reference each other in a cycle: {cycle}"
        raise Error("bad_definition", message, "Remove one of the references.", EXIT_USAGE)
    if kind == "actor" and definition.type == "llm" and needs_key:
        actor_factory.resolve_model(definition, config)
    for child_kind, name in definition.iter_references():
        if templates.find_variables(name):
            continue  # it is expanded only when a plan runs
        if child_kind == "actor" and actor_factory.is_model_name(name, config):
            continue
        if child_kind == "tool" and tool_registry.find_builtin_tool(name):
            continue
        has_skills = bool(getattr(definition, "skills", None))
        if child_kind == "tool" and has_skills and not definitions.registry.find_entry("tool", name):
            continue  # a skill may provide it, which is known only once the skill's server runs
        try:
            pin_definition(definitions, config, child_kind, name, (*ancestors, label), needs_key)
        except DefinitionNotFoundError as error:
            error.set_location(f"{entry.source}:{entry.find_line_number(name)}")
            raise
    return entry


def _pin_actor(definitions: PinnedDefinitions, config: Config, reference: str, field_name: str) -> str:
    """Pin the actor `reference` and its dependencies, and return the name to store in the record."""
    name = _expand_variables(reference, field_name)
    if actor_factory.is_model_name(name, config):
        select_model(name, actor_factory.build_provider_settings(config))
        return reference
    entry = pin_definition(definitions, config, "actor", name)
    return definitions.qualify_reference(entry, name) if name == reference else reference


def _expand_variables(text: str, field_name: str) -> str:
    try:
        return str(templates.expand_variables(text))
    except ValueError as error:
        raise Error("bad_definition", f"{field_name}: {error}.", "Set it, or give a default.", EXIT_USAGE) from None
