"""The adapter for Anthropic's Messages API."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence

from cleveragents.providers.adapters import base
from cleveragents.providers.adapters.base import EMPTY_PLACEHOLDER, Json, StreamParser, TokenUsage
from cleveragents.providers.protocol import Image, Message, ToolCall, ToolSpec

MAX_OUTPUT_TOKENS = 32_000  # the field is required, and every current model allows this much
CACHE_CONTROL = {"type": "ephemeral"}


def _format_text(text: str) -> Json:
    return {"type": "text", "text": text}


def _format_image(image: Image) -> Json:
    return {"type": "image", "source": {"type": "base64", **image}}


def _sanitize_call_id(call_id: str) -> str:
    """Return `call_id`, or its hash if it has characters that Anthropic rejects, as another provider's id may."""
    return call_id if re.fullmatch(r"[a-zA-Z0-9_-]+", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:24]


class _MessagesParser(StreamParser):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        super().__init__(on_text)
        self._blocks: dict[int, Json] = {}
        self._arguments: dict[int, str] = {}
        self._token_counts: Json = {}

    def handle_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._update_usage(event["message"].get("usage"))
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                self.items.append(block)
                self.append_text(block.get("text"))
            case "content_block_delta":
                self._apply_delta(event["index"], event["delta"])
            case "message_delta":
                self._update_usage(event.get("usage"))
                self._handle_stop(event["delta"])
            case "message_stop":
                self.is_finished = True

    def _apply_delta(self, index: int, delta: Json) -> None:
        block = self._blocks[index]
        self._arguments[index] = self._arguments.get(index, "") + delta.get("partial_json", "")
        self.append_text(delta.get("text"))
        for field in ("text", "thinking", "signature"):
            if field in delta:
                block[field] = (block.get(field) or "") + delta[field]

    def _handle_stop(self, delta: Json) -> None:
        reason = delta.get("stop_reason")
        self.is_truncated = reason in ("max_tokens", "model_context_window_exceeded", "schema_enforcement_failed")
        if self.is_truncated:  # a truncated thinking block has no signature, so the server would reject it
            self.items = [block for block in self.items if block["type"] != "thinking" or block.get("signature")]
        if reason == "refusal":
            details = delta.get("stop_details") or {}
            self.refusal = details.get("explanation") or details.get("category") or ""

    def _update_usage(self, usage: Json | None) -> None:
        self._token_counts |= {name: count for name, count in (usage or {}).items() if count}
        names = "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
        uncached, output, cache_read, cache_write = (self._token_counts.get(name, 0) for name in names)
        self.usage = TokenUsage(uncached + cache_read + cache_write, output, cache_read, cache_write)

    def get_calls(self) -> list[ToolCall]:
        calls = []
        for index, block in self._blocks.items():
            if block["type"] == "tool_use":
                arguments = self._arguments.get(index) or json.dumps(block.get("input") or {})
                calls.append(ToolCall(id=block.get("id") or "", name=block.get("name") or "", arguments=arguments))
        return calls


class MessagesAdapter:
    path = "/v1/messages"
    parser_class = _MessagesParser

    def build_fields(self, model: str, system: str, tools: Sequence[ToolSpec], max_output_tokens: int | None) -> Json:
        # A top-level cache breakpoint moves to the end of the conversation without changing any message.
        fields: Json = {"max_tokens": max_output_tokens or MAX_OUTPUT_TOKENS, "cache_control": CACHE_CONTROL}
        for tool in tools:
            spec = {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            fields.setdefault("tools", []).append(spec)
        if system.strip():
            fields["system"] = [_format_text(system) | {"cache_control": CACHE_CONTROL}]  # stays valid after compaction
        return fields | {"messages": []}

    def format_prompt(self, tool_results: list[Message], user_messages: list[Message]) -> list[Json]:
        content: list[Json] = []
        for result in tool_results:
            block: Json = {"type": "tool_result", "tool_use_id": _sanitize_call_id(result["call_id"])}
            block["content"] = base.build_content([result], _format_text, _format_image)
            if result.get("failed"):
                block["is_error"] = True
            content.append(block)
        if user_messages:
            content += base.build_content(user_messages, _format_text, _format_image)
        return [{"role": "user", "content": content}]

    def build_reply_items(self, text: str, call_count: int) -> list[Json]:
        return [_format_text(text), *[{"type": "tool_use"}] * call_count]

    def format_reply(self, items: list[Json], calls: list[ToolCall]) -> list[Json]:
        content, remaining_calls = [], iter(calls)
        for block in items:
            if block["type"] == "tool_use":
                call = next(remaining_calls)
                name, arguments = base.sanitize_tool_name(call), json.loads(base.sanitize_arguments(call))
                block = block | {"id": _sanitize_call_id(call["id"]), "name": name, "input": arguments}
            if block["type"] != "text" or block["text"].strip():
                content.append(block)
        if not content or content[-1]["type"] in ("thinking", "redacted_thinking"):  # neither may end a message
            content.append(_format_text(EMPTY_PLACEHOLDER))
        return [{"role": "assistant", "content": content}]
