"""Running a plan through Strategize and Execute, from where it stopped. Only `PlanService` imports this."""

from collections.abc import Callable
from dataclasses import replace

from cleveragents.agent import prompts
from cleveragents.agent.context import Actor, AgentContext, AgentReport, RepairLimitError
from cleveragents.agent.loop import ModelAgent
from cleveragents.core.errors import EXIT_WAITING, Error, PlanCommand
from cleveragents.core.stored_values import is_gate_request
from cleveragents.plans.history.estimate import estimate_plan
from cleveragents.plans.local.inbox import PlanInbox
from cleveragents.services.execution import actor_factory
from cleveragents.services.execution.lifecycle import complete_plan, create_agent_context, track_run
from cleveragents.services.plan_context import PlanContext
from cleveragents.services.verification.verifier import Verifier
from cleveragents.tools.permissions.approvals import ApprovalDeniedError
from cleveragents.tools.workspace import AccessMode

ActorFactory = Callable[[PlanContext, str | None, AgentContext, str], Actor]


def execute_plan(
    context: PlanContext, create_actor: ActorFactory, before_actor: Callable[[AgentContext], None]
) -> None:
    """Return when the plan is complete, or record and raise the error that stopped it.

    `before_actor` is called at the start of Execute.
    """
    plan = context.plan
    is_verified = not plan.record.checks or plan.record.checked_tree == (plan.tip and plan.get_code_tree())
    if plan.state == "applied" or (plan.state == "complete" and is_verified and not PlanInbox(plan).has_guidance):
        return
    question = context.approvals.pending_question  # read it first, because `track_run` clears it
    is_strategy_pending = bool(question and is_gate_request(question["request"], "execute"))
    with track_run(context):
        report = _run_phases(context, create_actor, before_actor, is_strategy_pending)
    complete_plan(context, report)


def _run_phases(
    context: PlanContext,
    create_actor: ActorFactory,
    before_actor: Callable[[AgentContext], None],
    is_strategy_pending: bool,
) -> AgentReport:
    plan, workspace, inbox = context.plan, context.workspace, PlanInbox(context.plan)

    def consume_guidance() -> list[str]:
        messages = inbox.read_guidance()
        if texts := [text for text, _ in messages]:
            for text, corrected_decision in messages:
                fields = {"parent": corrected_decision} if corrected_decision else {}
                context.record_decision("user_intervention", "What has the user added?", text[-2000:], **fields)
            agent_context.task.guidance += texts
            context.save_record("Record guidance", guidance=[*plan.record.guidance, *texts])
            inbox.delete_read_guidance()
        elif len(context.agent_state.decisions.entries) > len(plan.record.decisions):
            context.save_record("Record a decision")  # so that the user can view and correct it during the run
        return [*context.agent_state.pending_guidance, *texts]

    agent_context = create_agent_context(context, workspace, consume_guidance)
    agent_context = replace(agent_context, has_guidance=lambda: inbox.has_guidance)
    verifier, actor = Verifier(context, agent_context), None
    verifier.require_programs()
    if plan.record.phase == "strategize":
        _require_gate_approval(context, "strategize", 1, f"Start working out a strategy for: {plan.record.title}?")
        is_same_actor = plan.record.execution_actor == plan.record.strategy_actor
        with workspace.restrict_access(AccessMode.STRATEGIZE):
            view = "executor" if is_same_actor else "strategist"
            strategist = create_actor(context, plan.record.strategy_actor, agent_context, view)
            strategist.create_strategy()
            if is_strategy_pending and inbox.has_guidance and isinstance(strategist, ModelAgent):
                strategist.apply_strategy_guidance()
        actor = strategist if is_same_actor else None
        workspace.worktree.wait_for_checkout()
        _enter_execute_phase(context, agent_context)
    before_actor(agent_context)
    actor = actor or create_actor(context, plan.record.execution_actor, agent_context, "executor")
    return _run_execute_phase(context, agent_context, verifier, actor)


