"""Applying and recording the user's changes to an existing plan."""

from typing import Any

from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.definitions.schemas import Action
from cleveragents.plans.check import Check
from cleveragents.plans.local import options
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.record import PlanInvariant
from cleveragents.services.creation import action_resolver, branch
from cleveragents.services.creation.checks import create_reviewer_checks
from cleveragents.services.creation.goal import sanitize_text
from cleveragents.services.creation.pinning import assign_actors
from cleveragents.services.plan_context import PlanContext, get_recorded_settings


def amend_plan(context: PlanContext, plan_options: PlanOptions) -> None:
    """Override the plan's options with the `plan_options` of `plan execute`."""
    plan, record = context.plan, context.plan.record
    if plan_options.base or plan_options.include_uncommitted:
        hint = t"{PlanCommand('sync', plan_id='')} merges new commits."
        raise Error("bad_usage", "A plan's base cannot change.", hint, EXIT_USAGE)
    changes: dict[str, Any] = {}
    notes = [f"{key} set to {value}" for key, value in plan_options.settings.items()]
    if name := plan_options.settings.get("plan.automation_profile"):
        profile = context.definitions.get_entry("automation-profile", name)
        changes["automation_profile"] = profile.name.removeprefix("builtin/")
    if new_checks := plan_options.build_checks():
        changes["checks"] = [*new_checks, *(check for check in record.checks if check.kind != "command")]
        old_names = ", ".join(f"`{check.name}`" for check in record.checks if check.command)
        new_names = ", ".join(f"`{check.name}`" for check in new_checks if check.command)
        notes.append(f"Checks changed from {old_names or 'none'} to {new_names}")
    if plan_options.model or plan_options.actors:
        roles = {f"{role}_actor": getattr(record, f"{role}_actor") for role in Action.ROLES}
        actors = assign_actors(context.definitions, context.config, roles, plan_options)
        for role, name in actors.items():
            if name != roles[role] and not (role == "strategy_actor" and context.agent_state.strategy):
                changes[role] = name
                notes.append(f"{role} changed from {roles[role]} to {name}")
    if plan_options.allow:
        changes["allow"] = action_resolver.add_allowed_paths(record.allow, plan_options.allow)
        notes.append(f"Allowed to write {', '.join(plan_options.allow)}")
        PlanInbox(plan).post_guidance(f"You may now write to {', '.join(plan_options.allow)}.")
    if plan_options.allow_subplans and "spawn_subplans" not in record.tools:
        changes["tools"] = [*record.tools, "spawn_subplans"]
        notes.append("Allowed to spawn subplans")
    if plan_options.attachments:
        changes["attachments"] = list(dict.fromkeys([*record.attachments, *plan_options.attachments]))
        notes.append(f"Attached {', '.join(plan_options.attachments)}")
        PlanInbox(plan).post_guidance(f"See what is now attached: {', '.join(plan_options.attachments)}")
    if notes:
        plan.require_open()
        options.save_local_state(plan, settings=plan_options.settings, attachments=plan_options.attachments)
        context.reload_config()
        _save_amendments(context, notes, settings=get_recorded_settings(context.config), **changes)
    if plan_options.attachments:
        context.events.emit_event("attached")
    if plan_options.invariants:
        set_invariants(context, plan_options.invariants)


def set_invariants(context: PlanContext, texts: list[str]) -> None:
    """Replace the invariants whose source is `plan` with `texts`."""
    inherited = [rule for rule in context.plan.record.invariants if rule.source != "plan"]
    new_rules = [PlanInvariant(text=sanitize_text(text), source="plan") for text in texts]
    decisions = context.agent_state.decisions.active
    decision_ids = {item["chosen"]: item["id"] for item in decisions if item.get("type") == "invariant_enforced"}
    for text in decision_ids.keys() - {rule.text for rule in (*new_rules, *inherited)}:
        context.events.emit_event("superseded", decision=decision_ids[text])
    for rule in new_rules:
        if rule.text not in decision_ids:
            context.record_decision(**branch.build_invariant_decision(rule))
    note = f"The plan's invariants are now: {'; '.join(texts) or 'none'}"
    _save_amendments(context, [note], invariants=[*new_rules, *inherited])
    PlanInbox(context.plan).post_guidance("The rules of this plan are now: " + ("; ".join(texts) or "none of its own"))


def attach_checks(context: PlanContext, checks: list[Check]) -> None:
    others = [check for check in context.plan.record.checks if check.name not in {new.name for new in checks}]
    _save_amendments(context, [f"Attached the validation {check.name}" for check in checks], checks=[*others, *checks])


def detach_validation(context: PlanContext, name: str) -> None:
    remaining = [check for check in context.plan.record.checks if check.subject.partition("@")[0] != name]
    if len(remaining) == len(context.plan.record.checks):
        hint = t"See {PlanCommand('status')}."
        raise Error("not_attached", f"{name} is not attached to this plan.", hint, EXIT_USAGE)
    _save_amendments(context, [f"Detached the validation {name}"], checks=remaining)


def _save_amendments(context: PlanContext, notes: list[str], **changes: Any) -> None:
    plan = context.plan
    plan.require_open()
    draft = plan.record.copy_with_changes(**changes)
    # The reviewer checks depend on the actors and the invariants, which `changes` may replace.
    reviewer_checks = create_reviewer_checks(None, dict(draft), draft.invariants)
    checks_by_name = {check.name: check for check in draft.checks}
    checks = [check for check in draft.checks if check.kind not in ("invariant", "review")]
    changes["checks"] = checks + [checks_by_name.get(check.name, check) for check in reviewer_checks]
    if changes["checks"] != plan.record.checks:
        changes["checked_tree"] = None
    options.save_local_state(plan, definitions=context.definitions.to_json())
    definitions = plan.record.definitions | context.definitions.digests
    amendments = [*draft.amendments, *notes]
    context.save_record("Change the plan's options", **changes, definitions=definitions, amendments=amendments)
