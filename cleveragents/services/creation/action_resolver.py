"""Resolving an action: its arguments, actors, checks and rules, with every definition that they need pinned."""

from dataclasses import dataclass, field
from typing import Any

from cleveragents.core import redaction
from cleveragents.core.config import Config
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.definitions import trust
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry
from cleveragents.definitions.resources import ResourceResolver
from cleveragents.definitions.rules import Allowance, ApprovalRules
from cleveragents.definitions.schemas import Action
from cleveragents.git.repo import Repo
from cleveragents.plans.check import Check
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.creation.checks import (
    create_reviewer_checks,
    create_validation_check,
    deduplicate_checks,
)
from cleveragents.services.creation.goal import render_goal
from cleveragents.services.creation.invariants import resolve_invariants
from cleveragents.services.creation.pinning import assign_actors, pin_subplan_definitions, select_actor
from cleveragents.services.creation.scopes import resolve_repo_scopes
from cleveragents.services.plan_context import configure_redaction

DEFAULT_ACTION = "builtin/task"
PROFILE_SETTING = "plan.automation_profile"


@dataclass(frozen=True)
class ResolvedPlan:
    """The inputs for creating one plan. A project that spans several repos resolves to one per repo."""

    repo: Repo
    definitions: PinnedDefinitions
    config: Config
    fields: dict[str, Any]  # the fields of the record
    local_state: dict[str, dict[str, Any]] = field(default_factory=dict)
    decisions: list[dict[str, Any]] = field(default_factory=list)  # the decisions made during resolution


def resolve_action(
    repo: Repo,
    reference: str,
    project_names: list[str],
    arguments: dict[str, str],
    options: PlanOptions,
    definitions: PinnedDefinitions | None = None,
) -> list[ResolvedPlan]:
    definitions = definitions or PinnedDefinitions(DefinitionRegistry(repo))
    projects = [definitions.get_entry("project", name) for name in project_names]
    settings = {key: value for project in projects for key, value in project.definition.config.items()}
    config = Config(repo.root, options.settings, settings)
    trust.require_trust(repo, trust.list_config_requests(config))
    configure_redaction(repo, config)
    entry = definitions.get_entry("action", reference)
    action: Action = entry.definition
    if is_archived(repo, entry):
        hint = "Set `state: available` in its file." if action.state == "archived" else "It has `reusable: false`."
        raise Error("archived", f"The action {entry.name} is archived.", hint, EXIT_USAGE)
    profile_name = options.settings.get(PROFILE_SETTING) or action.automation_profile or config[PROFILE_SETTING]
    profile = definitions.get_entry("automation-profile", profile_name)
    profile_name = definitions.qualify_reference(profile, profile_name).removeprefix("builtin/")
    invariants = resolve_invariants(definitions, entry, projects, options.invariants)
    goal = render_goal(entry, arguments)
    roles = {f"{role}_actor": getattr(action, f"{role}_actor") for role in Action.ROLES}
    roles["escalation_actor"] = action.escalation_actor or config["plan.escalation_actor"]
    decisions = select_actor(repo, definitions, config, entry, options)
    roles["execution_actor"] = decisions[0]["chosen"] if decisions else next(iter(action.execution_candidates), None)
    roles = assign_actors(definitions, config, roles, options)
    delegates = pin_subplan_definitions(definitions, config, action)
    static_action: Action = entry.static_definition  # the record must contain no values from the environment
    shared_fields: dict[str, Any] = {
        **goal,
        **roles,
        "action": definitions.qualify_reference(entry, reference),
        "projects": [project.name for project in projects],
        "automation_profile": profile_name,
        "invariants": invariants,
        "delegates": delegates,
        "read_only": action.read_only,
        "contract": static_action.contract,
        "outputs_schema": static_action.outputs_schema,
        "allow": add_allowed_paths(static_action.allow, options.allow),
        "ask": merge_ask_rules([ask for ask in (static_action.ask, profile.static_definition.ask) if ask]),
    }
    checks = options.build_checks() or [Check(command=command) for command in config["plan.checks"]]
    for owner in (entry, *projects):
        checks += [create_validation_check(definitions, name) for name in owner.definition.validations]
    reviewer_checks = create_reviewer_checks(action, roles, invariants)
    local_state = {
        "settings": options.settings | {PROFILE_SETTING: profile_name},
        "project": settings,
        "attachments": redaction.redact_data(options.attachments),
    }
    plans = []
    for root, scope in resolve_repo_scopes(definitions, ResourceResolver(definitions.registry, repo), projects).items():
        repo_checks = [check if root == repo.root else check.model_copy(update={"folder": ""}) for check in checks]
        fields = shared_fields | scope
        fields["checks"] = deduplicate_checks([*repo_checks, *scope["checks"], *reviewer_checks])
        if options.allow_subplans or delegates:
            fields["tools"] = [*fields["tools"], "spawn_subplans"]
        plan_repo = repo if root == repo.root else Repo(root)
        plans.append(ResolvedPlan(plan_repo, definitions, config, fields, local_state, decisions))
    return plans


def is_archived(repo: Repo, entry: DefinitionEntry) -> bool:
    """Return whether the action is archived. Prior use is read from the plans, so it is not stored in the checkout."""
    action: Action = entry.static_definition
    return action.state == "archived" or (not action.reusable and PlanStore(repo).is_action_used(entry.name))


def add_allowed_paths(allow: list[Allowance] | None, globs: list[str]) -> list[Allowance] | None:
    if not globs:
        return allow
    return [*([Allowance(op="write_file")] if allow is None else allow), Allowance(op="write_file", paths=globs)]


def merge_ask_rules(ask_rules: list[ApprovalRules]) -> ApprovalRules | None:
    merged = {key: [item for ask in ask_rules for item in getattr(ask, key)] for key in ApprovalRules.model_fields}
    return ApprovalRules(**merged) if ask_rules else None