def _enter_execute_phase(plan_context: PlanContext, agent_context: AgentContext) -> None:
    plan, strategy = plan_context.plan, plan_context.agent_state.strategy
    assert strategy
    if not plan.record.estimate:
        plan.record = plan.record.copy_with_changes(estimate=_estimate_cost(plan_context, agent_context))
        plan_context.events.emit_event("estimate", text=plan.record.estimate)
    decisions = plan_context.agent_state.decisions.active
    confidence = min((item["confidence"] for item in decisions if item.get("confidence") is not None), default=1)
    steps = prompts.format_bullets(strategy["steps"])
    lines = ["Execute this strategy?", strategy["summary"], steps, f"Estimate: {plan.record.estimate}"]
    _require_gate_approval(plan_context, "execute", confidence, "\n".join(filter(None, lines)))
    plan_context.save_record("Set the strategy", phase="execute")


def _estimate_cost(plan_context: PlanContext, agent_context: AgentContext) -> str:
    plan, history = plan_context.plan, estimate_plan(plan_context.plan)
    if not (actor := plan.record.estimation_actor):
        return history
    goal = prompts.render_prompt("estimate", goal=agent_context.task.goal, history=history)
    task = replace(agent_context.task, goal=goal, prompt_name="answer", requirements=[])
    with agent_context.workspace.factory.open_workspace(plan.head, AccessMode.READ_ONLY) as workspace:
        subtask = agent_context.create_subtask("estimate", task, workspace)
        report = actor_factory.create_actor(plan_context, actor, subtask).run_once()
    return f"{plan_context.mask_variables(report['summary'])} (by {actor})"


def _require_gate_approval(context: PlanContext, name: str, confidence: float, question: str) -> None:
    try:
        context.approvals.enforce_gate(getattr(context.profile, name), confidence, name, "", question)
    except ApprovalDeniedError as denial:
        # The question stays pending, so that the user's next command can answer it.
        context.events.emit_event("question", **denial.question)
        if denial.reason:
            PlanInbox(context.plan).post_guidance(denial.reason)
        hint = t"Resume with {PlanCommand('execute')}, send guidance with {PlanCommand('prompt', '"..."')}, or cancel."
        raise Error("denied", f"You did not let it {name}.", hint, EXIT_WAITING) from None


def _run_execute_phase(
    context: PlanContext, agent_context: AgentContext, verifier: Verifier, actor: Actor
) -> AgentReport:
    """Run `actor`. At the repair limit, switch to the escalation actor or revise the strategy, and otherwise raise."""
    remaining_revisions = context.config["plan.max_revisions"]
    while True:
        try:
            return actor.execute_task(verifier)
        except RepairLimitError as error:
            record, limits = context.plan.record, context.limits
            old_name, new_name = record.execution_actor, record.escalation_actor
            limits.repair_count = 0
            if new_name and new_name != old_name:
                note = f"{old_name} could not pass the checks, so {new_name} took over"
                context.events.emit_note(note)
                question = "Which actor continues after the repair limit?"
                context.record_decision("error_recovery", question, new_name, alternatives=[old_name], rationale=note)
                context.save_record("Escalate", execution_actor=new_name, amendments=[*record.amendments, note])
                limits.idle_round_count = 0
                if not limits.max_repairs:
                    limits.repair_count -= 1  # the new actor's first attempt counts as a repair
                actor = actor_factory.create_actor(context, new_name, agent_context)
            elif remaining_revisions and limits.max_repairs and isinstance(actor, ModelAgent) and not new_name:
                remaining_revisions -= 1
                error.verification.before_repair("Revise the strategy")
                context.events.emit_note("Repairs have not helped, so the strategy is being revised.")
                actor.revise_strategy(error.verification)
                context.save_record("Revise the strategy")
            else:
                raise
