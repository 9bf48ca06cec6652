"""Serialize messages according to the GenAI semantic conventions. They are exported only if the user opts in."""

import json
import os
from typing import Any


def is_capture_enabled() -> bool:
    setting = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return setting.strip().lower() in ("true", "span_only", "span_and_event")


def serialize_instructions(text: str) -> str:
    return json.dumps([{"type": "text", "content": text}])


def serialize_messages(messages: list[dict[str, Any]], **extra_fields: str) -> str:
    items = [{"role": message["role"], "parts": _build_parts(message), **extra_fields} for message in messages]
    return json.dumps(items)


def _build_parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the parts of `message`, omitting images and the provider's reasoning."""
    if message["role"] == "tool":
        return [{"type": "tool_call_response", "id": message["call_id"], "response": message["text"]}]
    calls = [
        {"type": "tool_call", "id": call["id"], "name": call["name"], "arguments": _parse_arguments(call["arguments"])}
        for call in message.get("calls", ())
    ]
    return [{"type": "text", "content": message["text"]}, *calls] if message["text"] else calls


def _parse_arguments(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError, RecursionError:
        return arguments
