"""The adapter for OpenAI's Chat Completions API, which most other servers also implement, with variations."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from cleveragents.providers.adapters import base
from cleveragents.providers.adapters.base import EMPTY_PLACEHOLDER, Json, StreamParser
from cleveragents.providers.failures import RequestFailure
from cleveragents.providers.protocol import Image, Message, ToolCall, ToolSpec

# Each chunk repeats these fields in full. Other string fields are concatenated.
REPEATED_FIELDS = {"role", "id", "type", "name", "format", "channel"}


def _format_image(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": base.format_data_url(image)}}


class _ChatParser(StreamParser):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        super().__init__(on_text)
        self._calls: list[Json] = []
        self._calls_by_index: dict[int | None, Json] = {}
        self._message: Json = {"content": "", "tool_calls": self._calls}
        self.items.append(self._message)

    def handle_event(self, event: Json) -> None:
        if event.get("type") == "done":
            self.is_finished = True
        if event.get("usage"):
            self.usage = base.parse_openai_usage(event["usage"], "prompt_tokens", "completion_tokens")
        for choice in event.get("choices") or []:
            self._apply_delta(choice.get("delta") or {})
            if reason := choice.get("finish_reason"):
                if reason == "error":
                    raise RequestFailure.from_response(choice)
                self.is_finished = True
                self.is_truncated = reason == "length"
                if reason == "content_filter":
                    self.refusal = self.refusal or "a content filter stopped the reply"

    def _apply_delta(self, delta: Json) -> None:
        content = delta.pop("content", None)
        self.append_text("".join(part.get("text", "") for part in content) if isinstance(content, list) else content)
        self._message["content"] = self.text
        if refusal := delta.pop("refusal", None):
            self.refusal = (self.refusal or "") + refusal
        for call_delta in delta.pop("tool_calls", None) or []:
            self._apply_call_delta(call_delta)
        _merge_delta(self._message, delta)

    def _apply_call_delta(self, delta: Json) -> None:
        index = delta.pop("index", None)
        function = delta["function"] = delta.get("function") or {}
        if not isinstance(function.get("arguments"), str | None):
            function["arguments"] = json.dumps(function["arguments"])
        if index not in self._calls_by_index or _is_new_call(self._calls_by_index[index], delta):
            self._calls_by_index[index] = {"id": "", "function": {"name": "", "arguments": ""}}
            self._calls.append(self._calls_by_index[index])
        _merge_delta(self._calls_by_index[index], delta)

    def get_calls(self) -> list[ToolCall]:
        functions = ((call["id"], call["function"]) for call in self._calls)
        return [ToolCall(id=call_id, name=item["name"], arguments=item["arguments"]) for call_id, item in functions]


def _is_new_call(call: Json, delta: Json) -> bool:
    """Return whether `delta` starts a call. Servers may use one index for all, or repeat id and name in each chunk."""
    old, new = call["function"], delta["function"]
    if not (old["name"] and new.get("name")):
        return False
    if new["name"] != old["name"] or (delta.get("id") and call["id"] and delta["id"] != call["id"]):
        return True
    is_complete = old["arguments"].strip() and not base.is_incomplete_json(old["arguments"])
    return bool(is_complete and (not delta.get("id") or (new.get("arguments") or "").strip()))


def _merge_delta(target: Json, delta: Json) -> None:
    """Merge `delta` into `target`. This also preserves unknown fields, such as reasoning."""
    for name, value in delta.items():
        if value is None:
            continue
        existing = target.get(name)
        if name in REPEATED_FIELDS:
            target[name] = existing or value
        elif isinstance(value, str) and isinstance(existing, str):
            target[name] = existing + value
        elif isinstance(value, dict) and isinstance(existing, dict):
            _merge_delta(existing, value)
        elif isinstance(value, list) and isinstance(existing, list):
            for entry in value:
                if existing and _is_continuation(existing[-1], entry):
                    _merge_delta(existing[-1], entry)
                else:
                    existing.append(entry)
        else:
            target[name] = value


def _is_continuation(previous: Any, entry: Any) -> bool:
    if not (isinstance(previous, dict) and isinstance(entry, dict) and "index" in entry):
        return False
    return all(entry.get(key) in (None, previous.get(key)) for key in ("index", "type", "id"))


class ChatAdapter:
    path = "/chat/completions"
    parser_class = _ChatParser

    def build_fields(self, model: str, system: str, tools: Sequence[ToolSpec], max_output_tokens: int | None) -> Json:
        fields: Json = {"stream_options": {"include_usage": True}}
        if max_output_tokens:
            fields["max_completion_tokens"] = max_output_tokens
        if tools:
            fields["tools"] = [{"type": "function", "function": tool} for tool in tools]
        return fields | {"messages": [{"role": "system", "content": system}] if system.strip() else []}

    def format_prompt(self, tool_results: list[Message], user_messages: list[Message]) -> list[Json]:
        items: list[Json] = []
        attachments = []  # tool messages accept only text and must be consecutive, so their images follow them
        for result in tool_results:
            call_id = result["call_id"]
            items.append({"role": "tool", "tool_call_id": call_id, "content": result["text"] or EMPTY_PLACEHOLDER})
            if images := result.get("images"):
                attachments.append(Message(role="user", text=f"The result of call {call_id} includes:", images=images))
        if messages := attachments + user_messages:
            parts = base.build_content(messages, lambda text: {"type": "text", "text": text}, _format_image)
            # Send one message, as a plain string if possible: many chat templates accept nothing else.
            is_text = all(part["type"] == "text" for part in parts)
            items.append({"role": "user", "content": "\n\n".join(part["text"] for part in parts) if is_text else parts})
        return items

    def build_reply_items(self, text: str, call_count: int) -> list[Json]:
        return [{"content": text, "tool_calls": [{"function": {}}] * call_count}]

    def format_reply(self, items: list[Json], calls: list[ToolCall]) -> list[Json]:
        message = {**items[0], "role": "assistant"}
        tool_calls = []
        for item, call in zip(message.pop("tool_calls"), calls, strict=True):
            function = {"name": base.sanitize_tool_name(call), "arguments": base.sanitize_arguments(call)}
            tool_calls.append(item | {"id": call["id"], "type": "function", "function": item["function"] | function})
        if not message["content"].strip():
            message["content"] = None if calls else EMPTY_PLACEHOLDER
        return [message | {"tool_calls": tool_calls} if tool_calls else message]
