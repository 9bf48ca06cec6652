"""Restrict an API caller: it may narrow the permissions in the user's settings, but never widen them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cleveragents.api.models import Options
from cleveragents.core import config
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.definitions.pinned import PinnedDefinitions
from cleveragents.definitions.registry import DefinitionEntry, DefinitionRegistry
from cleveragents.definitions.schemas import AutomationProfile
from cleveragents.git.repo import Repo
from cleveragents.plans.local.options import PlanOptions, load_local_state
from cleveragents.plans.plan import Plan
from cleveragents.services.creation import branch
from cleveragents.services.creation.action_resolver import PROFILE_SETTING, ResolvedPlan, resolve_action
from cleveragents.services.plan_context import load_plan_config
from cleveragents.tools.permissions.allowances import Allowances

GATES = ("strategize", "execute", "decisions", "repairs", "subplans", "apply")
LIMIT_OPTIONS = ("max_turns", "max_cost", "max_time")


def resolve_restricted_action(
    repo: Repo,
    action: str,
    projects: list[str],
    arguments: dict[str, str],
    options: Options,
    settings: Mapping[str, Any],
    may_apply: bool,
) -> tuple[ResolvedPlan, PlanOptions]:
    """Resolve `action` with the user's settings as a baseline, then again with the restrictions in `options`."""
    if options.apply and not may_apply:
        raise create_apply_error("This asks for the plan to be applied.")
    if options.apply and options.attempts > 1:
        raise Error("bad_usage", "Several attempts cannot all be applied.", "Compare them, and apply one.", EXIT_USAGE)
    plan_options = PlanOptions(
        model=options.model,
        invariants=[text for text in options.invariants if text.strip()],
        settings=dict(settings),
        base=options.base,
        include_uncommitted=options.dirty,
        allow_subplans=options.subplans,
        is_queued=True,
    )
    branch.resolve_base(repo, plan_options)
    baseline, *linked = resolve_action(repo, action, projects, arguments, plan_options)
    if linked:
        hint = t"Start it with {PlanCommand('use', plan_id='')}."
        raise Error("bad_usage", "That project spans repos.", hint, EXIT_USAGE)
    overrides = _resolve_limit_overrides(baseline, options)
    overrides |= _resolve_profile_override(baseline, options.automation_profile, may_apply)
    if not overrides and not options.checks:
        return baseline, plan_options
    checks = [*baseline.config["plan.checks"], *options.checks] if options.checks else []
    plan_options = replace(plan_options, settings=plan_options.settings | overrides, checks=checks)
    return resolve_action(repo, action, projects, arguments, plan_options)[0], plan_options


def require_preapproved_commands(resolved: ResolvedPlan) -> None:
    """Raise if commands need approval. Checks run without a prompt, so adding one would bypass the approval."""
    if Allowances(ask=resolved.fields["ask"]).should_ask_for_tool("run_command"):
        raise create_approve_error("The profile asks before any command runs, and a check is a command.")


def require_manual_apply(plan: Plan) -> None:
    """Raise if the plan's profile applies it automatically, since resuming the plan would then apply it."""
    pinned = {key: DefinitionEntry(*fields) for key, fields in load_local_state(plan, "definitions").items()}
    definitions = PinnedDefinitions(DefinitionRegistry(plan.repo), pinned, plan.record.definitions)
    name = load_plan_config(plan)[PROFILE_SETTING]
    if definitions.get_definition("automation-profile", name).apply != "ask":
        raise create_apply_error(f"The profile {name} would apply this plan by itself.")


def create_apply_error(cause: str) -> Error:
    hint = t"The user can apply it with {PlanCommand('apply')}, or start the server with --allow-apply."
    return Error("not_permitted", f"{cause} Applying is turned off here.", hint, EXIT_USAGE)


def create_approve_error(cause: str) -> Error:
    hint = "The user can do that on the command line, or start the server with --allow-approvals."
    return Error("not_permitted", f"{cause} Approving is turned off here.", hint, EXIT_USAGE)


def _resolve_limit_overrides(baseline: ResolvedPlan, options: Options) -> dict[str, Any]:
    overrides = {}
    for name in LIMIT_OPTIONS:
        if (value := getattr(options, name)) is not None:
            key = f"plan.{name}"
            overrides[key] = config.parse_setting(key, value, name)
            if overrides[key] > baseline.config[key]:
                raise _create_override_error(f"{name} is over the configured {baseline.config[key]:g}.", name)
    return overrides


def _resolve_profile_override(baseline: ResolvedPlan, requested_name: str | None, may_apply: bool) -> dict[str, Any]:
    baseline_name = baseline.fields["automation_profile"]
    baseline_profile: AutomationProfile = baseline.definitions.get_definition("automation-profile", baseline_name)
    # If applying is disabled, full-auto is equivalent to trusted.
    name = requested_name or (baseline_name if may_apply or baseline_profile.apply == "ask" else "builtin/trusted")
    profile: AutomationProfile = baseline.definitions.get_definition("automation-profile", name)
    is_strict_enough = _is_at_least_as_strict(profile, baseline_profile)
    if requested_name and not is_strict_enough:
        message = f"The profile {requested_name} asks less often than {baseline_name} does."
        raise _create_override_error(message, "automation_profile")
    if not may_apply and (profile.apply != "ask" or not is_strict_enough):
        raise create_apply_error(f"The profile {requested_name or baseline_name} would apply the plan by itself.")
    return {} if name == baseline_name else {PROFILE_SETTING: name}


def _is_at_least_as_strict(profile: AutomationProfile, other: AutomationProfile) -> bool:
    def get_threshold(gate: str | float) -> float:
        return {"auto": 0, "ask": math.inf}[gate] if isinstance(gate, str) else gate

    def get_topics(source: AutomationProfile) -> set[tuple[str, str]]:
        return {(kind, item) for kind, items in source.ask or () for item in items}

    gates = all(get_threshold(getattr(profile, gate)) >= get_threshold(getattr(other, gate)) for gate in GATES)
    return gates and get_topics(profile) >= get_topics(other)


def _create_override_error(message: str, option: str) -> Error:
    hint = f"Omit it. Only the user can widen it: in the config, or with --{option.replace('_', '-')} on the server."
    return Error("not_permitted", message, hint, EXIT_USAGE)
