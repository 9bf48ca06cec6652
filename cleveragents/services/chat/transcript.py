"""The messages and settings of a chat session, derived from its events."""

import time
from dataclasses import dataclass, field
from typing import Any

from cleveragents.agent.state import AgentState
from cleveragents.core.event_types import Event, EventFields
from cleveragents.git.repo import format_single_line

TranscriptMessage = dict[str, Any]  # role, text, time, calls, stopped, and the session's cumulative usage


@dataclass
class Transcript:
    agent_state: AgentState = field(default_factory=AgentState)  # the conversation as the model receives it
    messages: list[TranscriptMessage] = field(default_factory=list)
    actor: str | None = None  # None is the default model
    checks: list[str] = field(default_factory=list)  # for its plans
    imported_from: str | None = None
    plan_names: list[str] = field(default_factory=list)  # oldest first
    created_at: str = ""
    updated_at: float = 0
    last_prompt: EventFields = field(default_factory=EventFields)
    is_answered: bool = True

    @property
    def title(self) -> str:
        return format_single_line(self.messages[0]["text"]) if self.messages else ""

    def apply_event(self, event: Event) -> None:
        self.agent_state.apply_event(event)
        self.created_at, self.updated_at = self.created_at or format_timestamp(event["time"]), event["time"]
        match event["type"]:
            case "settings":
                self.actor, self.checks = event["actor"], event["checks"]
            case "imported":
                self.actor, self.imported_from, self.messages = event["actor"], event["source"], event["said"]
            case "prompt" if "said" in event:
                self.last_prompt, self.is_answered = event, False
                self._add_message("user", event["said"], event)
            case "reply":
                calls = event["message"].get("calls", [])
                self.is_answered = not calls
                answer = self._append_reply(event["message"]["text"], event)
                answer["calls"] += [{"tool": call["name"], "arguments": call["arguments"]} for call in calls]
            case "tool_result" if "report" in event["data"]:
                self.is_answered = True
            case "cut_short":
                self._append_reply(event["text"], event)["stopped"] = True
            case "masked":
                self.messages[-1] |= event["answer"]
            case "plan" if event["name"] not in self.plan_names:
                self.plan_names.append(event["name"])

    def _append_reply(self, text: str, event: Event) -> TranscriptMessage:
        """Append `text` to the one assistant message that answers the last user message, and return that message."""
        if self.messages[-1]["role"] == "user":
            self._add_message("assistant", "", event)
        answer = self.messages[-1]
        answer["text"] = "\n\n".join(filter(None, (answer["text"], text.strip())))
        answer["usage"] = self.agent_state.usage
        return answer

    def _add_message(self, role: str, text: str, event: Event) -> None:
        timestamp, usage = format_timestamp(event["time"]), self.agent_state.usage
        message = {"role": role, "text": text, "time": timestamp, "calls": [], "stopped": False, "usage": usage}
        self.messages.append(message)


def format_timestamp(epoch_seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(epoch_seconds))
