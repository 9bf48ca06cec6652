"""A protocol-independent view of a model request."""

import json
from functools import cached_property


class Request:
    def __init__(self, protocol, path, headers, raw, received_at, port):
        self.protocol = protocol
        self.path = path
        self.headers = headers  # Header names are case-insensitive.
        self.raw = raw
        self.received_at = received_at  # From time.monotonic(), like `responded_at`.
        self.responded_at = None
        self.port = port  # The client's port, which identifies the connection.

    @cached_property
    def body(self):
        return json.loads(self.raw)

    @property
    def token_count(self):
        return len(self.raw) // 4

    @property
    def entries(self):
        """The conversation in the protocol's wire format."""
        return self.body["input" if self.protocol == "responses" else "messages"]

    @cached_property
    def system(self):
        if self.protocol == "chat":
            return "\n".join(_extract_text(e["content"]) for e in self.entries if e["role"] in ("system", "developer"))
        return _extract_text(self.body.get("instructions" if self.protocol == "responses" else "system"))

    @cached_property
    def tools(self):
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", [])]

    @cached_property
    def messages(self):
        """Dicts of role (user, assistant or tool), text, calls (id, name, arguments), images, and a tool's call_id."""
        return {"chat": _parse_chat, "responses": _parse_responses, "anthropic": _parse_anthropic}[self.protocol](
            self.entries
        )

    @property
    def latest_input(self):
        """The text of all messages after the last assistant message."""
        last_assistant_index = max(
            (i for i, message in enumerate(self.messages) if message["role"] == "assistant"), default=-1
        )
        return "\n".join(message["text"] for message in self.messages[last_assistant_index + 1 :])

    @property
    def text(self):
        return "\n".join([self.system, *(message["text"] for message in self.messages)])


def list_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _extract_text(content):
    return "\n\n".join(block["text"] for block in list_blocks(content) if "text" in block)


def _parse_image(block):
    if block["type"] == "image":
        return {"media_type": block["source"]["media_type"], "data": block["source"]["data"]}
    url = block["image_url"]["url"] if block["type"] == "image_url" else block["image_url"]
    media_type, data = url.removeprefix("data:").split(";base64,")
    return {"media_type": media_type, "data": data}


def _build_message(role, content, calls=(), **extra_fields):
    images = [_parse_image(block) for block in list_blocks(content) if "image" in block["type"]]
    return {"role": role, "text": _extract_text(content), "calls": list(calls), "images": images, **extra_fields}


def _parse_call(call_id, function):
    return {"id": call_id, "name": function["name"], "arguments": json.loads(function["arguments"])}


def _parse_chat(entries):
    return [
        _build_message("tool", entry["content"], call_id=entry["tool_call_id"])
        if entry["role"] == "tool"
        else _build_message(
            entry["role"],
            entry.get("content"),
            [_parse_call(c["id"], c["function"]) for c in entry.get("tool_calls", [])],
        )
        for entry in entries
        if entry["role"] not in ("system", "developer")
    ]


def _parse_responses(entries):
    messages = []
    for entry in entries:
        kind = entry.get("type", "message")
        if kind == "message":
            messages.append(_build_message(entry["role"], entry["content"]))
        elif kind == "function_call_output":
            messages.append(_build_message("tool", entry["output"], call_id=entry["call_id"]))
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(_build_message("assistant", None))
            messages[-1]["calls"].append(_parse_call(entry["call_id"], entry))
    return messages


def _parse_anthropic(entries):
    messages = []
    for entry in entries:
        content = list_blocks(entry["content"])
        results = [block for block in content if block["type"] == "tool_result"]
        messages += [_build_message("tool", block.get("content"), call_id=block["tool_use_id"]) for block in results]
        calls = [
            {"id": b["id"], "name": b["name"], "arguments": b["input"]} for b in content if b["type"] == "tool_use"
        ]
        if len(results) < len(content):
            messages.append(_build_message(entry["role"], content, calls))
    return messages
