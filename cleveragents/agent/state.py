"""An agent's state, derived from events. Live and resumed runs apply the same events in the same way."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from cleveragents.agent.decisions import DecisionTree
from cleveragents.core.event_types import Event
from cleveragents.core.stored_values import NODE_PREFIX
from cleveragents.providers.protocol import Message, ToolCall

IMAGE_TOKENS = 1600
ZERO_USAGE = {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0}


def estimate_tokens(message: Message) -> int:
    return len(message["text"]) // 3 + IMAGE_TOKENS * len(message.get("images", ()))


@dataclass
class AgentState:
    # Usage and history, which a rewind does not revert.
    usage: dict[str, Any] = field(default_factory=lambda: dict(ZERO_USAGE))
    priced_cost_usd: float = 0  # the cost of the priced calls, even if the total is unknown
    usage_by_subplan: dict[str, dict[str, Any]] = field(default_factory=dict)  # included in `usage`
    decisions: DecisionTree = field(default_factory=DecisionTree)
    models: list[str] = field(default_factory=list)
    failure_counts: Counter[str] = field(default_factory=Counter)  # by check
    last_seq: int = 0  # of the last event
    step_count: int = 0
    turn_count: int = 0

    strategy: dict[str, Any] | None = None
    todos: list[dict[str, str]] = field(default_factory=list)
    report: dict[str, Any] | None = None  # the report that ended this round
    reviewed_tree: str | None = None  # the code tree whose diff the agent has received

    conversation_event: Event | None = None  # the event that started the current conversation
    messages: list[Message] = field(default_factory=list)
    context_tokens: int = 0
    pending_calls: list[ToolCall] = field(default_factory=list)
    instruction_directories: set[str] = field(default_factory=set)  # the AGENTS.md files in this conversation

    conversation_count: int = 0
    report_count: int = 0
    publish_request: dict[str, Any] | None = None  # how the agent has asked for the finished plan to be published
    pending_guidance: list[str] = field(default_factory=list)  # guidance that came with a rewind
    spawn_decision_id: int = 0  # the decision whose subplans are running
    started_calls: dict[str, str] = field(default_factory=dict)  # initial code tree by id, for unfinished calls
    outputs: dict[str, tuple[str, Any]] = field(default_factory=dict)  # of the calls that definitions have made
    used_tools: set[str] = field(default_factory=set)  # called successfully by the plan's own work
    attempt_feedback: list[str] = field(default_factory=list)  # one item per new attempt of a scripted actor
    unrunnable_checks: set[str] = field(default_factory=set)  # already reported to the user
    subtasks: dict[str, AgentState] = field(default_factory=dict)

    def get_subtask_state(self, name: str) -> AgentState:
        return self.subtasks.setdefault(name, AgentState())

    @property
    def is_round_over(self) -> bool:
        ends_with_reply = bool(self.messages) and self.messages[-1]["role"] == "assistant"
        return not self.pending_calls and (self.report is not None or ends_with_reply)

    def apply_event(self, event: Event) -> None:
        name = event.get("aside", "")
        is_own_work = not name or name.startswith(NODE_PREFIX)  # excludes subtasks such as a reviewer's
        self._update_counters(event, is_own_work)
        if is_own_work:
            self.decisions.apply_event(event, self.step_count, self.turn_count)
        if event.get("undone"):
            return
        if event["type"] == "decision" and event["made"]["type"] == "subplan_spawn":
            self.spawn_decision_id = len(self.decisions.entries)
        elif event["type"] == "tool_result" and is_own_work:
            if event["tool"] == "spawn_subplans":
                self.spawn_decision_id = 0
            if not event["message"]["failed"]:
                self.used_tools.add(event["tool"])
        (self.get_subtask_state(name) if name else self)._update_conversation(event)

    def _update_counters(self, event: Event, is_own_work: bool) -> None:
        self.last_seq = event.get("seq", self.last_seq)
        if "usage" in event:
            self._add_usage(event["usage"])
        match event["type"]:
            case "tool_call":
                self.step_count += 1
            case "reply":
                self.turn_count += 1
                if is_own_work and event.get("model") not in (None, *self.models):
                    self.models.append(event["model"])
            case "check" if not event["passed"] and not event["on_base"]:
                self.failure_counts[event["name"]] += 1
            case "subplan":
                previous, current = self.usage_by_subplan.get(event["id"], ZERO_USAGE), event["spent"]
                self._add_usage({key: current[key] and current[key] - (previous[key] or 0) for key in ZERO_USAGE})
                self.usage_by_subplan[event["id"]] = current
            case "restored" if counts := event.get("counts"):
                self.step_count, self.turn_count = counts["steps"], counts["turns"]
                self.models, self.failure_counts = list(counts["models"]), Counter(counts["failures"])

    def _update_conversation(self, event: Event) -> None:
        match event["type"]:
            case "restored":
                self._apply_result_data(event["data"])
            case "conversation":
                self.conversation_event, self.messages, self.pending_calls = event, list(event["messages"]), []
                self.context_tokens = sum(map(estimate_tokens, self.messages))
                self.instruction_directories = set(event["guides"])
                self.conversation_count += 1
            case "prompt":
                self._append_message(event["message"])
                self.report, self.reviewed_tree, self.pending_guidance = None, event.get("reviewed_tree"), []
            case "reply":
                self.messages.append(event["message"])
                self.pending_calls = list(event["message"].get("calls", ()))
                token_count = event["usage"]["input_tokens"] + event["usage"]["output_tokens"]
                self.context_tokens = token_count or self.context_tokens + estimate_tokens(event["message"])
            case "tool_call":
                self.started_calls[event["call_id"]] = event["tree"]
            case "tool_result":
                self._finish_call(event)
            case "attached" if self.conversation_event:
                # Attachments appear only in the opening message, so force a new conversation.
                self.conversation_event = {**self.conversation_event, "persona": None}
            case "node":
                self.outputs[event["name"]] = "", event["output"]
            case "attempt":
                self.attempt_feedback.append(event["feedback"])
                self.pending_guidance = []
            case "rewound":
                if not self.spawn_decision_id:  # a call with running subplans stays open, and resumes the rest
                    for state in (self, *self.subtasks.values()):
                        state._drop_pending_calls()
                self._apply_result_data(event["data"])
                self.pending_guidance = event["guidance"]
            case "stopped" if event["code"] == "blocked" and self.report:
                self.report = {**self.report, "status": "asked"}
            case "unrunnable":
                self.unrunnable_checks.add(event["command"])

    def _append_message(self, message: Message) -> None:
        self.messages.append(message)
        self.context_tokens += estimate_tokens(message)

    def _drop_pending_calls(self) -> None:
        """Drop the last reply's calls that have no result, because a rewind can end in the middle of a reply."""
        self.started_calls.clear()
        if not self.pending_calls or not self.conversation_event:
            return
        index = max(index for index, message in enumerate(self.messages) if message["role"] == "assistant")
        if completed_calls := self.messages[index]["calls"][: -len(self.pending_calls)]:
            self.messages[index] = Message(role="assistant", text="", calls=completed_calls)
            # Reasoning cannot be sent back with an altered history.
            self.conversation_event = {**self.conversation_event, "fingerprint": None}
        else:
            del self.messages[index]
        self.pending_calls = []

    def _finish_call(self, event: Event) -> None:
        call_id = event["message"]["call_id"]
        self.started_calls.pop(call_id, None)
        if self.pending_calls and self.pending_calls[0]["id"] == call_id:
            self.pending_calls.pop(0)
            self._append_message(event["message"])
        elif not event["message"]["failed"]:
            self.outputs[call_id] = event["message"]["text"], event["value"]
        if event["commit"] and self.report and self.report["status"] == "done":
            self.report = {**self.report, "status": "edited"}
        self.instruction_directories.update(event["guides"])
        self._apply_result_data(event["data"])

    def _apply_result_data(self, data: dict[str, Any]) -> None:
        self.strategy = data.get("strategy", self.strategy)
        self.todos = data.get("todos", self.todos)
        self.report = data.get("report", self.report)
        self.publish_request = data.get("publish", self.publish_request)
        if "report" in data:
            self.report_count += 1

    def _add_usage(self, usage: dict[str, Any]) -> None:
        self.priced_cost_usd += usage["cost_usd"] or 0
        is_priced = None not in (self.usage["cost_usd"], usage["cost_usd"])
        counts = {name: self.usage[name] + usage[name] for name in ("input_tokens", "output_tokens")}
        self.usage = {**counts, "cost_usd": round(self.priced_cost_usd, 6) if is_priced else None}
