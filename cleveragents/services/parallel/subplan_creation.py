"""Creating a subplan. It inherits its parent's definitions, settings and rules, and never has more permissions."""

import json
from dataclasses import replace
from typing import Any

from cleveragents.core.errors import Error
from cleveragents.definitions import validators
from cleveragents.definitions.rules import Allowance
from cleveragents.definitions.schemas.subplans import SubplanDefinition
from cleveragents.plans.check import Check
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.local.options import PlanOptions, load_local_state, save_local_state
from cleveragents.plans.plan import Plan
from cleveragents.plans.record import PlanRecord
from cleveragents.plans.store.plan_store import PlanStore
from cleveragents.services.creation import action_resolver, branch
from cleveragents.services.creation.amendments import amend_plan, set_invariants
from cleveragents.services.plan_context import NON_INTERACTIVE, PlanContext, open_plan_context
from cleveragents.tools.text import truncate_middle

INHERITED_FIELDS = ("projects", "inside", "read_only_paths", "withheld_tools")


def create_subplan(
    context: PlanContext, job: SubplanDefinition, subplan_id: str, artifacts: dict[str, Any], last_failure: str
) -> Plan:
    """Create a queued subplan. `artifacts` come from its dependencies, and `last_failure` from its previous attempt."""
    parent, definitions = context.plan, replace(context.definitions, pinned=dict(context.definitions.pinned))
    _, arguments = _build_input(job, artifacts)
    actor = parent.record.execution_actor if _should_inherit_actor(context, job) else job.actor
    options = PlanOptions(
        actors={"execution_actor": actor} if actor else {},
        checks=job.checks,
        attachments=_build_attachments(parent, job, artifacts, last_failure),
        settings=_get_inherited_settings(parent),
        base=parent.branch,
        is_queued=True,
    )
    action = job.action or action_resolver.DEFAULT_ACTION
    masked_arguments = context.mask_variables(arguments)
    [resolved] = action_resolver.resolve_action(parent.repo, action, [], masked_arguments, options, definitions)
    local_state = resolved.local_state | {"project": load_local_state(parent, "project")}
    resolved = replace(resolved, fields=_restrict_to_parent(resolved.fields, parent, job), local_state=local_state)
    with branch.create_plan(resolved, options, NON_INTERACTIVE, subplan_id, parent=parent.record.id) as subplan_context:
        return subplan_context.plan


def restore_attachments(
    parent: Plan, job: SubplanDefinition, subplan: Plan, artifacts: dict[str, Any], last_failure: str
) -> None:
    """Rebuild the attachments of a subplan that another clone created."""
    if not load_local_state(subplan, "attachments"):
        save_local_state(subplan, attachments=_build_attachments(parent, job, artifacts, last_failure))


def _build_attachments(parent: Plan, job: SubplanDefinition, artifacts: dict[str, Any], failure: str) -> dict[str, Any]:
    attachments = load_local_state(parent, "attachments") | _build_input(job, artifacts)[0]
    attachments["the larger goal, of which yours is one part"] = truncate_middle(parent.record.goal, 4000)
    if failure:
        attachments["why the last attempt at this goal failed"] = failure
    return attachments


def inherit_parent_changes(context: PlanContext, job: SubplanDefinition, subplan: Plan) -> None:
    """Apply the user's changes to the parent's actor, settings, invariants and allowances before `subplan` resumes."""
    record = context.plan.record
    with open_plan_context(subplan, NON_INTERACTIVE) as subplan_context:
        subplan_record, settings = subplan_context.plan.record, load_local_state(subplan_context.plan, "settings")
        actors = {}
        valid_actors = record.execution_actor, subplan_record.escalation_actor
        if _should_inherit_actor(context, job) and subplan_record.execution_actor not in valid_actors:
            actors = dict.fromkeys(("strategy_actor", "execution_actor"), record.execution_actor)
        inherited_settings = _get_inherited_settings(context.plan)
        changed_settings = {key: value for key, value in inherited_settings.items() if settings.get(key) != value}
        amend_plan(subplan_context, PlanOptions(actors=actors, settings=changed_settings))
        if (rules := _list_plan_invariants(record)) != _list_plan_invariants(subplan_record):
            set_invariants(subplan_context, rules)
        allow_above = [*record.allow_above, _filter_file_allowances(record.allow)]
        if subplan_record.allow_above != allow_above:
            allow = subplan_record.allow if job.action else allow_above[-1]
            subplan_context.save_record("Follow the parent's allowances", allow_above=allow_above, allow=allow)


