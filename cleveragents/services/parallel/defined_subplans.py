"""The subplans that an action defines. They run as one call of the `spawn_subplans` tool."""

from cleveragents.agent.context import AgentContext
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core.errors import EXIT_USAGE, Error, PlanCommand
from cleveragents.core.stored_values import DEFINED_SUBPLANS_QUESTION
from cleveragents.definitions import templates
from cleveragents.services.parallel.scheduler import SubplanScheduler
from cleveragents.services.plan_context import PlanContext
from cleveragents.tools.builtin.subplans import SpawnSubplansTool
from cleveragents.tools.result import ToolResult
from cleveragents.tools.workspace import Workspace


def run_defined_subplans(plan_context: PlanContext, agent_context: AgentContext) -> None:
    """Run the subplans that the plan's action defines, and attach their results for its actor."""
    record = plan_context.plan.record
    batch = plan_context.definitions.get_entry("action", record.action).static_definition.subplans.model_copy(deep=True)
    for subplan in batch.plans:
        variables = {"goal": record.goal, **record.arguments}
        try:
            subplan.goal = templates.render_text(subplan.goal, variables)
            subplan.args = templates.render_value(subplan.args, variables)
        except ValueError as error:
            message = f"The subplan {subplan.name}: {error}"
            raise Error("bad_definition", message, "Correct the template.", EXIT_USAGE) from None

    def spawn_subplans(workspace: Workspace) -> ToolResult:
        return SubplanScheduler(plan_context, batch, DEFINED_SUBPLANS_QUESTION).run_batch({})

    is_new = DEFINED_SUBPLANS_QUESTION not in plan_context.agent_state.outputs
    tool = SpawnSubplansTool("spawn_subplans", spawn_subplans)
    result = ToolExecutor(agent_context, record.action).execute_once(DEFINED_SUBPLANS_QUESTION, tool, {})
    if result.is_error:
        hint = t"{PlanCommand('execute')} retries the failed subplans, and keeps the others."
        raise Error("subplan_failed", result.text, hint)
    agent_context.task.arguments = agent_context.task.arguments | {"subplans": result.value}
    agent_context.task.attachments["the results of this plan's subplans, whose changes are in your files"] = result.text
    if is_new:
        plan_context.events.emit_event("attached")
