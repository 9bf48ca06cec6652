"""The pipeline of every tool call: validate, authorize, run, screen and commit, then emit the result."""

import base64
import errno
import itertools
import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

from cleveragents.agent import prompts
from cleveragents.agent.context import AgentContext
from cleveragents.core import redaction, signals
from cleveragents.git.repo import RESCUE_REF_PREFIX, format_commit_message
from cleveragents.providers.protocol import Message, ToolCall, ToolSpec
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.result import ToolResult
from cleveragents.tools.text import replace_surrogates, truncate_middle
from cleveragents.tools.tool import Tool, ToolArguments
from cleveragents.tools.workspace import CommitResult

REPEAT_WARNING_THRESHOLD = 3
MAX_CYCLE_LENGTH = 3
FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EFBIG)  # any other call would fail too


def get_interrupted_ref(plan_id: str, commit: str) -> str:
    """Return the ref that saves a command's changes if its plan is killed while it runs."""
    return f"{RESCUE_REF_PREFIX}{plan_id}/interrupted-after-{commit[:8]}"


@dataclass
class ToolExecutor:
    context: AgentContext
    actor_name: str
    tools: Mapping[str, Tool] = field(default_factory=dict)  # the tools that the model can call
    _recent_call_hashes: list[int] = field(default_factory=list)

    @cached_property
    def specs(self) -> list[ToolSpec]:
        tools = self.tools.items()
        return [ToolSpec(name=name, description=tool.description, parameters=tool.schema) for name, tool in tools]

    @property
    def repeat_count(self) -> int:
        """The number of consecutive times that the last call, or short cycle of calls, has had the same result."""
        hashes, max_count = self._recent_call_hashes, 0
        for length in range(1, MAX_CYCLE_LENGTH + 1):
            cycle, count = hashes[-length:], 1
            while cycle and hashes[-length * (count + 1) : -length * count] == cycle:
                count += 1
            max_count = max(max_count, count)
        return max_count

    def execute_once(self, call_id: str, tool: Tool, arguments: ToolArguments) -> ToolResult:
        """Execute a call from a definition. If `call_id` has already succeeded, return its recorded result."""
        state = self.context.state
        call = ToolCall(id=call_id, name=tool.name, arguments=json.dumps(arguments))
        if call_id in state.started_calls and not tool.is_composite:
            # There is no model to inspect the state after an interruption. A file tool that committed has finished.
            if state.started_calls[call_id] != self.context.workspace.code_tree and not tool.is_interruptible:
                return self._record_result(call, ToolResult("Done."), CommitResult(), is_interrupted=True)
            self.execute_call(call, tool)
        if call_id in state.outputs:
            text, value = state.outputs[call_id]
            return ToolResult(text, value=value)
        return self.execute_call(call, tool)

    def execute_call(self, call: ToolCall, tool: Tool | None = None) -> ToolResult:
        workspace, state = self.context.workspace, self.context.state
        tool = tool or self.tools.get(call["name"])
        # Some servers give every call the same id, but an approval covers only one call.
        request_id = f"{self.context.subtask_name} {state.conversation_count} {len(state.messages)} {call['id']}"
        if call["id"] in state.started_calls and not (tool and tool.is_composite):
            has_changed = state.started_calls[call["id"]] != workspace.code_tree
            outcome = "What it had changed by then is committed." if has_changed else "It changed no files."
            result = ToolResult(prompts.render_prompt("interrupted", kept=outcome), is_error=True)
            return self._record_result(call, result, CommitResult(), is_interrupted=True)
        try:
            tool, arguments = self._validate_call(call, tool, request_id)
        except ToolCallError as error:
            with signals.defer_signals():
                self._emit_call_event(call, ran=False, repeatable=False)
                return self._record_result(call, ToolResult(str(error), is_error=True), CommitResult())
        step = self.context.root_state.step_count + 1
        trailers = {"Plan": workspace.plan_id, "Step": step, "Tool": call["name"], "Actor": self.actor_name}
        interrupted_subject = f"Run (interrupted) {arguments.get('command', tool.name)}"
        if tool.is_interruptible:
            workspace.prepare_sandbox()
            rescue_ref = get_interrupted_ref(workspace.plan_id, workspace.worktree.commit)
            workspace.worktree.mark_unsaved(rescue_ref, format_commit_message(interrupted_subject, trailers))
        with nullcontext() if tool.is_interruptible or tool.is_composite else signals.defer_signals():
            is_repeatable = tool.is_repeatable and not arguments.get("network")
            self._emit_call_event(call, ran=not tool.is_composite, repeatable=is_repeatable)
            try:
                result = self._run_tool(tool, arguments, request_id)
            except BaseException:
                workspace.commit_changes(interrupted_subject, trailers)
                workspace.worktree.mark_saved()
                raise
            with signals.defer_signals():
                active_todo = next((todo["content"] for todo in state.todos if todo["status"] == "in_progress"), "")
                workspace.accessed_paths |= workspace.changes.modified_paths
                has_next_call = self._is_model_call(call) and "report" not in result.data
                subject = result.commit_subject or f"Call {call['name']}"
                commit_result = workspace.commit_changes(subject, trailers, active_todo, quick_scan=has_next_call)
                if tool.is_interruptible:
                    workspace.worktree.mark_saved()
                is_error = result.is_error or bool(commit_result.reverted and not tool.is_agent)
                return self._record_result(call, replace(result, is_error=is_error), commit_result)

    def _is_model_call(self, call: ToolCall) -> bool:
        return any(pending["id"] == call["id"] for pending in self.context.state.pending_calls[:1])

    def _validate_call(self, call: ToolCall, tool: Tool | None, request_id: str) -> tuple[Tool, ToolArguments]:
        workspace = self.context.workspace
        if call.get("cut_off"):
            raise ToolCallError(prompts.render_prompt("cut_off"))
        if not tool:
            raise ToolCallError(f"There is no tool named {call['name']}. The tools are: {', '.join(self.tools)}.")
        arguments = tool.parse_arguments(call["arguments"])
        if (tool.can_write or tool.is_interruptible) and redaction.PLACEHOLDER.search(call["arguments"]):
            raise ToolCallError(prompts.render_prompt("placeholder"))
        if tool.can_write and workspace.is_strategizing:
            raise ToolCallError("Strategize is read-only. Call submit_strategy first, then make this change.")
        if tool.can_write and workspace.is_read_only:
            raise ToolCallError("This work is read-only: its product is your report.")
        tool.authorize_call(workspace, request_id, arguments)
        if workspace.allowances.should_ask_for_tool(tool.name):
            listing = "".join(f"\n{name}: {value}" for name, value in json.loads(call["arguments"]).items())
            workspace.approvals.require_approval(request_id, f"Call {tool.name}?{listing}", f"calls of {tool.name}")
        return tool, arguments

    def _emit_call_event(self, call: ToolCall, ran: bool, repeatable: bool) -> None:
        try:
            arguments = json.loads(call["arguments"])
        except ValueError, RecursionError:
            arguments = None
        self.context.events.emit_event(
            "tool_call",
            step=self.context.root_state.step_count + 1,
            call_id=call["id"],
            tool=call["name"],
            actor=self.actor_name,
            arguments=arguments if isinstance(arguments, dict) else {},
            commit=self.context.workspace.worktree.commit,
            tree=self.context.workspace.code_tree,
            writable=self.context.workspace.is_writable,
            own=self.context.workspace.is_on_plan_branch,
            ran=ran,
            repeatable=repeatable,
        )

    def _run_tool(self, tool: Tool, arguments: ToolArguments, request_id: str) -> ToolResult:
        workspace, numbers = self.context.workspace, itertools.count(1)

        def call_tool(step_tool: Tool, step_arguments: ToolArguments) -> ToolResult:
            return self.execute_once(f"{request_id}/{next(numbers)}", step_tool, step_arguments)

        try:
            return tool.execute_call(workspace, arguments, call_tool)
        except ToolCallError as error:
            return ToolResult(str(error), is_error=True)
        except OSError as error:
            if error.errno in FATAL_ERRNOS:
                raise
            return ToolResult(str(error).replace(f"{workspace.worktree.root}/", ""), is_error=True)

    def _record_result(
        self, call: ToolCall, result: ToolResult, commit_result: CommitResult, is_interrupted: bool = False
    ) -> ToolResult:
        workspace, state = self.context.workspace, self.context.state
        is_model_call = self._is_model_call(call)
        instructions: dict[str, str] = {}
        if is_model_call:
            call_hash = hash((call["name"], call["arguments"], result.text, commit_result.commit))
            # A report ends the round, and rounds have their own limit.
            self._recent_call_hashes = [] if "report" in result.data else [*self._recent_call_hashes[-30:], call_hash]
            paths = workspace.accessed_paths.union(commit_result.paths[:100])
            instructions = self.context.instructions.load_for_paths(paths, state.instruction_directories)
            workspace.accessed_paths = set()
        text = prompts.render_prompt(
            "result",
            text=truncate_middle(result.text, workspace.max_output_chars + 1000) or "(nothing)",
            left_out=_format_path_reasons(commit_result.omitted),
            undone=_format_path_reasons(commit_result.reverted),
            guides="\n\n".join(instructions.values()),
            repeats=self.repeat_count if is_model_call and self.repeat_count >= REPEAT_WARNING_THRESHOLD else 0,
        )
        text = redaction.redact_text(replace_surrogates(text))
        message = Message(role="tool", call_id=call["id"], text=text, failed=result.is_error)
        if result.image:
            message["images"] = [{"media_type": result.image[0], "data": base64.b64encode(result.image[1]).decode()}]
        self.context.events.emit_event(
            "tool_result",
            tool=call["name"],
            message=message,
            value=None if is_model_call else result.value,
            data=result.data,
            guides=list(instructions),
            commit=commit_result.commit,
            interrupted=is_interrupted,
        )
        return replace(result, text=message["text"], value=redaction.redact_data(result.value))


def _format_path_reasons(reasons: dict[str, str]) -> str:
    return truncate_middle(prompts.format_bullets(f"{path}: {reason}" for path, reason in reasons.items()), 2000)
