"""Streams from servers that deviate from their protocol."""

import pytest
from support.model_server import emit_events

chat_only = pytest.mark.parametrize("protocol", ["chat"])
responses_only = pytest.mark.parametrize("protocol", ["responses"])
anthropic_only = pytest.mark.parametrize("protocol", ["anthropic"])


def emit_chunks(*deltas):
    return emit_events(*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [{"finish_reason": "stop"}]})


def build_call_delta(name=None, arguments=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


ARGUMENTS_A, ARGUMENTS_B = '{"path": "a"}', '{"path": "b"}'
CALL_STREAMS = {
    "no ids": [
        build_call_delta("read_file", ARGUMENTS_A, index=0),
        build_call_delta("read_file", ARGUMENTS_B, index=1),
    ],
    "no indexes": [
        build_call_delta("read_file", ARGUMENTS_A[:5], id="1"),
        build_call_delta(None, ARGUMENTS_A[5:]),
        build_call_delta("read_file", ARGUMENTS_B, id="2"),
    ],
    "all at index 0": [
        build_call_delta("read_file", ARGUMENTS_A, index=0, id="1"),
        build_call_delta("read_file", ARGUMENTS_B, index=0, id="2"),
    ],
    "all at index 0, one id": [
        build_call_delta("read_file", ARGUMENTS_A, index=0, id="1"),
        build_call_delta("read_file", ARGUMENTS_B, index=0, id="1"),
    ],
    "all at index 0, no ids": [
        build_call_delta("read_file", "", index=0),
        build_call_delta(None, ARGUMENTS_A, index=0),
        build_call_delta("read_file", "", index=0),
        build_call_delta(None, ARGUMENTS_B, index=0),
    ],
    "blank id and name later, interleaved": [
        build_call_delta("read_file", ARGUMENTS_A[:5], index=0, id="1"),
        build_call_delta("read_file", ARGUMENTS_B[:5], index=1, id="2"),
        build_call_delta("", ARGUMENTS_A[5:], index=0, id=""),
        build_call_delta("", ARGUMENTS_B[5:], index=1, id=""),
    ],
    "id and name repeated": [
        *(build_call_delta("read_file", part, index=0, id="1") for part in (ARGUMENTS_A[:5], ARGUMENTS_A[5:], "")),
        build_call_delta("read_file", ARGUMENTS_B, index=1, id="2"),
    ],
    "arguments as objects": [
        build_call_delta("read_file", {"path": "a"}, index=0),
        build_call_delta("read_file", {"path": "b"}, index=1),
    ],
}


@chat_only
@pytest.mark.parametrize("variant", CALL_STREAMS)
def test_chat_stream_with_nonstandard_deltas_assembles_calls(server, conversation, variant):
    server.queue_turns(emit_chunks(*CALL_STREAMS[variant]), "Done.")
    calls = conversation.send_messages("Go").message["calls"]
    assert [(call["name"], call["arguments"]) for call in calls] == [
        ("read_file", ARGUMENTS_A),
        ("read_file", ARGUMENTS_B),
    ]
    assert conversation.send_messages(*conversation.build_tool_results()).message["text"] == "Done."


@chat_only
def test_chat_unknown_message_and_call_fields_are_resent(server, conversation):
    extra = {"google": {"thought_signature": "c2ln"}}
    reasoning_deltas = [{"role": "assistant", "reasoning_content": part} for part in ("Let me ", "look.", None)]
    server.queue_turns(
        emit_chunks(
            *reasoning_deltas, build_call_delta("read_file", ARGUMENTS_A, index=0, id="1", extra_content=extra)
        ),
        "Done.",
    )
    conversation.send_messages("Go")
    conversation.send_messages(*conversation.build_tool_results())
    assert conversation.streamed_text == ["Done."]
    assert server.requests[1].body["messages"][2] == {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Let me look.",
        "tool_calls": [
            {
                "id": "1",
                "type": "function",
                "function": {"name": "read_file", "arguments": ARGUMENTS_A},
                "extra_content": extra,
            }
        ],
    }


@chat_only
def test_chat_stream_without_usage_estimates_tokens(server, conversation):
    server.queue_turns(emit_chunks({"content": "Done."}))
    reply = conversation.send_messages("Go " * 1000)
    assert reply.input_tokens == len(server.requests[0].raw) // 4
    assert reply.output_tokens > 0


@responses_only
@pytest.mark.parametrize("item_source", ["item events", "final event"])
def test_responses_items_without_deltas_are_parsed_and_resent(server, conversation, item_source):
    items = [
        {
            "type": "message",
            "role": "assistant",
            "phase": "commentary",
            "content": [{"type": "output_text", "text": "Hi"}],
        },
        {
            "type": "function_call",
            "call_id": "1",
            "name": "read_file",
            "arguments": ARGUMENTS_A,
            "caller": {"type": "direct"},
        },
    ]
    done_events = [
        {"type": "response.output_item.done", "item": item} for item in items if item_source == "item events"
    ]
    server.queue_turns(
        emit_events(*done_events, {"type": "response.completed", "response": {"output": [] if done_events else items}}),
        "Done.",
    )
    message = conversation.send_messages("Go").message
    assert (message["text"], conversation.streamed_text, message["calls"][0]["arguments"]) == (
        "Hi",
        ["Hi"],
        ARGUMENTS_A,
    )
    conversation.send_messages(*conversation.build_tool_results())
    assert server.requests[1].body["input"][1:3] == items


@responses_only
def test_responses_call_without_done_event_is_marked_truncated(server, conversation):
    server.queue_turns(
        emit_events(
            {"type": "response.output_item.added", "item": {"type": "function_call", "call_id": "1", "name": "f"}},
            {"type": "response.function_call_arguments.delta", "delta": ARGUMENTS_A[:5]},
            {"type": "response.completed", "response": {}},
        )
    )
    assert conversation.send_messages("Go").message["calls"] == [
        {"id": "1", "name": "f", "arguments": ARGUMENTS_A[:5], "cut_off": True}
    ]


def emit_blocks(*content, stop_reason):
    start_events = [
        {"type": "content_block_start", "index": i, "content_block": block} for i, block in enumerate(content)
    ]
    stop_event = {"type": "message_delta", "delta": {"stop_reason": stop_reason}}
    return emit_events(
        {"type": "message_start", "message": {}}, *start_events, {"type": "novel"}, stop_event, {"type": "message_stop"}
    )


@anthropic_only
def test_anthropic_redacted_and_unknown_blocks_are_resent_in_order(server, conversation):
    content = [
        {"type": "redacted_thinking", "data": "c2VjcmV0"},
        {"type": "novel", "value": 1},
        {"type": "tool_use", "id": "1", "name": "read_file", "input": {"path": "a"}, "caller": {"type": "direct"}},
    ]
    server.queue_turns(emit_blocks(*content, stop_reason="tool_use"), "Done.")
    conversation.send_messages("Go")
    conversation.send_messages(*conversation.build_tool_results())
    assert server.requests[1].body["messages"][1]["content"] == content


@anthropic_only
def test_anthropic_thinking_without_signature_is_omitted(server, conversation):
    server.queue_turns(
        emit_blocks({"type": "thinking", "thinking": "Hmm", "signature": ""}, stop_reason="max_tokens"), "Done."
    )
    conversation.send_messages("Go")
    conversation.send_messages("Go on")
    assert b"Hmm" not in server.requests[1].raw
