"""The request validation of the real services. Where services of one protocol differ, the strictest rule applies."""

import base64
import hashlib
import json
import re
from functools import cache

from jsonschema import Draft202012Validator, SchemaError

from .requests import list_blocks

NAME_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,64}")
COMMON_PARAMETERS = "model stream tools tool_choice temperature top_p metadata service_tier"
OPENAI_PARAMETERS = (
    f"{COMMON_PARAMETERS} store stream_options parallel_tool_calls prompt_cache_key prompt_cache_options"
)
PARAMETERS = {
    "chat": f"{OPENAI_PARAMETERS} messages max_tokens max_completion_tokens reasoning_effort response_format seed stop",
    "responses": f"{OPENAI_PARAMETERS} input instructions include max_output_tokens reasoning text truncation",
    "anthropic": f"{COMMON_PARAMETERS} messages system max_tokens cache_control thinking output_config stop_sequences",
}
PART_TYPES = {
    "chat": {"text", "image_url"},
    "responses": {"input_text", "input_image"},
    "anthropic": {"text", "image", "tool_result"},
}


class RequestRejectedError(Exception):
    pass


def require_condition(condition, message):
    if not condition:
        raise RequestRejectedError(message)


def validate_request(request, reasoned_call_ids):
    """Raise `RequestRejectedError` if `request` is invalid. Calls in `reasoned_call_ids` require their reasoning."""
    try:
        body = request.body
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
        unknown = set(body) - set(PARAMETERS[request.protocol].split())
        require_condition(not unknown, f"Unknown parameters: {sorted(unknown)}")
        require_condition(body["model"] and body["stream"] is True, "A model and stream=true are required")
        _check_tools(request)
        _check_conversation(request)
        {"chat": _check_chat, "responses": _check_responses, "anthropic": _check_anthropic}[request.protocol](request)
        _check_reasoning(request, reasoned_call_ids)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RequestRejectedError(f"Malformed request: {error!r}") from error


def _check_tools(request):
    require_condition(request.body.get("tools") != [], "tools: an empty array is not allowed")
    require_condition(len(set(request.tools)) == len(request.tools), "Tool names must be unique")
    for tool in request.body.get("tools", []):
        require_condition(request.protocol == "anthropic" or tool["type"] == "function", "Unknown tool type")
        spec = tool["function"] if request.protocol == "chat" else tool
        schema_field = "input_schema" if request.protocol == "anthropic" else "parameters"
        require_condition(
            set(spec) <= {"type", "name", "description", "strict", "cache_control", schema_field}, "Unknown field"
        )
        require_condition(NAME_PATTERN.fullmatch(spec["name"]), f"Invalid tool name {spec['name']!r}")
        schema_error = _find_schema_error(json.dumps(spec[schema_field]))
        require_condition(not schema_error, f"Invalid schema for {spec['name']}: {schema_error}")


@cache
def _find_schema_error(text):
    schema = json.loads(text)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        return error.message
    if schema.get("type") != "object" or {"oneOf", "anyOf", "allOf", "enum", "not"} & set(schema):
        return "the top level must be a plain object"
    for node in _iter_objects(schema):
        if node.get("type") == "array" and "items" not in node:
            return "array schema missing items"
        if isinstance(node.get("$ref"), str) and node["$ref"].rpartition("/")[2] not in schema.get("$defs", {}):
            return f"unresolved reference {node['$ref']}"
    return None


