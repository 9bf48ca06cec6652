"""Convert events to spans. A plan's span contains phases, which contain model calls, tool calls and checks."""

import json
import os
import time
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cleveragents.core.errors import EXIT_WAITING, Error
from cleveragents.core.event_types import Event
from cleveragents.core.signals import SignalInterrupt
from cleveragents.core.tracing import content

# The event types that become span events, with their fields that contain no user or model text.
SPAN_EVENT_FIELDS: dict[str, tuple[str, ...]] = dict.fromkeys(("commit", "applied", "reverted"), ("commit",))
SPAN_EVENT_FIELDS |= {"retry": ("wait",), "question": (), "answer": ("approved",), "compacting": (), "subplan": ("id",)}


@dataclass
class ConversationSpans:
    """The spans of one conversation: the plan's, a reviewer's or a graph node's. Several can run concurrently."""

    span: Span | None = None
    last_event_ns: int = 0
    chat_span: Span | None = None
    requested_at: float | None = None  # reset when the first text of the reply arrives
    tool_spans: dict[str, Span] = field(default_factory=dict)  # the calls of a composed tool nest in its span
    system_prompt: str = ""
    pending_messages: list[dict[str, Any]] = field(default_factory=list)  # the messages since the last model call


class SpanRecorder:
    def __init__(self, tracer: Tracer, plan_id: str, name: str, action: str) -> None:
        self._tracer, self._plan_id, self._should_capture_content = tracer, plan_id, content.is_capture_enabled()
        carrier = {key: os.environ.get(key.upper(), "") for key in ("traceparent", "tracestate")}
        caller = trace.get_current_span()
        if not caller.get_span_context().is_valid:
            caller = trace.get_current_span(TraceContextTextMapPropagator().extract(carrier))
        self._root_span = self._start_operation("invoke_agent", action, caller, {"gen_ai.agent.name": action})
        self._set_content(self._root_span, {"cleveragents.plan.name": name})  # derived from the goal, so it is content
        self._phase_span: Span | None = None
        self._phase_changed_ns = time.time_ns()
        self._conversations: dict[str, ConversationSpans] = {}
        self._check_spans: dict[tuple[str, bool], Span] = {}

    def handle_event(self, event: Event) -> None:
        conversation = self._get_conversation(event.get("aside", ""))
        default_parent = conversation.span or self._phase_span or self._root_span
        parent = next(reversed(conversation.tool_spans.values()), default_parent)
        match event["type"]:
            case "state":
                self._change_phase(event["phase"], event["state"])
            case "applied":
                self._change_phase("apply", "applied")
            case "stopped":
                self._abort_open_spans(event["code"])
            case "conversation":
                conversation.system_prompt, conversation.pending_messages = event["system"], list(event["messages"])
            case "prompt":
                conversation.pending_messages.append(event["message"])
            case "waiting":
                self._start_chat(conversation, parent, event.get("model", ""))
            case "text" if conversation.chat_span and conversation.requested_at is not None:
                latency = time.monotonic() - conversation.requested_at
                conversation.chat_span.set_attribute("gen_ai.response.time_to_first_chunk", latency)
                conversation.requested_at = None
            case "reply" | "compacted" if conversation.chat_span:
                self._end_chat(conversation.chat_span, event)
                conversation.chat_span = None
            case "tool_call":
                conversation.tool_spans[event["call_id"]] = self._start_tool(parent, event)
            case "tool_result":
                self._end_tool(conversation, event["message"])
            case "checking":
                self._check_spans[event["name"], event["on_base"]] = self._start_span("check", parent)
            case "check":
                self._end_check(parent, event)
        if (field_names := SPAN_EVENT_FIELDS.get(event["type"])) is not None:
            attributes: dict[str, Any] = {key: value for key, value in event.items() if key in field_names}
            (conversation.chat_span or parent).add_event(f"cleveragents.{event['type']}", attributes)
        conversation.last_event_ns = time.time_ns()

    def get_propagation_variables(self) -> dict[str, str]:
        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier, trace.set_span_in_context(self._phase_span or self._root_span))
        return {key.upper(): value for key, value in carrier.items()}

    def close(self, failure: BaseException | None) -> None:
        """End all spans. A `failure` that only waits for the user is not recorded as an error."""
        code = failure.code if isinstance(failure, Error) else type(failure).__name__ if failure else "unfinished"
        code = "interrupted" if isinstance(failure, SignalInterrupt) else code
        self._end_phase(code)
        if isinstance(failure, Error) and failure.exit_code == EXIT_WAITING:
            self._root_span.set_attribute("cleveragents.waiting_for", code)
            failure = None
        _end_span(self._root_span, code if failure else None)

    def _get_conversation(self, name: str) -> ConversationSpans:
        if name not in self._conversations:
            self._conversations[name] = conversation = ConversationSpans()
            if name:
                kind = name.split()[0]  # the rest can be a rule's text
                parent = self._phase_span or self._root_span
                conversation.span = self._start_operation("invoke_agent", kind, parent, {"gen_ai.agent.name": kind})
                self._set_content(conversation.span, {"gen_ai.agent.description": name})
        return self._conversations[name]

    def _change_phase(self, phase: str, state: str) -> None:
        self._root_span.set_attributes({"cleveragents.phase": phase, "cleveragents.state": state})
        if self._phase_span:
            self._end_phase("unfinished", has_failed=state == "errored")
        elif phase == "apply" and state in ("applied", "conflicted", "constrained"):
            # No event marks the start of an apply, since its record changes only when it ends.
            self._start_span("apply", self._root_span, start_time=self._phase_changed_ns).end()
        if state == "processing":
            self._phase_span = self._start_span(phase, self._root_span)
        self._phase_changed_ns = time.time_ns()

    def _end_phase(self, error_code: str, has_failed: bool = False) -> None:
        self._abort_open_spans(error_code)
        for name in [name for name in self._conversations if name]:
            if span := (conversation := self._conversations.pop(name)).span:
                span.end(conversation.last_event_ns)
        if self._phase_span:
            _end_span(self._phase_span, "errored" if has_failed else None)
            self._phase_span = None

    def _abort_open_spans(self, error_code: str) -> None:
        for conversation in self._conversations.values():
            for span in filter(None, (conversation.chat_span, *reversed(conversation.tool_spans.values()))):
                _end_span(span, error_code)
                conversation.last_event_ns = time.time_ns()
            conversation.chat_span, conversation.tool_spans = None, {}
        while self._check_spans:
            _end_span(self._check_spans.popitem()[1], error_code)

    def _start_chat(self, conversation: ConversationSpans, parent: Span, model: str) -> None:
        if conversation.chat_span:  # only a request that exceeded the context window is repeated without a reply
            _end_span(conversation.chat_span, "too_long")
        provider, _, name = model.partition("/")
        attributes = {"gen_ai.provider.name": provider, "gen_ai.request.model": name, "gen_ai.request.stream": True}
        conversation.chat_span = span = self._start_operation("chat", name, parent, attributes, kind=SpanKind.CLIENT)
        if self._should_capture_content:
            span.set_attribute("gen_ai.input.messages", content.serialize_messages(conversation.pending_messages))
            if system_prompt := conversation.system_prompt:
                span.set_attribute("gen_ai.system_instructions", content.serialize_instructions(system_prompt))
        conversation.requested_at, conversation.system_prompt, conversation.pending_messages = time.monotonic(), "", []

    def _end_chat(self, span: Span, event: Event) -> None:
        usage = event["usage"]
        span.set_attributes({f"gen_ai.usage.{key}": usage[key] for key in ("input_tokens", "output_tokens")})
        if usage["cost_usd"] is not None:
            span.set_attribute("cleveragents.cost_usd", usage["cost_usd"])
        if self._should_capture_content and (message := event.get("message")):
            calls = message.get("calls", ())
            reason = "length" if any(call.get("cut_off") for call in calls) else "tool_call" if calls else "stop"
            span.set_attribute("gen_ai.output.messages", content.serialize_messages([message], finish_reason=reason))
        span.end()

    def _start_tool(self, parent: Span, event: Event) -> Span:
        name = _sanitize_utf8(event["tool"][:64])
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.type": "function", "cleveragents.step": event["step"]}
        span = self._start_operation("execute_tool", name, parent, attributes)
        span.set_attribute("gen_ai.tool.call.id", _sanitize_utf8(event["call_id"]))
        if self._should_capture_content:
            span.set_attribute("gen_ai.tool.call.arguments", json.dumps(event["arguments"]))
        return span

    def _end_tool(self, conversation: ConversationSpans, message: dict[str, Any]) -> None:
        if span := conversation.tool_spans.pop(message["call_id"], None):
            self._set_content(span, {"gen_ai.tool.call.result": message["text"]})
            _end_span(span, "tool_error" if message["failed"] else None)
        if not conversation.tool_spans:
            conversation.pending_messages.append(message)

    def _end_check(self, parent: Span, event: Event) -> None:
        span = self._check_spans.pop((event["name"], event["on_base"]), None) or self._start_span("check", parent)
        span.set_attributes({f"cleveragents.check.{key}": bool(event[key]) for key in ("passed", "on_base")})
        self._set_content(span, {"cleveragents.check.name": event["name"]})
        span.end()

    def _start_operation(
        self, operation: str, subject: str, parent: Span, attributes: dict[str, Any], **span_options: Any
    ) -> Span:
        name = _sanitize_utf8(f"{operation} {subject}".strip())
        attributes = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self._plan_id, **attributes}
        return self._start_span(name, parent, attributes=attributes, **span_options)

    def _start_span(self, name: str, parent: Span, **span_options: Any) -> Span:
        return self._tracer.start_span(name, trace.set_span_in_context(parent), **span_options)

    def _set_content(self, span: Span, attributes: dict[str, str]) -> None:
        if self._should_capture_content:
            span.set_attributes({key: _sanitize_utf8(text) for key, text in attributes.items()})


def _end_span(span: Span, error_code: str | None) -> None:
    if error_code:
        span.set_attribute("error.type", error_code)
        span.set_status(StatusCode.ERROR)
    span.end()


def _sanitize_utf8(text: str) -> str:
    """Replace surrogates in `text`, since one invalid string fails the export of the whole batch."""
    return text.encode(errors="replace").decode()
