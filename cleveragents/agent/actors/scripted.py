"""Actors whose control flow is set by their definition: fixed steps, or an external agent's command."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from cleveragents.agent import prompts
from cleveragents.agent.context import AgentReport, RepairLimitError, VerifyCallback, begin_repair, create_blocked_error
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core.errors import PlanCommand, StepFailedError
from cleveragents.definitions import schemas
from cleveragents.git.repo import format_single_line
from cleveragents.tools.custom import programs
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.text import truncate_middle
from cleveragents.tools.tool import Tool, ToolArguments, ToolCaller
from cleveragents.tools.tool_registry import BUILTIN_TOOLS, get_tool_registry
from cleveragents.tools.workspace import Workspace


@dataclass
class ScriptedActor(ABC):
    tool_executor: ToolExecutor
    definition: schemas.Actor

    def __post_init__(self) -> None:
        self.context, self.name = self.tool_executor.context, self.tool_executor.actor_name

    @abstractmethod
    def list_steps(self) -> list[str]: ...

    @abstractmethod
    def run_once(self) -> AgentReport: ...

    @property
    def can_repair(self) -> bool:
        """Whether feedback about a failure can change the actor's result."""
        return False

    @property
    def is_mid_attempt(self) -> bool:
        """Whether guidance applies to the current attempt instead of starting another."""
        return False

    def create_strategy(self) -> None:
        strategy = {"summary": self.summary, "steps": self.list_steps()}
        self.run_step("strategy", BUILTIN_TOOLS["submit_strategy"], strategy)

    def execute_task(self, verify: VerifyCallback) -> AgentReport:
        context = self.context
        while True:
            if (guidance := context.take_guidance()) and not self.is_mid_attempt:
                feedback = prompts.render_prompt("guidance", text="\n".join(guidance))
                context.events.emit_event("attempt", feedback=feedback)
                if not self.can_repair:
                    context.events.emit_note(f"{self.name} has fixed steps, so it cannot act on guidance.")
            if (report := self.run_once())["status"] == "blocked":
                raise create_blocked_error(self.name, report)
            verification = verify(report)
            if not verification.problems:
                return report
            if not self.can_repair:
                raise RepairLimitError(verification)
            begin_repair(context.limits, verification)
            context.events.emit_event("attempt", feedback=verification.problems)

    @property
    def summary(self) -> str:
        return self.definition.description or f"Run {self.name}."

    @property
    def attempt_index(self) -> int:
        return len(self.context.state.attempt_feedback) if self.can_repair else 0

    @property
    def template_variables(self) -> dict[str, Any]:
        task = self.context.task
        return {"goal": task.goal, "prompt": task.goal, "args": task.arguments, **task.arguments}

    def run_step(self, name: str, tool: Tool, args: ToolArguments, variables: ToolArguments = {}) -> ToolResult:
        """Call `tool`, and raise `StepFailedError` if it fails. With `variables`, `args` are templates."""
        try:
            arguments = programs.render_arguments(args, variables) if variables else args
            result = self.tool_executor.execute_once(f"{self.name} {self.attempt_index} {name}", tool, arguments)
        except ToolCallError as error:
            result = ToolResult(str(error), is_error=True)
        if result.is_error:
            message = f"{self.name} failed at {name} ({tool.name}): {truncate_middle(result.text, 3000)}"
            raise StepFailedError(message, t"Fix the cause, then run {PlanCommand('execute')}.")
        return result


class FixedStepsActor(ScriptedActor):
    def list_steps(self) -> list[str]:
        # The steps are stored in the plan file, so environment variables stay unexpanded.
        steps = self.context.workspace.definitions.get_entry("actor", self.name).static_definition.steps
        return [format_single_line(f"{step.tool} {next(iter(step.args.values()), '')}") for step in steps]

    def run_once(self) -> AgentReport:
        outputs: list[Any] = []
        for number, step in enumerate(self.definition.steps, 1):
            tool = get_tool_registry(self.context.workspace).get_tool(step.tool, self.definition.skills)
            variables = {"steps": outputs, **self.template_variables}
            outputs.append(self.run_step(f"step {number}", tool, step.args, variables).output)
        report = self.context.state.report
        return report or {"status": "done", "summary": self.summary, "evidence": [], "output": outputs[-1]}


class ExternalActor(ScriptedActor):
    """An actor whose command receives the whole task as `{{ prompt }}` and on standard input."""

    can_repair = True

    def list_steps(self) -> list[str]:
        return [f"Hand the goal to {self.name}"]

    def run_once(self) -> AgentReport:
        task, state = self.context.task, self.context.state
        status = prompts.render_task_status(task, state, "", full_goal=True)
        parts = [*task.render_attachments(), status, *state.attempt_feedback[-1:]]
        arguments = self.template_variables | {"prompt": "\n\n".join(parts)}
        result = self.run_step("its command", _ExternalCommandTool(self.definition), arguments)
        output_tail = result.text.strip()[-1500:]
        summary = output_tail if task.prompt_name else self.summary
        return {"status": "done", "summary": summary, "evidence": [output_tail], "output": result.value}


class _ExternalCommandTool(programs.JsonSchemaTool):
    is_interruptible = is_agent = True
    is_repeatable = False

    def __init__(self, definition: schemas.Actor) -> None:
        self._definition, self.name, self.description, self.input_schema = definition, "external", "", {}

    def validate_arguments(self, arguments: ToolArguments) -> ToolArguments:
        return arguments

    def authorize_call(self, workspace: Workspace, request_id: str, arguments: ToolArguments) -> None:
        workspace.authorize_command(request_id, str(self._definition.command))

    def execute_call(self, workspace: Workspace, arguments: ToolArguments, call_tool: ToolCaller) -> ToolResult:
        definition, prompt = self._definition, arguments["prompt"]
        timeout = definition.timeout or 86400  # by default, only the plan's own time limit applies
        process_result, stdout = programs.run_program(workspace, definition, arguments, {}, timeout, stdin=prompt)
        return programs.create_tool_result(process_result, stdout, f"Take the changes of {definition.name}")
