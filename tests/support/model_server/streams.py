"""Encode replies and errors in the wire format of each protocol."""

from collections.abc import Callable
from dataclasses import dataclass

from .turns import HttpError, Reply


@dataclass
class StreamContext:
    reply: Reply
    number: int
    model: str
    ids: list  # The tool call ids.
    usage: tuple  # Token counts: total input, output, cache read, cache write.
    sign: Callable | None  # None for a reply with no reasoning
    split: Callable  # Splits text into stream chunks.

    @property
    def reasoning_text(self):
        return f"Thinking about request {self.number}…"

    @property
    def calls(self):
        return list(zip(self.ids, self.reply.calls, strict=True))


def build_chat_events(context):
    reply = context.reply
    common_fields = {
        "id": f"chatcmpl-{context.number}",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": context.model,
    }
    deltas = [{"role": "assistant", "content": "", "refusal": None}]
    if context.sign:
        detail = {"type": "reasoning.text", "index": 0}
        deltas += [{"reasoning_details": [detail | {"text": chunk}]} for chunk in context.split(context.reasoning_text)]
        deltas.append({"reasoning_details": [detail | {"signature": context.sign(context.reasoning_text)}]})
    deltas += [{"refusal" if reply.stop == "refusal" else "content": chunk} for chunk in context.split(reply.text)]
    for index, (call_id, call) in enumerate(context.calls):
        chunks = [{"id": call_id, "type": "function", "function": {"name": call.name, "arguments": ""}}]
        chunks += [{"function": {"arguments": chunk}} for chunk in context.split(call.arguments)]
        deltas += [{"tool_calls": [chunk | {"index": index}]} for chunk in chunks]
    reason = "length" if reply.stop == "length" else "tool_calls" if reply.calls else "stop"
    prompt, output, cache_read_tokens, cache_write_tokens = context.usage
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    usage["prompt_tokens_details"] = {"cached_tokens": cache_read_tokens, "cache_write_tokens": cache_write_tokens}
    return [
        *(common_fields | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas),
        common_fields | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        common_fields | {"choices": [], "usage": usage},
        "[DONE]",
    ]


def build_responses_events(context):
    reply, number = context.reply, context.number
    common_fields = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": context.model}
    events, output = (
        [{"type": "response.created", "response": common_fields | {"status": "in_progress", "output": []}}],
        [],
    )

    def add_item(item, start, kind=None, text=""):
        position = {"output_index": len(output)}
        events.append({"type": "response.output_item.added", **position, "item": item | start})
        for chunk in context.split(text):
            events.append({"type": f"response.{kind}.delta", **position, "item_id": item["id"], "delta": chunk})
        events.append({"type": "response.output_item.done", **position, "item": item})
        output.append(item)

    if context.sign:
        item = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
        add_item(item | {"encrypted_content": context.sign(item["id"])}, {"encrypted_content": "partial"})
    if reply.text:
        kind, field = ("refusal", "refusal") if reply.stop == "refusal" else ("output_text", "text")
        item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
        add_item(item | {"content": [{"type": kind, field: reply.text}]}, {"content": []}, kind, reply.text)
    for index, (call_id, call) in enumerate(context.calls):
        status = "incomplete" if reply.stop == "length" and index == len(reply.calls) - 1 else "completed"
        item = {"type": "function_call", "id": f"fc_{number}_{index}", "call_id": call_id, "name": call.name}
        item |= {"arguments": call.arguments, "status": status}
        add_item(item, {"arguments": "", "status": "in_progress"}, "function_call_arguments", call.arguments)
    prompt, tokens, cache_read_tokens, cache_write_tokens = context.usage
    usage = {"input_tokens": prompt, "output_tokens": tokens, "total_tokens": prompt + tokens}
    usage["input_tokens_details"] = {"cached_tokens": cache_read_tokens, "cache_write_tokens": cache_write_tokens}
    status, details = ("incomplete", {"reason": "max_output_tokens"}) if reply.stop == "length" else ("completed", None)
    final = common_fields | {
        "status": status,
        "incomplete_details": details,
        "error": None,
        "output": output,
        "usage": usage,
    }
    events.append({"type": f"response.{status}", "response": final})
    return [event | {"sequence_number": i} for i, event in enumerate(events)]


def build_anthropic_events(context):
    reply, blocks = context.reply, []
    if context.sign:
        deltas = [{"type": "thinking_delta", "thinking": chunk} for chunk in context.split(context.reasoning_text)]
        deltas.append({"type": "signature_delta", "signature": context.sign(context.reasoning_text)})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if reply.text and reply.stop != "refusal":
        deltas = [{"type": "text_delta", "text": chunk} for chunk in context.split(reply.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call_id, call in context.calls:
        deltas = [{"type": "input_json_delta", "partial_json": chunk} for chunk in context.split(call.arguments)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": call.name, "input": {}}, deltas))
    prompt, output, cache_read_tokens, cache_write_tokens = context.usage
    usage = {"input_tokens": prompt - cache_read_tokens - cache_write_tokens, "output_tokens": 1}
    usage |= {"cache_read_input_tokens": cache_read_tokens, "cache_creation_input_tokens": cache_write_tokens}
    message = {"id": f"msg_{context.number}", "type": "message", "role": "assistant", "model": context.model}
    events = [{"type": "message_start", "message": message | {"content": [], "usage": usage}}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    reasons = {"length": "max_tokens", "refusal": "refusal", "end": "tool_use" if reply.calls else "end_turn"}
    details = {"type": "refusal", "explanation": reply.text} if reply.stop == "refusal" else None
    delta = {"stop_reason": reasons[reply.stop], "stop_details": details}
    return [
        *events,
        {"type": "message_delta", "delta": delta, "usage": {"input_tokens": None, "output_tokens": output}},
        {"type": "message_stop"},
    ]


EVENT_BUILDERS = {"chat": build_chat_events, "responses": build_responses_events, "anthropic": build_anthropic_events}
ANTHROPIC_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def build_error_body(protocol, error):
    if error.body is not None:
        return error.body
    if protocol == "anthropic":
        kind = ANTHROPIC_ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        details = {"details": {"error_code": error.code}} if error.code else {}
        return {"type": "error", "error": {"type": kind, "message": error.message, **details}}
    kind = "server_error" if error.status >= 500 else "requests" if error.status == 429 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}


def build_error_event(protocol, error):
    body = build_error_body(protocol, error)
    return {"type": "response.failed", "response": {"status": "failed", **body}} if protocol == "responses" else body


def build_overflow_response(protocol, tokens, context_window):
    if protocol == "anthropic":
        return HttpError(400, f"prompt is too long: {tokens} tokens > {context_window} maximum")
    message = {
        "chat": f"This model's maximum context length is {context_window} tokens. However, your messages resulted in "
        f"{tokens} tokens. Please reduce the length of the messages.",
        "responses": "Your input exceeds the context window of this model. Please adjust your input and try again.",
    }
    return HttpError(400, message[protocol], "context_length_exceeded")
