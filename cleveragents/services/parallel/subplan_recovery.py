"""Finishing subplans that an agent spawned in another clone, or before its journal was lost."""

from cleveragents.agent.context import AgentContext
from cleveragents.core.stored_values import DEFINED_SUBPLANS_QUESTION
from cleveragents.definitions.schemas.subplans import SubplanBatch, SubplanDefinition
from cleveragents.services.parallel.scheduler import SubplanScheduler
from cleveragents.services.parallel.subplan_merge import load_subplan
from cleveragents.services.plan_context import PlanContext


def finish_orphaned_subplans(plan_context: PlanContext, agent_context: AgentContext) -> None:
    """Run and merge the open subplans that no pending tool call resumes, and attach their results for the agent."""
    plan, state = plan_context.plan, plan_context.agent_state
    open_decision_ids = {entry.decision for entry in plan.record.subplans if entry.outcome == "open"}
    for decision in plan.record.decisions:
        is_resumed_elsewhere = decision.id == state.spawn_decision_id or decision.question == DEFINED_SUBPLANS_QUESTION
        if decision.id not in open_decision_ids or is_resumed_elsewhere:
            continue
        latest_entries = {entry.name: entry for entry in plan.record.subplans if entry.decision == decision.id}
        subplans = {
            name: subplan
            for name, entry in latest_entries.items()
            if entry.outcome in ("open", "merged") and (subplan := load_subplan(plan, entry.id))
        }
        if missing_ids := {entry.id for name, entry in latest_entries.items() if name not in subplans}:
            changes = {"outcome": "failed", "note": "Its branch is not in this clone."}
            entries = [
                entry.model_copy(update=changes) if entry.id in missing_ids and entry.outcome == "open" else entry
                for entry in plan.record.subplans
            ]
            plan_context.save_record("Close the subplans that have no branch", subplans=entries)
        lines = []
        if subplans:
            # The record has no `depends_on`, so each open subplan is shown the results of all that are merged.
            merged_names = [name for name in subplans if latest_entries[name].outcome == "merged"]
            definitions = []
            for name, subplan in subplans.items():
                depends_on = [] if name in merged_names else merged_names
                definitions.append(SubplanDefinition(name=name, goal=subplan.record.goal, depends_on=depends_on))
            pending_decision, state.spawn_decision_id = state.spawn_decision_id, decision.id
            try:
                lines.append(SubplanScheduler(plan_context, SubplanBatch(plans=definitions)).run_batch({}).text)
            finally:
                state.spawn_decision_id = pending_decision
        if remaining_goals := [line for line in decision.chosen.split("\n") if line.partition(":")[0] not in subplans]:
            lines += ["These subplans failed or never started, so their work is still to do:", *remaining_goals]
        agent_context.task.attachments[f"the results of the subplans of decision {decision.id}"] = "\n".join(lines)
        plan_context.events.emit_event("attached")
