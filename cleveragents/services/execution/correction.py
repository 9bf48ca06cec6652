"""Correcting a decision, and rolling a plan back. Neither runs the plan."""

from typing import Any, Literal

from cleveragents.agent import prompts
from cleveragents.agent.decisions import Decision
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.plans.decisions import get_decision_number
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.plans.plan import Plan
from cleveragents.services.execution import control
from cleveragents.services.execution.guidance import validate_guidance
from cleveragents.services.execution.rewind import PlanRewind
from cleveragents.services.plan_context import UserInterface, open_plan_context

CorrectionMode = Literal["revert", "append"]


def correct_decision(plan: Plan, decision: Decision, mode: CorrectionMode, guidance: str, ui: UserInterface) -> Plan:
    text = validate_guidance(plan, guidance)
    _require_not_superseded(decision)
    number = get_decision_number(decision)
    if mode == "append":
        question, chosen = decision["question"] or "(none)", decision["chosen"] or "(nothing)"
        prompt = prompts.render_prompt("correction", question=question, chosen=chosen, guidance=text)
        PlanInbox(plan).post_guidance(prompt, number)
        return plan
    preview_correction(plan, decision)  # an invalid correction must raise before the plan is stopped
    with open_plan_context(control.stop_plan(plan), ui) as context:
        fields = {"question": f"What replaces decision {number}?", "chosen": text[-2000:]}
        PlanRewind.from_decision(context.plan, number).apply_rewind(context, fields, text)
    return context.plan


def preview_correction(plan: Plan, decision: Decision, mode: CorrectionMode = "revert") -> dict[str, Any]:
    """Return a summary of what correcting `decision` in `mode` would undo."""
    _require_not_superseded(decision)
    if mode == "revert":
        return PlanRewind.from_decision(plan, get_decision_number(decision)).build_summary()
    empty_lists: dict[str, Any] = {key: [] for key in ("commits", "files", "decisions", "subplans", "guidance")}
    return {"plan": plan.record.id, "back_to": plan.head, **empty_lists}


def roll_back_plan(plan: Plan, checkpoint: str, ui: UserInterface) -> Plan:
    PlanRewind.from_checkpoint(plan, checkpoint).build_summary()
    with open_plan_context(control.stop_plan(plan), ui) as context:
        rewind = PlanRewind.from_checkpoint(context.plan, checkpoint)
        if rewind.commit == context.plan.head:
            context.events.emit_note("The plan is at that commit already.")
        else:
            fields = {"question": "Where does the plan resume?", "chosen": f"Rolled back to {rewind.commit[:10]}"}
            rewind.apply_rewind(context, fields)
    return context.plan


def _require_not_superseded(decision: Decision) -> None:
    if decision["superseded"]:
        hint = t"{PlanCommand('tree')} shows the active decisions, and `plan rollback` restores undone work."
        raise Error("superseded", f"Decision {decision['id']} has been undone already.", hint, EXIT_USAGE)
