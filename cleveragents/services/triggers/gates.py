"""Gates: triggers whose verdict decides whether `git commit` or `git push` proceeds."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cleveragents.agent import prompts
from cleveragents.core import cache, files
from cleveragents.core.errors import ChecksFailedError, Error
from cleveragents.definitions.registry import DefinitionEntry
from cleveragents.plans.check import Check
from cleveragents.plans.local.options import PlanOptions
from cleveragents.plans.plan import Plan
from cleveragents.services.creation import branch
from cleveragents.services.creation.action_resolver import ResolvedPlan
from cleveragents.services.execution import actor_factory, control
from cleveragents.services.plan_context import PlanContext, UserInterface
from cleveragents.services.plan_service import PlanService
from cleveragents.services.triggers.trigger_events import TriggerEvent
from cleveragents.tools.permissions.allowances import is_within_directory
from cleveragents.tools.text import truncate_middle
lazy from cleveragents.services.parallel import subplan_merge

MAX_FINDINGS_CHARS = 20_000
# It has no `type`, so it accepts the text output of a graph that exits at a tool node. A model's output is an object.
VERDICT_SCHEMA = {"required": ["passed"], "properties": {"passed": {"type": "boolean"}}}


def build_plan_options(event: TriggerEvent) -> PlanOptions:
    settings = {"plan.max_repairs": 0, "plan.automation_profile": "trusted"}
    return PlanOptions(base=event.new_commit, target=event.branch, settings=settings)


def run_gate(trigger: DefinitionEntry, event: TriggerEvent, resolved: ResolvedPlan, ui: UserInterface) -> str:
    """Run the action read-only on `event.new_commit` and return its findings. Raise `Error` if git must stop."""
    repo = event.repo
    cache_key = files.hash_values(f"{trigger.digest} {repo.objects.get_tree_id(event.new_commit)} {event.old_commit}")
    cache_path = repo.local_dir / "cache/gates" / cache_key
    inputs_hash = files.hash_values(resolved.definitions.digests, resolved.config["plan.checks"])
    if inputs_hash in (cached := cache.load_value(cache_path) or {}):
        return str(cached[inputs_hash])
    has_model = _has_model_report(resolved.fields["execution_actor"], resolved)
    resolved = replace(resolved, fields=_build_plan_fields(resolved.fields, event, has_model))
    with PlanService.create_plan(resolved, build_plan_options(event), ui) as context:
        try:
            findings = _run_plan(context, has_model)
        finally:
            if context.plan.tip:
                _discard_with_subplans(context.plan)
    cache.save_value(cache_path, {inputs_hash: findings})
    return findings


def _has_model_report(actor_name: str | None, resolved: ResolvedPlan) -> bool:
    """Return whether a model can write the actor's final report. `actor_name` None is the default model."""
    if not actor_name or actor_factory.is_model_name(actor_name, resolved.config):
        return True
    actor = resolved.definitions.get_definition("actor", actor_name)
    if actor.type != "graph":
        return bool(actor.type == "llm")
    route = actor.route
    exit_ids = route.exit_nodes or {node.id for node in route.nodes} - {edge.source for edge in route.edges}
    exit_nodes = [node for node in route.nodes if node.id in exit_ids and node.type in ("agent", "subgraph")]
    return any(_has_model_report(node.config.actor, resolved) for node in exit_nodes)


def _build_plan_fields(fields: dict[str, Any], event: TriggerEvent, has_model: bool) -> dict[str, Any]:
    # The plan changes nothing, so a check that is attached to a directory applies if the commit touches it.
    checks = [
        check.model_copy(update={"when": []})
        for check in fields["checks"]
        if not check.when
        or any(is_within_directory(path, directory) for path in event.changed_paths for directory in check.when)
    ]
    fields = fields | {"read_only": True, "checks": checks, "escalation_actor": None}
    if not has_model or fields["outputs_schema"]:
        return fields
    operation = event.name.removeprefix("pre-")
    instructions = prompts.render_prompt("gate", operation=operation, old=event.old_commit or "", new=event.new_commit)
    return fields | {
        "definition_of_done": f"{fields['definition_of_done']}\n\n{instructions}",
        "outputs_schema": VERDICT_SCHEMA,
        "checks": [*checks, Check(kind="output")],
    }


def _run_plan(context: PlanContext, has_model: bool) -> str:
    """Return the findings of a plan that passes. The error of one that does not pass includes them."""
    try:
        PlanService(context).run_plan()
    except ChecksFailedError as error:
        if has_model and (report := _find_last_report(context)):
            error.message += f"\n{context.mask_variables(_format_findings(report['summary'], report.get('output')))}"
        raise
    record = context.plan.record
    findings = _format_findings(record.summary, record.output)
    verdict = record.output.get("passed") if isinstance(record.output, dict) else None
    if verdict is False:
        raise Error("gate_closed", findings, "")
    return findings if has_model or verdict else ""


def _find_last_report(context: PlanContext) -> Mapping[str, Any] | None:
    """Return the actor's last report. That of a graph is the output of its last agent node."""
    outputs = (value for _, value in reversed(context.agent_state.outputs.values()))
    node_reports = (value for value in outputs if isinstance(value, dict) and isinstance(value.get("summary"), str))
    return context.agent_state.report or next(node_reports, None)


def _format_findings(summary: str, output: object) -> str:
    details = {key: value for key, value in output.items() if key != "passed"} if isinstance(output, dict) else {}
    text = f"{summary}\n{json.dumps(details, indent=2, ensure_ascii=False)}" if details else summary
    return truncate_middle(text, MAX_FINDINGS_CHARS)


def _discard_with_subplans(plan: Plan) -> None:
    """Delete the branch and local state of `plan` and of every descendant."""
    for entry in plan.record.subplans:
        if subplan := subplan_merge.load_subplan(plan, entry.id):
            _discard_with_subplans(control.stop_plan(subplan) if subplan.is_running else subplan)
    if tip := plan.repo.get_branch_tip(plan.branch):
        plan.tip = tip
        branch.discard_plan(plan)
    else:  # a merged subplan has no branch
        shutil.rmtree(plan.local_dir, ignore_errors=True)