def _iter_objects(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_objects(item)


def _check_conversation(request):
    messages = request.messages
    require_condition(messages and messages[0]["role"] == "user", "The conversation must start with a user message")
    require_condition(messages[-1]["role"] != "assistant", "The conversation must not end with an assistant message")
    seen_call_ids, pending_call_ids = set(), set()
    for message in messages:
        require_condition(message["role"] in ("user", "assistant", "tool"), f"Unknown role {message['role']}")
        if message["role"] == "tool":
            require_condition(
                message["call_id"] in pending_call_ids, f"No tool call found for the result {message['call_id']!r}"
            )
            pending_call_ids.remove(message["call_id"])
        else:
            require_condition(not pending_call_ids, f"No result found for the tool calls {sorted(pending_call_ids)}")
            content = message["text"].strip() or message["calls"] or message["images"]
            require_condition(content or request.protocol == "responses", "A message has no content")
        for call in message["calls"]:
            require_condition(
                call["id"] and call["id"] not in seen_call_ids, f"Tool call ids must be unique: {call['id']!r}"
            )
            require_condition(NAME_PATTERN.fullmatch(call["name"]), f"Invalid name in a tool call: {call['name']!r}")
            require_condition(isinstance(call["arguments"], dict), "A tool call's arguments must be an object")
            seen_call_ids.add(call["id"])
            pending_call_ids.add(call["id"])
        for image in message["images"]:
            require_condition(re.fullmatch("image/(png|jpeg|gif|webp)", image["media_type"]), "Unsupported image type")
            require_condition(base64.b64decode(image["data"], validate=True), "An image is empty")
    require_condition(not pending_call_ids, f"No result found for the tool calls {sorted(pending_call_ids)}")


def _check_parts(request, content):
    if not isinstance(content, str):
        kinds = {part["type"] for part in content}
        require_condition(kinds and kinds <= PART_TYPES[request.protocol], f"Invalid content types {sorted(kinds)}")


def _check_chat(request):
    roles = [entry["role"] for entry in request.entries]
    require_condition("system" not in roles[1:], "The system message must come first")
    require_condition("user user" not in " ".join(roles), "Conversation roles must alternate")
    for entry in request.entries:
        require_condition(entry.get("tool_calls") != [], "tool_calls: an empty array is not allowed")
        require_condition(all(call["type"] == "function" for call in entry.get("tool_calls", [])), "Unknown call type")
        if entry["role"] == "tool":
            require_condition(
                {part["type"] for part in list_blocks(entry["content"])} == {"text"}, "A tool message holds only text"
            )
        elif entry["role"] == "user":
            _check_parts(request, entry["content"])


def _check_responses(request):
    for entry, next_entry in zip(request.entries, [*request.entries[1:], {}], strict=True):
        if entry.get("role") == "user" or entry.get("type") == "function_call_output":
            _check_parts(request, entry.get("content", entry.get("output")))
        if entry.get("type") == "reasoning":
            require_condition(entry.get("encrypted_content"), f"Item {entry['id']} not found: store is false")
            require_condition(
                next_entry.get("id") and next_entry.get("type") in ("reasoning", "message", "function_call"),
                f"Item {entry['id']} of type 'reasoning' was provided without its required following item",
            )


def _check_anthropic(request):
    require_condition(request.headers["anthropic-version"], "anthropic-version: header is required")
    require_condition(request.body["max_tokens"] > 0, "max_tokens must be positive")
    content = [block for entry in request.entries for block in list_blocks(entry["content"])]
    content += [
        inner for block in content if block["type"] == "tool_result" for inner in list_blocks(block.get("content"))
    ]
    content += list_blocks(request.body.get("system"))
    cache_marker_count = sum(
        "cache_control" in part for part in [request.body, *request.body.get("tools", []), *content]
    )
    require_condition(
        cache_marker_count <= 4,
        f"A maximum of 4 blocks with cache_control may be provided. Found {cache_marker_count}.",
    )
    for block in content:
        require_condition(
            block["type"] != "text" or block["text"].strip(), "Text blocks must contain non-whitespace text"
        )
        require_condition(block["type"] != "tool_use" or NAME_PATTERN.fullmatch(block["id"]), "Invalid tool_use id")
    for entry in request.entries:
        require_condition(entry["content"], "All messages must have non-empty content")
        kinds = [block["type"] for block in list_blocks(entry["content"])]
        require_condition("thinking" not in kinds[-1], "The final block in a message cannot be `thinking`")
        require_condition(
            kinds == sorted(kinds, key=lambda kind: kind != "tool_result"), "tool_result blocks must come first"
        )
        if entry["role"] == "user":
            _check_parts(request, entry["content"])


def iter_prefix_digests(request):
    """Yield the digest of the request prefix before each entry, then the digest of the whole request."""
    body = request.body
    digest = hashlib.sha256(_encode_canonical([body["model"], request.system, body.get("tools")]))
    for entry in request.entries:
        yield digest.hexdigest()
        digest.update(_encode_canonical(entry))
    yield digest.hexdigest()


def _encode_canonical(value):
    # `cache_control` markers are not model input, so they must not affect the digest.
    text = json.dumps(value, sort_keys=True)
    return re.sub(r'"cache_control": \{[^{}]*\}, |, "cache_control": \{[^{}]*\}', "", text).encode()


def sign_reasoning(prefix, reasoning):
    return hashlib.sha256(f"{prefix} {reasoning}".encode()).hexdigest()


def _check_reasoning(request, reasoned_call_ids):
    has_reasoning = False
    for entry, prefix in zip(request.entries, iter_prefix_digests(request), strict=False):
        if request.protocol == "responses":
            signed_reasoning = [(entry["id"], entry["encrypted_content"])] if entry.get("type") == "reasoning" else []
            has_reasoning = bool(signed_reasoning) or (
                has_reasoning and entry.get("role") != "user" and "output" not in entry
            )
            # Only a call that carries its item id requires its reasoning item.
            reasoning_call_ids = [entry["call_id"]] if entry.get("type") == "function_call" and "id" in entry else []
            require_condition(
                has_reasoning or not reasoned_call_ids.intersection(reasoning_call_ids),
                "A call came without its reasoning item",
            )
        elif request.protocol == "anthropic":
            signed_reasoning = [
                (b["thinking"], b["signature"]) for b in list_blocks(entry["content"]) if b["type"] == "thinking"
            ]
        else:
            signed_reasoning = [(detail["text"], detail["signature"]) for detail in entry.get("reasoning_details", [])]
        for reasoning, signature in signed_reasoning:
            require_condition(
                signature == sign_reasoning(prefix, reasoning),
                "Invalid signature: reasoning, or what preceded it, has changed",
            )
