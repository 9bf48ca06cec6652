"""The interface of a protocol adapter, and the helpers that all three adapters share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from cleveragents.providers.protocol import Image, Message, ToolCall, ToolSpec

Json = dict[str, Any]

EMPTY_PLACEHOLDER = "(empty)"  # replaces blank content, which servers reject
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*+(")?', re.DOTALL)


class TokenUsage(NamedTuple):
    input_tokens: int = 0  # the whole prompt, including cache reads and writes
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


class StreamParser(ABC):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self.text = ""
        self.items: list[Json] = []  # the reply in the protocol's native format
        self.usage = TokenUsage()
        self.is_finished = False
        self.is_truncated = False  # the reply ended at a limit
        self.refusal: str | None = None

    def append_text(self, text: str | None) -> None:
        if text:
            self.text += text
            self._on_text(text)

    @abstractmethod
    def handle_event(self, event: Json) -> None:
        """Apply `event` to the reply. Ignore events of an unknown type."""

    @abstractmethod
    def get_calls(self) -> list[ToolCall]:
        """Return the tool calls as the server sent them: an id may be empty or a duplicate."""


class ProtocolAdapter(Protocol):
    path: str
    parser_class: type[StreamParser]

    def build_fields(self, model: str, system: str, tools: Sequence[ToolSpec], max_output_tokens: int | None) -> Json:
        """Return the request fields. The last is the message list, with any items that precede the conversation."""

    def format_prompt(self, tool_results: list[Message], user_messages: list[Message]) -> list[Json]:
        """Return the request items for the `tool_results` and `user_messages` between two replies."""

    def build_reply_items(self, text: str, call_count: int) -> list[Json]:
        """Return the `items` that a parser would produce for a reply with `text` and `call_count` blank calls."""

    def format_reply(self, items: list[Json], calls: list[ToolCall]) -> list[Json]:
        """Return `items` with `calls` filled in, in order, in a form that the server accepts as history."""


def build_content(
    messages: Sequence[Message], format_text: Callable[[str], Json], format_image: Callable[[Image], Json]
) -> list[Json]:
    """Return the text and images of `messages` as one content list, which is never empty and has no blank text."""
    content: list[Json] = []
    for message in messages:
        if message["text"].strip():
            content.append(format_text(message["text"]))
        content += map(format_image, message.get("images", []))
    return content or [format_text(EMPTY_PLACEHOLDER)]


def format_data_url(image: Image) -> str:
    return f"data:{image['media_type']};base64,{image['data']}"


def parse_openai_usage(usage: Json, input_key: str, output_key: str) -> TokenUsage:
    """Parse `usage` from either OpenAI protocol. They differ only in `input_key` and `output_key`."""
    details = usage.get(f"{input_key}_details") or {}
    cache_counts = details.get("cached_tokens") or 0, details.get("cache_write_tokens") or 0
    return TokenUsage(usage.get(input_key) or 0, usage.get(output_key) or 0, *cache_counts)


def is_incomplete_json(arguments: str) -> bool:
    """Return whether the JSON text `arguments` ends inside a string, an object or an array."""
    unquoted = _JSON_STRING.sub(lambda match: "" if match[1] else '"', arguments)
    return '"' in unquoted or unquoted.count("{") + unquoted.count("[") > unquoted.count("}") + unquoted.count("]")


def sanitize_arguments(call: ToolCall) -> str:
    """Return the arguments of `call` if they are a JSON object, else "{}". Servers reject others in a history."""
    try:
        parsed = json.loads(call["arguments"])
        json.dumps(parsed, allow_nan=False)
    except ValueError, RecursionError:
        return "{}"
    return call["arguments"] if isinstance(parsed, dict) else "{}"


def sanitize_tool_name(call: ToolCall) -> str:
    """Return the name of `call` as a valid tool name. A model can generate an invalid one."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", call["name"])[:64] or "unnamed"
