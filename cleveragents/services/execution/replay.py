"""Replaying a plan's recorded tool calls without a model, to verify that they produce the same trees."""

import json
from dataclasses import replace
from typing import Any

from cleveragents.agent.context import AgentContext
from cleveragents.agent.instructions import InstructionFiles
from cleveragents.agent.limits import RunLimits
from cleveragents.agent.prompts import TaskSpec
from cleveragents.agent.state import AgentState
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core.errors import Error
from cleveragents.core.event_types import Event
from cleveragents.core.events import EventBus
from cleveragents.core.stored_values import UNCONFINED_TOPIC
from cleveragents.plans.local.journal import Journal
from cleveragents.providers.protocol import ToolCall
from cleveragents.services.plan_context import PlanContext
from cleveragents.tools import tool_registry
from cleveragents.tools.builtin import reporting
from cleveragents.tools.permissions.approvals import ApprovalAnswer, ApprovalManager
from cleveragents.tools.tool import Tool
from cleveragents.tools.tool_registry import get_tool_registry
from cleveragents.tools.workspace import AccessMode, Workspace


def list_recorded_calls(context: PlanContext) -> list[tuple[Event, Event]]:
    """Return the `tool_call` and `tool_result` events of each call that ran in the plan's own worktree."""
    pending_calls: dict[tuple[str, str], Event] = {}
    calls = []
    for event in Journal(context.plan.local_dir).read_events():
        subtask = event.get("aside", "")
        if event["type"] == "tool_call":
            pending_calls[subtask, event["call_id"]] = event
        elif event["type"] == "tool_result":
            call = pending_calls.pop((subtask, event["message"]["call_id"]), None)
            if call and (call["ran"] or call["tool"] == "spawn_subplans") and call["own"] and not event["interrupted"]:
                calls.append((call, event))
    return calls


def replay_plan(plan_context: PlanContext) -> dict[str, Any]:
    plan, objects = plan_context.plan, plan_context.plan.repo.objects
    if not (calls := list_recorded_calls(plan_context)):
        raise Error("no_journal", f"No tool calls of {plan.name} are recorded here.", "Replay it where it ran.")
    outcome: dict[str, Any] = {"id": plan.record.id, "replayed": 0, "skipped": []}
    # Nothing needs a second approval, except that no command may run unconfined.
    approvals = ApprovalManager(lambda question, topic: ApprovalAnswer(approved=topic != UNCONFINED_TOPIC))
    approvals.approved_topics = set(plan_context.approvals.approved_topics) - {UNCONFINED_TOPIC}
    state = AgentState()
    approvals.events = EventBus(state.apply_event, approvals.apply_event)
    factory = replace(plan_context.create_workspace_factory(), approvals=approvals)
    with factory.open_workspace(calls[0][0]["commit"]) as workspace:
        limits, instructions = RunLimits(0, 0, 0, 0, 0), InstructionFiles(objects, workspace.worktree.tree)
        agent_context = AgentContext(workspace, state, workspace.events, TaskSpec("", ""), limits, instructions, "")
        tools = _load_pinned_tools(plan_context, workspace)
        for call, result in calls:
            call_fields = {"step": call["step"], "tool": call["tool"]}
            if not call["repeatable"]:
                outcome["skipped"].append(call_fields | {"why": "it has effects outside the worktree"})
                continue
            if call["tool"] in (tool.name for tool in reporting.TOOLS):
                continue
            if workspace.code_tree != call["tree"]:  # changed by the user, a merge, a check or a skipped call
                workspace.reset_worktree(call["commit"])
            workspace.access_mode = AccessMode.WRITE if call["writable"] else AccessMode.READ_ONLY
            tool_call = ToolCall(id=str(call["step"]), name=call["tool"], arguments=json.dumps(call["arguments"]))
            ToolExecutor(agent_context, "replay", tools).execute_call(tool_call)
            outcome["replayed"] += 1
            expected = plan.get_code_tree(result["commit"]) if result["commit"] else call["tree"]
            if paths := [change.path for change in objects.diff_trees(expected, workspace.code_tree)]:
                difference = call_fields | {"arguments": call["arguments"], "paths": paths}
                return outcome | {"identical": False, "first_difference": difference}
    return outcome | {"identical": True, "first_difference": None}


def _load_pinned_tools(context: PlanContext, workspace: Workspace) -> dict[str, Tool]:
    """Return the built-in and pinned tools by name, except those of MCP servers, which are not started."""
    registry, references = get_tool_registry(workspace), [key.split(" ", 1) for key in context.plan.record.definitions]
    offers = [registry.resolve_tool(name) for kind, name in references if kind == "tool"]
    offers += registry.list_skill_tools((name for kind, name in references if kind == "skill"), include_mcp=False)
    return tool_registry.index_tools_by_name([*map(registry.resolve_tool, tool_registry.BUILTIN_TOOLS), *offers])
