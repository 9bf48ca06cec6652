"""`tool run` and `actor run`: a single operation with no phases. If it changes files, it leaves a plan to review."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cleveragents.agent.context import AgentContext, AgentReport, RepairLimitError
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core import files, redaction
from cleveragents.core.errors import EXIT_USAGE, EXIT_WAITING, Error, strip_plan_commands
from cleveragents.definitions.registry import compute_digest
from cleveragents.plans.local import options
from cleveragents.plans.plan import Plan
from cleveragents.services.creation import branch
from cleveragents.services.execution import actor_factory, lifecycle
from cleveragents.services.plan_context import PlanContext
from cleveragents.services.verification.verifier import Verifier
from cleveragents.tools import tool_registry
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.tool_registry import get_tool_registry


def call_tool(plan_context: PlanContext, name: str, arguments: dict[str, Any], skills: list[str]) -> AgentReport:
    def run_operation(agent_context: AgentContext) -> AgentReport:
        tool = get_tool_registry(agent_context.workspace).get_tool(name, skills)
        try:
            tool.validate_arguments(arguments)
        except ToolCallError as error:
            hint = f"`cleveragents tool show {name}` has its schema."
            raise Error("bad_arguments", str(error), hint, EXIT_USAGE) from None
        result = ToolExecutor(agent_context, actor_factory.USER_ACTOR).execute_once("typed", tool, arguments)
        if result.is_error:
            raise Error("tool_failed", f"{name} failed: {result.text}", "Fix the cause, and run it again.")
        return {"status": "done", "summary": f"Called {name}.", "evidence": [], "output": result.output}

    return _run_standalone(plan_context, run_operation)


def list_tools(plan_context: PlanContext, skill: str) -> AgentReport:
    def run_operation(agent_context: AgentContext) -> AgentReport:
        offers = get_tool_registry(agent_context.workspace).list_skill_tools([skill])
        origins = {id(offer.tool): offer.origin for offer in offers}
        tools = [
            {"name": name, "source": origins[id(tool)], "description": tool.description}
            for name, tool in tool_registry.index_tools_by_name(offers).items()
        ]
        return {"output": tools}

    return _run_standalone(plan_context, run_operation)


def run_actor(plan_context: PlanContext, name: str) -> AgentReport:
    plan = plan_context.plan
    memory = actor_factory.get_actor_definition(name, plan_context.definitions, plan_context.config).memory
    path = plan.repo.local_dir / "memory" / compute_digest(plan.record.execution_actor)
    hint = "Delete it. The actor then starts with an empty memory."
    history: list[str] = files.read_json(path, [], hint) if memory and memory.enabled else []

    def run_operation(agent_context: AgentContext) -> AgentReport:
        history_attachment = {"your earlier exchanges with this user": "\n".join(history)} if history else {}
        attachments = agent_context.task.attachments | history_attachment
        task = replace(agent_context.task, prompt_name="answer", checks=[], attachments=attachments)
        return actor_factory.create_actor(plan_context, name, replace(agent_context, task=task)).run_once()

    report = _run_standalone(plan_context, run_operation)
    if memory and memory.enabled:
        history += [f"[user] {plan.record.goal}", f"[you] {report['summary']}"]
        del history[: memory.count_excess_messages(history)]
        files.write_atomically(path, json.dumps(redaction.redact_data(history)).encode())
    return report


def _run_standalone(plan_context: PlanContext, operation: Callable[[AgentContext], AgentReport]) -> AgentReport:
    plan = plan_context.plan
    options.save_local_state(plan, typed={"here": True})  # stored locally, because a fetched record is not trusted
    try:
        with lifecycle.track_run(plan_context):
            plan_context.events.emit_event("restored", data={"strategy": {"summary": plan.record.title, "steps": []}})
            plan_context.save_record("Begin", phase="execute")
            agent_context = lifecycle.create_agent_context(plan_context, plan_context.workspace)
            report = operation(agent_context)
            options.save_local_state(plan, definitions=plan_context.definitions.to_json())
            if _has_changes(plan) and (verification := Verifier(plan_context, agent_context)(report)).problems:
                raise RepairLimitError(verification)
    except Error as error:
        if plan.tip and error.exit_code != EXIT_WAITING and not _has_changes(plan):
            branch.discard_plan(plan)
            error.next_action = strip_plan_commands(error.next_action) or "Fix the cause, and run it again."
        raise
    if _has_changes(plan):
        lifecycle.complete_plan(plan_context, report)
    else:
        branch.discard_plan(plan)
    return report


def _has_changes(plan: Plan) -> bool:
    return plan.get_code_tree() != plan.get_code_tree(plan.record.base)
