import json

import pytest
from support.model_server import build_reply, call_tool, call_tool_raw, truncate_call

PNG = {"media_type": "image/png", "data": "iVBORw0KGgo="}
GIF = {"media_type": "image/gif", "data": "R0lGODlh"}


def test_text_reply_is_streamed_in_chunks(server, conversation):
    text = "Line one\u2028and ünïcode 🙂, long enough for several pieces.\n"
    server.queue_turns(text)
    message = conversation.send_messages("Hello").message
    assert (message["role"], message["text"], message["calls"]) == ("assistant", text, [])
    assert len(conversation.streamed_text) > 1
    assert "".join(conversation.streamed_text) == text
    request = server.requests[0]
    assert (request.system, request.tools, request.latest_input) == ("You edit code.", ["read_file"], "Hello")


def test_parallel_tool_calls_and_results_are_sent_in_order(server, conversation):
    server.queue_turns(["Reading.", call_tool("read_file", path="a.py"), call_tool("read_file", path="b.py")], "Done.")
    calls = conversation.send_messages("Go").message["calls"]
    assert [json.loads(call["arguments"]) for call in calls] == [{"path": "a.py"}, {"path": "b.py"}]
    assert not any(call.get("cut_off") for call in calls)
    conversation.send_messages(*conversation.build_tool_results("contents", failed=True), "Hurry.")
    sent_messages = server.requests[1].messages
    assert [message["role"] for message in sent_messages] == ["user", "assistant", "tool", "tool", "user"]
    assert sent_messages[1]["text"] == "Reading."
    assert [message["call_id"] for message in sent_messages[2:4]] == [call["id"] for call in calls]
    assert (b'"is_error":true' in server.requests[1].raw) == (server.protocol == "anthropic")


def test_requests_share_prefix_and_connection(server, conversation):
    server.queue_turns(call_tool("read_file", path="a"), "Read.", call_tool("read_file", path="b"), "Done.")
    conversation.send_messages("Go")
    conversation.send_messages(*conversation.build_tool_results())
    conversation.send_messages("More")
    conversation.send_messages(*conversation.build_tool_results())
    for previous, request in zip(server.requests, server.requests[1:], strict=False):
        assert request.raw.startswith(previous.raw.removesuffix(b"]}"))
    assert len({request.port for request in server.requests}) == 1


def test_reasoning_after_resume_is_resent_unchanged(server, conversation):
    server.queue_turns(call_tool("read_file", path="a"), call_tool("read_file", path="b"), "Done.")
    conversation.send_messages("Go")
    conversation.send_messages(*conversation.build_tool_results())
    identity = conversation.provider.identity
    conversation.messages = json.loads(json.dumps(conversation.messages))
    conversation.create_provider()
    conversation.send_messages(*conversation.build_tool_results())
    last_body = server.requests[2].raw
    assert conversation.provider.identity == identity
    assert last_body.startswith(server.requests[1].raw.removesuffix(b"]}"))
    assert last_body.count(b'"encrypted_content":' if server.protocol == "responses" else b'"signature":') == 2


def test_reply_without_native_form_is_rebuilt(server, conversation):
    server.queue_turns("Done.")
    calls = [{"id": "functions.read_file:0", "name": "read_file", "arguments": '{"path": "a"}'}]
    result = {"role": "tool", "call_id": calls[0]["id"], "text": "ok"}
    conversation.send_messages("Go", {"role": "assistant", "text": "Reading.", "calls": calls}, result)
    rebuilt_message = server.requests[0].messages[1]
    assert (rebuilt_message["text"], rebuilt_message["calls"][0]["arguments"]) == ("Reading.", {"path": "a"})


def test_request_after_history_is_replaced_omits_old_messages(server, conversation):
    server.queue_turns("One.", "Two.")
    conversation.send_messages("The old goal")
    conversation.messages = []
    conversation.send_messages("A summary")
    assert [message["text"] for message in server.requests[1].messages] == ["A summary"]


def test_consecutive_user_messages_are_merged(server, conversation):
    server.queue_turns("Lost.", "Done.")
    conversation.send_messages("First")
    conversation.messages.pop()
    conversation.send_messages("Second")
    assert [message["text"] for message in server.requests[1].messages] == ["First\n\nSecond"]


@pytest.mark.parametrize("empty_reply", ["", " \n", build_reply("", stop="length")])
def test_request_with_empty_messages_in_history_is_accepted(server, conversation, empty_reply):
    server.queue_turns(empty_reply, call_tool("read_file", path="a"), "Done.")
    assert conversation.send_messages("").message["text"].strip() == ""
    conversation.send_messages(" ", "Go on", {"role": "assistant", "text": ""}, "")
    assert conversation.send_messages(*conversation.build_tool_results("")).message["text"] == "Done."


