"""The provider that builds a request from messages and a reply from the stream, in any of the three protocols."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from cleveragents.providers.adapters.anthropic_messages import MessagesAdapter
from cleveragents.providers.adapters.base import Json, ProtocolAdapter, StreamParser, TokenUsage, is_incomplete_json
from cleveragents.providers.adapters.openai_chat import ChatAdapter
from cleveragents.providers.adapters.openai_responses import ResponsesAdapter
from cleveragents.providers.endpoint import Endpoint
from cleveragents.providers.failures import create_refusal_error
from cleveragents.providers.prices import ModelPricing, get_model_pricing
from cleveragents.providers.protocol import Message, ModelReply, ToolCall, ToolSpec
from cleveragents.providers.transport import SdkTransport

ADAPTER_CLASSES: dict[str, Any] = {"chat": ChatAdapter, "responses": ResponsesAdapter, "messages": MessagesAdapter}
BYTES_PER_TOKEN = 4  # for a server that reports no usage


class SdkProvider:
    def __init__(
        self, endpoint: Endpoint, transport: SdkTransport, max_output_tokens: int | None, temperature: float | None
    ) -> None:
        self._endpoint = endpoint
        self._transport = transport
        self._max_output_tokens = max_output_tokens
        self._sampling_options = {} if temperature is None else {"temperature": temperature}
        self._adapter: ProtocolAdapter = ADAPTER_CLASSES[endpoint.api]()
        self._history = _EncodedHistory(self._adapter)
        self._prefix = b""  # the encoded request without the conversation
        self._prefix_inputs: object = None  # the arguments that `_prefix` was built from

    @property
    def identity(self) -> str:
        return f"{self._endpoint.qualified_name} {self._endpoint.api} {self._endpoint.redacted_url}"

    @property
    def context_window(self) -> int | None:
        return self._pricing.context_window

    @cached_property
    def _pricing(self) -> ModelPricing:
        return get_model_pricing(self._endpoint)

    def generate_reply(
        self,
        system: str,
        tools: Sequence[ToolSpec],
        messages: Sequence[Message],
        *,
        on_text: Callable[[str], None],
        on_retry: Callable[[str, float], None],
    ) -> ModelReply:
        body = self._build_body(system, tools, list(messages))
        create_parser = partial(self._adapter.parser_class, on_text)
        stream = self._transport.stream_reply(self._adapter.path, body, create_parser, on_retry)
        if stream.refusal is not None:
            raise create_refusal_error(stream.refusal or "no reason given", self._endpoint)
        calls = self._normalize_calls(stream)
        native = self._adapter.format_reply(stream.items, calls)
        message = Message(role="assistant", text=stream.text, calls=calls, native=native)
        usage = stream.usage
        if not usage.input_tokens:
            usage = TokenUsage(len(body) // BYTES_PER_TOKEN, len(_encode_json(native)) // BYTES_PER_TOKEN)
        return ModelReply(message, usage.input_tokens, usage.output_tokens, self._pricing.calculate_cost(usage))

    def _build_body(self, system: str, tools: Sequence[ToolSpec], messages: list[Message]) -> bytes:
        """Return the request body. `messages` come last, so each request starts with the bytes of the previous one."""
        if not self._history.is_prefix_of(messages):
            self._history = _EncodedHistory(self._adapter)
        self._history.encode_messages(messages)
        model, inputs = self._endpoint.model, (system, list(tools), self._max_output_tokens)
        if inputs != self._prefix_inputs:
            fields = self._adapter.build_fields(model, *inputs)
            self._prefix = _encode_json({"model": model, "stream": True, **self._sampling_options, **fields})
            self._prefix_inputs = inputs
        # The last field is the message list. Reopen it and append the history.
        comma = b"" if self._prefix.endswith(b"[]}") else b","
        return b"".join([self._prefix.removesuffix(b"]}"), comma, b",".join(self._history.encoded_items), b"]}"])

    def _normalize_calls(self, parser: StreamParser) -> list[ToolCall]:
        calls = parser.get_calls()
        for call in calls:
            if not call["id"] or call["id"] in self._history.call_ids:
                call["id"] = f"call_{os.urandom(12).hex()}"
            self._history.call_ids.add(call["id"])
            # At the token limit some servers close the JSON, so the last call can be valid JSON but truncated.
            if is_incomplete_json(call["arguments"]) or (parser.is_truncated and call is calls[-1]):
                call["cut_off"] = True
            elif not call["arguments"].strip():
                call["arguments"] = "{}"
        return calls


class _EncodedHistory:
    """The conversation in wire format. Each turn encodes only its new messages."""

    def __init__(self, adapter: ProtocolAdapter) -> None:
        self._adapter = adapter
        self._messages: list[Message] = []
        self.encoded_items: list[bytes] = []
        self.call_ids: set[str] = set()

    def is_prefix_of(self, messages: list[Message]) -> bool:
        """Return whether `messages` extends the history. An unanswered prompt that grew must be re-encoded whole."""
        count = len(self._messages)
        if 0 < count < len(messages) and "assistant" not in (messages[count - 1]["role"], messages[count]["role"]):
            return False
        return messages[:count] == self._messages

    def encode_messages(self, messages: list[Message]) -> None:
        items: list[Json] = []
        for is_reply, group in groupby(messages[len(self._messages) :], lambda item: item["role"] == "assistant"):
            if is_reply:
                items += [item for message in group for item in self._format_reply(message)]
            else:
                prompts = list(group)
                results = [message for message in prompts if message["role"] == "tool"]
                items += self._adapter.format_prompt(results, [item for item in prompts if item["role"] == "user"])
        self.encoded_items += [_encode_json(item) for item in items]
        self._messages = messages

    def _format_reply(self, message: Message) -> list[Json]:
        calls = message.get("calls", [])
        self.call_ids.update(call["id"] for call in calls)
        native: list[Json] | None = message.get("native")
        return native or self._adapter.format_reply(self._adapter.build_reply_items(message["text"], len(calls)), calls)


def _encode_json(value: object) -> bytes:
    # A file name that is not UTF-8 contains lone surrogates, which the servers reject even when escaped.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