def forward_guidance(guidance: list[str], subplan: Plan) -> None:
    """Post each text in `guidance` that `subplan` has not received yet."""
    inbox = PlanInbox(subplan)
    # Read the inbox first, because a text is removed from it only after it is saved in the record.
    unread_guidance = [text for text, _ in inbox.read_guidance()]
    sent_guidance = {*unread_guidance, *PlanStore(subplan.repo).load_plan(subplan.name).record.guidance}
    for text in (text for text in guidance if text not in sent_guidance):
        inbox.post_guidance(text)


def _should_inherit_actor(context: PlanContext, job: SubplanDefinition) -> bool:
    if job.actor or not job.action:
        return not job.actor
    return not context.definitions.get_entry("action", job.action).static_definition.execution_candidates


def _get_inherited_settings(parent: Plan) -> dict[str, Any]:
    return load_local_state(parent, "settings") | {"plan.checks": []}  # these run on the parent's merged result


def _list_plan_invariants(record: PlanRecord) -> list[str]:
    return [rule.text for rule in record.invariants if rule.source == "plan"]


def _build_input(job: SubplanDefinition, artifacts: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the attachments and the action arguments of the subplan."""
    input_value: Any = {name: artifact["result"] for name, artifact in artifacts.items()}
    try:
        input_value = validators.evaluate_query(job.input, artifacts) if job.input else input_value
        if job.input and job.action and not isinstance(input_value, dict):
            excerpt = truncate_middle(json.dumps(input_value), 200)
            raise ValueError(f"an action takes an object of arguments, and this is {excerpt}")
        if job.input_schema and (problems := validators.format_schema_errors(job.input_schema, input_value)):
            raise ValueError(problems)
    except (ValueError, TypeError) as error:
        raise Error("bad_input", f"Its input is invalid: {error}", "Correct its `input`.") from None
    arguments = job.args | (input_value if job.input else {}) if job.action else {"goal": job.goal}
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in arguments.items()}
    if (job.input and not job.action) or (artifacts and not job.input):
        return {"your input": truncate_middle(json.dumps(input_value, indent=1, ensure_ascii=False), 50_000)}, texts
    return {}, texts


def _restrict_to_parent(fields: dict[str, Any], parent: Plan, job: SubplanDefinition) -> dict[str, Any]:
    record, own_rules = parent.record, {rule.text for rule in fields["invariants"]}
    parent_allowances, allow = _filter_file_allowances(record.allow), fields["allow"] if job.action else record.allow
    ask_rules = [fields["ask"], record.ask] if job.action else [record.ask]
    checks = [check for check in fields["checks"] if not check.when]
    if job.output_schema and not fields["outputs_schema"]:
        checks.append(Check(kind="output"))
    return fields | {
        **{key: getattr(record, key) for key in INHERITED_FIELDS},
        "allow": None if allow is None else _filter_file_allowances(allow),
        "allow_above": [*record.allow_above, parent_allowances],
        "ask": action_resolver.merge_ask_rules([rules for rules in ask_rules if rules]),
        "invariants": [*fields["invariants"], *(rule for rule in record.invariants if rule.text not in own_rules)],
        "read_only": fields["read_only"] or record.read_only,
        "outputs_schema": job.output_schema or fields["outputs_schema"],
        "checks": checks,
        "tools": record.tools,
        "delegates": record.delegates,
    }


def _filter_file_allowances(allow: list[Allowance] | None) -> list[Allowance]:
    """Return only the `write_file` allowances, because the use count of a forge allowance cannot be shared."""
    return [Allowance(op="write_file")] if allow is None else [rule for rule in allow if rule.op == "write_file"]
