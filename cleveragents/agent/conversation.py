"""The messages that a model receives. They are append-only: any other change starts a new conversation."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from cleveragents.agent import prompts, repo_overview
from cleveragents.agent.context import AgentContext
from cleveragents.agent.state import AgentState, estimate_tokens
from cleveragents.agent.tool_executor import ToolExecutor
from cleveragents.core import redaction
from cleveragents.core.config import Config
from cleveragents.core.errors import Error, PlanCommand
from cleveragents.core.event_types import EventFields
from cleveragents.definitions.schemas import ContextConfig
from cleveragents.providers.protocol import ContextOverflowError, Message, ModelReply, Provider, ToolSpec
from cleveragents.tools.builtin import notes
from cleveragents.tools.text import replace_surrogates, truncate_middle
from cleveragents.tools.workspace import MAX_OUTPUT_CHARS

MAX_WINDOW_FRACTION = 0.8  # of the model's context window
RECENT_MESSAGE_COUNT = 6  # trailing messages of a transcript, whose tool output is truncated less
SECTIONS_BY_VIEW = {
    "strategist": {"outline"},
    "executor": {"outline", "strategy"},
    "reviewer": {"diff"},
    "full": {"outline", "strategy", "diff", "decisions"},
}


@dataclass(frozen=True)
class ActorPersona:
    name: str = ""
    instructions: str = ""
    view: str = "executor"
    context_config: ContextConfig | None = None


@dataclass
class Conversation:
    create_provider: Callable[[], Provider]
    tool_executor: ToolExecutor
    config: Config
    persona: ActorPersona = field(default_factory=ActorPersona)
    _provider: Provider | None = None
    _fingerprint: str = ""

    @property
    def context(self) -> AgentContext:
        return self.tool_executor.context

    @property
    def state(self) -> AgentState:
        return self.context.state

    def render_task_status(self, full_goal: bool = False) -> str:
        workspace, task = self.context.workspace, self.context.task
        phase = "report" if workspace.is_read_only else "execute"
        if workspace.is_strategizing:
            phase = "strategize"
        return prompts.render_task_status(task, self.state, task.prompt_name or phase, full_goal)

    def add_prompt(self, text: str, /, **event_fields: Unpack[EventFields]) -> None:
        self._ensure_started()
        event_fields["message"] = Message(role="user", text=replace_surrogates(text))
        self.context.events.emit_event("prompt", **event_fields)

    def request_reply(self) -> None:
        self._ensure_started()
        if self._needs_compaction:
            self._compact_history(self._context_window)
        for attempt in range(3):
            try:
                reply = self._call_model(self._system_prompt, self.tool_executor.specs, self.state.messages)
            except ContextOverflowError as error:
                window = error.context_window or max(self.state.context_tokens, 4096)
                if attempt == 0:
                    self._compact_history(window)
                elif attempt == 1:
                    self._restart_with_overview(window=window)
                    self.state.reviewed_tree = None  # the diff is no longer in the conversation
            else:
                self._record_reply(reply)
                return
        command = t" ({PlanCommand('execute', '--model ...')})"  # nested, so that a standalone run omits only this
        hint = t"Use a model with a larger window{command}, or attach less."
        raise Error("too_long", "The goal, its attachments and AGENTS.md do not fit the model's window.", hint)

    def _record_reply(self, reply: ModelReply) -> None:
        message = reply.message
        if redaction.redact_data(message) != message:
            # The model wrote a credential. Its reasoning cannot be sent back with the redacted message.
            self._restart_without_reasoning()
            message = _strip_reasoning(message)
        self.context.events.emit_event("reply", message=message, usage=_get_usage(reply), model=self._model_name)
        # A single tool result must not fill the context window.
        self.context.workspace.max_output_chars = max(2000, min(MAX_OUTPUT_CHARS, self._token_budget * 2 // 3))

    def _ensure_started(self) -> None:
        self._get_provider()
        if not (start_event := self.state.conversation_event) or start_event["persona"] != self.persona.name:
            self._restart_with_overview()
        elif start_event["fingerprint"] != self._fingerprint:
            self._restart_without_reasoning()

    @property
    def _model_name(self) -> str:
        return self._get_provider().identity.partition(" ")[0]

    @property
    def _system_prompt(self) -> str:
        phases = "" if self.context.task.prompt_name else prompts.render_prompt("phases")
        prompt = prompts.render_prompt("system", phases=phases, instructions=self.persona.instructions)
        return redaction.redact_text(prompt)

    @property
    def _context_window(self) -> int | None:
        """The context window observed from this model's overflow errors, or else the one that its provider declares."""
        event = self.state.conversation_event
        observed_window = event["window"] if event and event["fingerprint"] == self._fingerprint else None
        return observed_window or self._get_provider().context_window

    @property
    def _token_budget(self) -> int:
        max_tokens: int = self.config["context.max_tokens"]
        return min(max_tokens, int(MAX_WINDOW_FRACTION * self._context_window)) if self._context_window else max_tokens

    @property
    def _needs_compaction(self) -> bool:
        """Every conversation opens with the full goal, so compaction helps only once enough messages follow it."""
        messages = self.state.messages
        if self.state.context_tokens <= self._token_budget or len(messages) <= 2:
            return False
        is_opening_large = estimate_tokens(messages[0]) > self._token_budget * 3 // 4
        return not is_opening_large or sum(map(estimate_tokens, messages[1:])) > self._token_budget // 4

    def _get_provider(self) -> Provider:
        if not self._provider:
            self._provider = self.create_provider()
            prefix = json.dumps([self._provider.identity, self._system_prompt, self.tool_executor.specs])
            self._fingerprint = hashlib.sha256(prefix.encode()).hexdigest()[:16]
        return self._provider

    def _call_model(self, system: str, tools: Sequence[ToolSpec], messages: Sequence[Message]) -> ModelReply:
        emit, stream = self.context.events.emit_event, redaction.StreamRedactor()
        self.context.limits.reserve_turn(self.context.root_state.priced_cost_usd)
        emit("waiting", model=self._model_name)

        def emit_text(text: str) -> None:
            if text:
                emit("text", text=text)

        def handle_retry(reason: str, wait: float) -> None:
            stream.flush_buffer()
            emit("retry", reason=reason, wait=wait)

        reply = self._get_provider().generate_reply(
            system, tools, messages, on_text=lambda text: emit_text(stream.redact_chunk(text)), on_retry=handle_retry
        )
        emit_text(stream.flush_buffer())
        self.context.limits.record_cost(reply.cost_usd or 0)
        return reply

    def _start_conversation(
        self, messages: list[Message], instruction_directories: set[str], context_window: int | None
    ) -> None:
        self.context.events.emit_event(
            "conversation",
            model=self.tool_executor.actor_name,
            persona=self.persona.name,
            fingerprint=self._fingerprint,
            system=self._system_prompt,
            window=context_window,
            messages=messages,
            guides=sorted(instruction_directories),
        )

    def _restart_without_reasoning(self) -> None:
        """Restart with the same messages. Reasoning is valid only for the model and messages that produced it."""
        messages = [_strip_reasoning(message) for message in self.state.messages]
        self._start_conversation(messages, self.state.instruction_directories, self._context_window)

    def _restart_with_overview(self, summary: str = "", transcript: str = "", window: int | None = None) -> None:
        """Start a conversation with one message that contains everything the agent needs to resume."""
        workspace, task, instruction_files = self.context.workspace, self.context.task, self.context.instructions
        objects = workspace.worktree.repo.objects
        instructions = instruction_files.load_for_paths([f"{task.directory or '.'}/"], set())
        max_note_chars = self.config["context.note_tokens"] * repo_overview.CHARS_PER_TOKEN
        text = prompts.render_prompt(
            "opening",
            **self._render_persona_sections(),
            folder=task.directory,
            network="Commands can use the network." if workspace.sandbox_settings.network else "",
            guides="\n\n".join(instructions.values()),
            notes=prompts.format_bullets(notes.read_notes(objects, instruction_files.tree, max_note_chars)),
            attachments="\n\n".join(task.render_attachments()),
            summary=summary,
            recent=transcript,
            standing=self.render_task_status(full_goal=True),
        )
        message = Message(role="user", text=replace_surrogates(text))
        if task.images:
            message["images"] = task.images
        self._start_conversation([message], set(instructions), window)

    def _render_persona_sections(self) -> dict[str, str]:
        """Return the variables of the opening prompt that depend on the persona. Those that it excludes are empty."""
        workspace, start_tree, root_state = self.context.workspace, self.context.start_tree, self.context.root_state
        objects, view = workspace.worktree.repo.objects, SECTIONS_BY_VIEW[self.persona.view]
        sections = dict.fromkeys(("outline", "included", "strategy", "decisions", "changed", "diff"), "")
        if "outline" in view and self.config["index.enabled"]:
            max_tokens, excludes = self.config["index.max_tokens"], self.config["index.exclude"]
            sections["outline"] = repo_overview.render_outline(objects, workspace.code_tree, max_tokens, excludes)
        if self.persona.context_config:
            sections["included"] = repo_overview.render_included_files(workspace, self.persona.context_config)
        if "strategy" in view and (strategy := root_state.strategy):
            sections["strategy"] = f"{strategy['summary']}\n{prompts.format_bullets(strategy['steps'])}"
        if "decisions" in view:
            decisions = [item for item in root_state.decisions.active if item.get("commit")]
            lines = [f"{item.get('question', '')} {item.get('chosen', '')}" for item in decisions]
            sections["decisions"] = prompts.format_bullets(lines)
        changed_paths = [change.path for change in objects.diff_trees(start_tree, workspace.code_tree)]
        if "diff" not in view:
            sections["changed"] = truncate_middle(prompts.format_bullets(changed_paths), 3000)
        elif changed_paths:
            sections["diff"] = repo_overview.render_diff(workspace, start_tree)
        return sections

    def _compact_history(self, context_window: int | None) -> None:
        events, messages, max_tokens = self.context.events, self.state.messages, self.config["context.max_tokens"]
        token_budget = min(max_tokens, context_window or max_tokens)  # a token is about three characters
        events.emit_event("compacting")
        summary, goal = "", truncate_middle(redaction.redact_text(self.context.task.goal), 1500)
        for max_chars in (token_budget * 3 // 2, token_budget // 2, token_budget // 8):
            request = prompts.render_prompt("summarize", goal=goal, log=_format_transcript(messages, max_chars))
            try:
                reply = self._call_model(prompts.render_prompt("summarizer"), [], [Message(role="user", text=request)])
            except ContextOverflowError:
                continue
            events.emit_event("compacted", usage=_get_usage(reply), model=self._model_name)
            summary = truncate_middle(reply.message["text"], token_budget // 3)
            break
        transcript = _format_transcript(messages[1:][-RECENT_MESSAGE_COUNT:], token_budget // 3)
        self._restart_with_overview(summary, transcript, context_window)


def _strip_reasoning(message: Message) -> Message:
    stripped = message.copy()
    stripped.pop("native", None)
    return stripped


def _get_usage(reply: ModelReply) -> dict[str, Any]:
    return {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens, "cost_usd": reply.cost_usd}


def _format_transcript(messages: Sequence[Message], max_chars: int) -> str:
    """Return `messages` as plain text truncated to `max_chars`. Old tool output is truncated most."""
    parts = []
    for index, message in enumerate(messages):
        is_recent = index == 0 or index >= len(messages) - RECENT_MESSAGE_COUNT
        limit = max_chars // 4 if is_recent else 400
        if message["role"] == "assistant":
            limit = 2000
        if message["text"]:
            parts.append(f"[{message['role']}] {truncate_middle(message['text'], limit)}")
        for call in message.get("calls", ()):
            parts.append(f"[call] {call['name']} {truncate_middle(call['arguments'], 400)}")
    return truncate_middle("\n".join(parts), max_chars)
