"""Graph actors. A node runs at most once, after its predecessors are resolved and if an incoming edge is taken."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cleveragents.agent.actors.scripted import ScriptedActor
from cleveragents.agent.context import Actor, AgentContext, AgentReport, create_blocked_error
from cleveragents.agent.prompts import TaskSpec
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core.concurrency import run_concurrently
from cleveragents.core.errors import PlanCommand, StepFailedError
from cleveragents.core.stored_values import NODE_PREFIX
from cleveragents.definitions import templates, validators
from cleveragents.definitions.schemas import GraphNode, GraphRoute
from cleveragents.tools.tool_registry import get_tool_registry
from cleveragents.tools.workspace import AccessMode


@dataclass
class GraphActor(ScriptedActor):
    create_actor: Callable[[str | None, AgentContext], Actor]

    @property
    def route(self) -> GraphRoute:
        assert self.definition.route
        return self.definition.route

    @property
    def can_repair(self) -> bool:
        return any(node.type in ("agent", "subgraph") for node in self.route.nodes)

    @property
    def is_mid_attempt(self) -> bool:
        return f"end {self.attempt_index}" not in self.context.state.outputs

    def list_steps(self) -> list[str]:
        return [f"{node.id}: {node.config.tool or node.config.actor or node.type}" for node in self.route.nodes]

    def run_once(self) -> AgentReport:
        outputs: dict[str, Any] = {}
        pending_nodes = list(self.route.nodes)
        while pending_nodes:
            pending_ids = {node.id for node in pending_nodes}
            blocked_ids = {edge.target for edge in self.route.edges if edge.source in pending_ids}
            unblocked_nodes = [node for node in pending_nodes if node.id not in blocked_ids]
            ready = [node for node in unblocked_nodes if self._is_reached(node, outputs)]
            pending_nodes = [node for node in pending_nodes if node.id in blocked_ids]
            readers = [node for node in ready if self._is_read_only(node)]
            jobs = [partial(self._run_node, node, dict(outputs), is_concurrent=len(readers) > 1) for node in readers]
            outputs |= dict(zip((node.id for node in readers), run_concurrently(jobs), strict=True))
            for node in (node for node in ready if node not in readers):
                outputs[node.id] = self._run_node(node, outputs, is_concurrent=False)
        if self.is_mid_attempt:
            self.context.events.emit_event("node", name=f"end {self.attempt_index}", id=self.name, output=None)
        if not (exit_ids := [node_id for node_id in outputs if node_id in (self.route.exit_nodes or outputs)]):
            message = f"{self.name} reached none of its exit nodes. It ran: {', '.join(outputs)}."
            raise StepFailedError(message, t"Check the edge conditions{t' and {PlanCommand("trace")}'}.")
        summary, output = self.summary, outputs[exit_ids[-1]]
        if isinstance(output, dict) and isinstance(output.get("summary"), str):
            summary, output = output["summary"], output.get("output", output)
        return {"status": "done", "summary": summary, "evidence": [f"Ran {', '.join(outputs)}"], "output": output}

    def _is_reached(self, node: GraphNode, outputs: dict[str, Any]) -> bool:
        conditions = [edge.condition for edge in self.route.edges if edge.target == node.id and edge.source in outputs]
        results = (self._evaluate_expression(condition, outputs) if condition else True for condition in conditions)
        return node.id == self.route.entry_node or any(map(_is_truthy, results))

    def _is_read_only(self, node: GraphNode) -> bool:
        if node.type != "tool":
            return node.config.read_only
        tool = get_tool_registry(self.context.workspace).get_tool(node.config.tool or "", self.definition.skills)
        return not tool.can_write and tool.name != "run_command"

    def _evaluate_expression(self, expression: str, outputs: dict[str, Any]) -> Any:
        data = {"args": self.context.task.arguments, "goal": self.context.task.goal, "nodes": outputs, **outputs}
        try:
            return validators.evaluate_query(expression, data)
        except (ValueError, TypeError) as error:
            message = f"The condition `{expression}` of {self.name} failed: {error}"
            raise StepFailedError(message, "Correct it, and start a new plan.") from None

    def _run_node(self, node: GraphNode, outputs: dict[str, Any], is_concurrent: bool) -> Any:
        config, context, variables = node.config, self.context, {"nodes": outputs, **self.template_variables}
        if node.type == "conditional":
            return self._evaluate_expression(config.condition, outputs) if config.condition else True
        name = f"{NODE_PREFIX} {self.attempt_index} {node.id}"
        if name in context.state.outputs:
            return context.state.outputs[name][1]
        with ExitStack() as stack:
            workspace = context.workspace
            if is_concurrent:
                workspace = stack.enter_context(workspace.factory.open_workspace(workspace.worktree.commit))
            if is_concurrent or config.read_only:
                stack.enter_context(workspace.restrict_access(AccessMode.READ_ONLY))
            if node.type == "tool":
                executor = ToolExecutor(context.create_subtask(name, context.task, workspace), self.name)
                tool = get_tool_registry(workspace).get_tool(config.tool or "", self.definition.skills)
                actor = replace(self, tool_executor=executor)
                output = actor.run_step(f"node {node.id}", tool, config.args, variables).output
            else:
                task = self._build_node_task(node, variables)
                output = self._run_node_actor(node, context.create_subtask(name, task, workspace))
        context.events.emit_event("node", name=name, id=node.id, output=output)
        return output

    def _build_node_task(self, node: GraphNode, variables: dict[str, Any]) -> TaskSpec:
        task = self.context.task
        try:
            goal = templates.render_text(node.config.prompt, variables) or task.goal
        except ValueError as error:
            raise StepFailedError(f"Node {node.id} of {self.name}: {error}", "Correct the template.") from None
        attachments = dict(task.attachments)
        if not node.config.prompt:
            for node_id, output in variables["nodes"].items():
                attachments[f"the output of {node_id}"] = str(output)[:8000]
        guidance = [*task.guidance, *self.context.state.attempt_feedback[-1:]]
        return replace(task, goal=goal, prompt_name="answer", guidance=guidance, attachments=attachments)

    def _run_node_actor(self, node: GraphNode, context: AgentContext) -> AgentReport:
        # A resumed conversation must receive, once, the guidance that arrived since it last ran.
        prompts = [message["text"] for message in context.state.messages if message["role"] == "user"]
        unsent = [text for text in context.task.guidance if not any(text in prompt for prompt in prompts)]
        guidance = iter(unsent if prompts else [])
        report = self.create_actor(node.config.actor, replace(context, take_guidance=lambda: list(guidance))).run_once()
        if report["status"] == "blocked":
            raise create_blocked_error(f"Node {node.id}", report)
        return report


def _is_truthy(value: Any) -> bool:
    """Apply JMESPath's truthiness rules, under which 0 is true."""
    return value is not None and value is not False and value not in ("", [], {})
