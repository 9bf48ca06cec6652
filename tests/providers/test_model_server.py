"""The scripted server must reject the requests that the real services reject."""

import copy
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import pytest
from support.model_server import call_tool

from cleveragents.core.errors import Error
from cleveragents.providers.protocol import ContextOverflowError


def get_entries(body):
    return body.get("input") or body["messages"]


def create_replacer(old, new):
    return lambda body: body.update(json.loads(json.dumps(body).replace(old, new)))


def orphan_result(body):
    get_entries(body)[-1] = json.loads(json.dumps(get_entries(body)[-1]).replace("call_1_0", "call_other"))


def orphan_call(body):
    get_entries(body)[-1] = {"role": "user", "content": "Never mind"}


def alter_reasoning(body):
    create_replacer("Thinking about", "Musing on")(body)
    create_replacer('"encrypted_content": "', '"encrypted_content": "0')(body)


MUTATIONS = {
    "orphaned result": (orphan_result, "No tool call found"),
    "orphaned call": (orphan_call, "No result found"),
    "unknown parameter": (lambda body: body.update(color="red"), "Unknown parameters"),
    "tool name": (create_replacer("read_file", "read.file"), "Invalid tool name"),
    "schema": (create_replacer('"string"', '"text"'), "Invalid schema"),
    "reasoning": (alter_reasoning, "Invalid signature"),
    "earlier message": (create_replacer('"Go"', '"Stop"'), "Invalid signature"),
    "system prompt": (create_replacer("You edit code.", "You edit prose."), "Invalid signature"),
    "tools": (create_replacer("Read a file.", "Read."), "Invalid signature"),
}


def get_rejection(server, conversation, mutate):
    server.queue_turns(call_tool("read_file", path="a"), "Done.")
    conversation.send_messages("Go")
    conversation.send_messages(*conversation.build_tool_results())
    valid_request = server.requests[1]
    body = copy.deepcopy(valid_request.body)
    mutate(body)
    headers = {name: value for name, value in valid_request.headers.items() if name.lower() != "content-length"}
    response = httpx2.post(
        server.url.removesuffix("/v1") + valid_request.path, json=body, headers=headers, verify=False
    )
    assert response.status_code == 400
    return server.rejections.pop()


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_invalid_request_is_rejected(server, conversation, mutation):
    mutate, reason = MUTATIONS[mutation]
    assert reason in get_rejection(server, conversation, mutate)


@pytest.mark.parametrize(
    ("protocol", "mutate", "reason"),
    [
        ("anthropic", create_replacer('"text": "ok"', '"text": " "'), "non-whitespace"),
        ("anthropic", lambda body: body.update(system=body["system"] * 4), "maximum of 4"),
        ("responses", lambda body: body["input"].pop(1), "without its reasoning"),
        ("chat", create_replacer('\\"a\\"}', ""), "Malformed"),
    ],
)
def test_request_violating_protocol_specific_rule_is_rejected(server, conversation, mutate, reason):
    assert reason in get_rejection(server, conversation, mutate)


def test_request_over_context_window_consumes_no_turn(server, conversation):
    server.context_window = 500
    server.queue_turns("Done.")
    with pytest.raises(ContextOverflowError):
        conversation.send_messages("word " * 500)
    conversation.messages = []
    assert conversation.send_messages("Short").input_tokens == server.requests[1].token_count < 500
    with pytest.raises(Error, match="script ran out"):
        conversation.send_messages("More")


def test_concurrent_clients_after_aborted_request_are_served(server, conversation):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as aborted_connection:
        aborted_connection.sendall(b"POST /v1/messages HTTP/1.1\r\nContent-Length: 100\r\n\r\n{")
    server.respond = lambda request: f"You said {request.latest_input}"
    conversations = [type(conversation)(server) for _ in range(32)]
    with ThreadPoolExecutor(32) as pool:
        texts = list(
            pool.map(lambda n: [conversations[n].send_messages(f"{n}.{i}").message["text"] for i in (1, 2)], range(32))
        )
    assert texts == [[f"You said {n}.1", f"You said {n}.2"] for n in range(32)]
    assert len(server.requests) == 64
    assert all(request.received_at <= request.responded_at for request in server.requests)