def test_request_without_tools_or_system_prompt_is_accepted(server, conversation):
    server.queue_turns("Done.")
    conversation.system, conversation.tools = "", []
    conversation.send_messages("Summarise")
    assert (server.requests[0].system, server.requests[0].tools) == ("", [])


def test_request_with_lone_surrogate_replaces_it(server, conversation):
    server.queue_turns("Done.")
    conversation.send_messages("caf\udce9.txt")
    assert server.requests[0].latest_input == "caf?.txt"


def test_images_in_user_messages_and_tool_results_are_sent(server, conversation):
    server.queue_turns([call_tool("read_file", path="a.gif"), call_tool("read_file", path="b.gif")], "Done.")
    conversation.send_messages({"role": "user", "text": "", "images": [PNG]})
    conversation.send_messages(*conversation.build_tool_results("an image", images=[GIF]))
    sent_images = [(message["role"], message["images"]) for message in server.requests[1].messages if message["images"]]
    results = [("user", [GIF, GIF])] if server.protocol == "chat" else [("tool", [GIF])] * 2
    assert sent_images == [("user", [PNG]), *results]


@pytest.mark.parametrize("stop", ["length", "end"])
@pytest.mark.parametrize("partial_json", ['{"path": "a}', '{"path": "a\\', '{"path": "a"', '{"all": [tru'])
def test_truncated_arguments_are_marked_and_sanitized_in_history(server, conversation, partial_json, stop):
    server.queue_turns(truncate_call("read_file", partial_json, stop), "Sorry.")
    [call] = conversation.send_messages("Go").message["calls"]
    assert (call["arguments"], call["cut_off"]) == (partial_json, True)
    conversation.send_messages(*conversation.build_tool_results("It was cut off.", failed=True))
    assert server.requests[1].messages[1]["calls"][0]["arguments"] == {}


def test_reply_at_output_limit_marks_only_last_call_truncated(server, conversation):
    server.queue_turns(
        build_reply("", call_tool("read_file", path="a"), call_tool("read_file", path="b"), stop="length")
    )
    assert [call.get("cut_off", False) for call in conversation.send_messages("Go").message["calls"]] == [False, True]


@pytest.mark.parametrize("arguments", ["{path: 1}", "[1]", '{"n": NaN}', '{"a": 1}{"b": 2}'])
def test_invalid_call_is_returned_unchanged_and_sanitized_in_history(server, conversation, arguments):
    server.queue_turns(call_tool_raw("read file!", arguments), "Sorry.")
    [call] = conversation.send_messages("Go").message["calls"]
    assert (call["name"], call["arguments"], "cut_off" in call) == ("read file!", arguments, False)
    assert conversation.send_messages(*conversation.build_tool_results("No such tool.")).message["text"] == "Sorry."


def test_call_without_arguments_defaults_to_empty_object(server, conversation):
    server.queue_turns(call_tool_raw("read_file", ""))
    assert conversation.send_messages("Go").message["calls"][0]["arguments"] == "{}"


def test_duplicate_call_ids_are_made_unique_across_resume(server, conversation):
    duplicate_call = call_tool_raw("read_file", "{}", id="call_0")
    server.queue_turns(
        [duplicate_call, duplicate_call, call_tool_raw("read_file", "{}", id="")], duplicate_call, "Done."
    )
    calls = conversation.send_messages("Go").message["calls"]
    conversation.create_provider()
    calls = calls + conversation.send_messages(*conversation.build_tool_results()).message["calls"]
    conversation.send_messages(*conversation.build_tool_results())
    call_ids = [call["id"] for call in calls]
    assert call_ids[0] == "call_0"
    assert all(call_ids)
    assert len(set(call_ids)) == 4


def test_request_with_max_output_tokens_uses_protocol_field(server, conversation):
    server.queue_turns("Done.")
    conversation.create_provider(max_output_tokens=777)
    conversation.send_messages("Go")
    field_by_protocol = {"chat": "max_completion_tokens", "responses": "max_output_tokens", "anthropic": "max_tokens"}
    assert server.requests[0].body[field_by_protocol[server.protocol]] == 777


@pytest.mark.parametrize("protocol", ["responses"])
def test_responses_request_disables_storage(server, conversation):
    server.queue_turns("Done.")
    conversation.send_messages("Go")
    body = server.requests[0].body
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])


def test_request_includes_temperature_only_when_set(server, conversation):
    server.queue_turns("One.", "Two.")
    conversation.send_messages("Go")
    conversation.create_provider(temperature=0)
    conversation.send_messages("Again")
    assert [request.body.get("temperature", "unset") for request in server.requests] == ["unset", 0]
