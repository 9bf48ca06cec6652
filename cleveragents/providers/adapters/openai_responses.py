"""The adapter for OpenAI's Responses API. The server stores nothing, so requests include the encrypted reasoning."""

import hashlib
from collections.abc import Callable, Sequence

from cleveragents.providers.adapters import base
from cleveragents.providers.adapters.base import EMPTY_PLACEHOLDER, Json, StreamParser
from cleveragents.providers.failures import RequestFailure
from cleveragents.providers.protocol import Image, Message, ToolCall, ToolSpec


def _format_content(messages: list[Message]) -> list[Json]:
    def format_image(image: Image) -> Json:
        return {"type": "input_image", "image_url": base.format_data_url(image), "detail": "auto"}

    return base.build_content(messages, lambda text: {"type": "input_text", "text": text}, format_image)


class _ResponsesParser(StreamParser):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        super().__init__(on_text)
        self._completed_items: list[Json] = []
        self._current_item: Json | None = None

    def handle_event(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self.append_text(event["delta"])
            case "response.output_item.added":
                self._current_item = event["item"]
            case "response.function_call_arguments.delta" if self._current_item:
                self._current_item["arguments"] = self._current_item.get("arguments", "") + event["delta"]
            case "response.output_item.done":
                self._completed_items.append(event["item"])
                self._current_item = None
            case "response.completed" | "response.incomplete":
                self._finish_response(event["response"])
            case "response.failed":
                raise RequestFailure.from_response(event["response"].get("error"))

    def _finish_response(self, response: Json) -> None:
        # An item's "done" event has its final form. Some servers send only those events, and some only the summary.
        summary_items = (response.get("output") or [])[len(self._completed_items) :]
        self.items = self._completed_items + summary_items
        if self._current_item and self._current_item["type"] == "function_call" and not summary_items:
            self.items.append(self._current_item | {"status": "incomplete"})
        content = [part for item in self.items if item["type"] == "message" for part in item.get("content") or []]
        text = "".join(part.get("text", "") for part in content)
        if text.startswith(self.text):
            self.append_text(text[len(self.text) :])
        self.refusal = next((part["refusal"] for part in content if part.get("type") == "refusal"), None)
        reason = (response.get("incomplete_details") or {}).get("reason")
        if reason == "content_filter":
            self.refusal = self.refusal or "a content filter stopped the reply"
        self.is_truncated = bool(reason) or any(item.get("status") == "incomplete" for item in self.items)
        self.usage = base.parse_openai_usage(response.get("usage") or {}, "input_tokens", "output_tokens")
        self.is_finished = True

    def get_calls(self) -> list[ToolCall]:
        return [
            ToolCall(id=item.get("call_id") or "", name=item.get("name") or "", arguments=item.get("arguments") or "")
            for item in self.items
            if item["type"] == "function_call"
        ]


class ResponsesAdapter:
    path = "/responses"
    parser_class = _ResponsesParser

    def build_fields(self, model: str, system: str, tools: Sequence[ToolSpec], max_output_tokens: int | None) -> Json:
        # Requests with the same key go to the same cache.
        cache_key = hashlib.sha256(system.encode(errors="replace")).hexdigest()[:32]
        fields: Json = {"store": False, "prompt_cache_key": cache_key}
        if not model.startswith(("gpt-3", "gpt-4")):  # these models have no reasoning, and may reject the option
            fields["include"] = ["reasoning.encrypted_content"]
        if max_output_tokens:
            fields["max_output_tokens"] = max_output_tokens
        if system.strip():
            fields["instructions"] = system
        if tools:
            # Strict mode, the default here, would make every optional argument a required one.
            fields["tools"] = [{"type": "function", **tool, "strict": False} for tool in tools]
        return fields | {"input": []}

    def format_prompt(self, tool_results: list[Message], user_messages: list[Message]) -> list[Json]:
        items: list[Json] = []
        for result in tool_results:
            output = _format_content([result]) if result.get("images") else result["text"] or EMPTY_PLACEHOLDER
            items.append({"type": "function_call_output", "call_id": result["call_id"], "output": output})
        if user_messages:
            items.append({"type": "message", "role": "user", "content": _format_content(user_messages)})
        return items

    def build_reply_items(self, text: str, call_count: int) -> list[Json]:
        messages: list[Json] = [{"type": "message", "role": "assistant", "content": text}] if text.strip() else []
        return messages + [{"type": "function_call"}] * call_count

    def format_reply(self, items: list[Json], calls: list[ToolCall]) -> list[Json]:
        reply, remaining_calls = [], iter(calls)
        for item in items:
            if item["type"] == "function_call":
                call = next(remaining_calls)
                name, arguments = base.sanitize_tool_name(call), base.sanitize_arguments(call)
                item = item | {"call_id": call["id"], "name": name, "arguments": arguments}
            # The server would look up an empty reasoning item by id, which fails because nothing is stored.
            if item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content"):
                reply.append(item)
        while reply and reply[-1]["type"] == "reasoning":  # the server rejects reasoning that no item follows
            reply.pop()
        return reply or self.build_reply_items(EMPTY_PLACEHOLDER, 0)
