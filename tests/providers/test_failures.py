import signal
import socket
import threading
import traceback
from email.utils import formatdate

import pytest
from support.model_server import (
    ModelServer,
    break_stream,
    build_http_error,
    build_overflow_error,
    build_stream_error,
    emit_events,
    end_stream_early,
    refuse_request,
    stall_response,
)

from cleveragents.core.errors import Error
from cleveragents.providers.protocol import ContextOverflowError

RETRY_IMMEDIATELY = {"Retry-After": "0"}


@pytest.fixture
def retry_delays(monkeypatch):
    """The retry delays in seconds, which are recorded instead of slept."""
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    return delays


def get_request_error(conversation, error_type=Error):
    with pytest.raises(error_type) as raised:
        conversation.send_messages("Go")
    return raised.value


@pytest.mark.parametrize("status", [408, 429, 500, 503, 529])
def test_retryable_status_is_retried_after_requested_delay(server, conversation, retry_delays, status):
    server.queue_turns(build_http_error(status, "Busy", headers={"Retry-After": "7"}), "Done.")
    assert conversation.send_messages("Go").message["text"] == "Done."
    assert (conversation.retries, retry_delays) == ([(f"Busy (HTTP {status})", 7)], [7])
    assert server.requests[0].raw == server.requests[1].raw


@pytest.mark.parametrize(
    ("headers", "min_delay", "max_delay"),
    [
        ({"retry-after-ms": "250", "Retry-After": "1"}, 0.25, 0.25),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0, 0),
        ({"Retry-After": "-3"}, 0, 0),
        ({"Retry-After": "soon"}, 0.3, 0.5),
    ],
)
def test_retry_after_in_each_format_sets_delay(server, conversation, retry_delays, headers, min_delay, max_delay):
    server.queue_turns(build_http_error(429, "Busy", headers=headers), "Done.")
    conversation.send_messages("Go")
    assert min_delay <= retry_delays[0] <= max_delay


def test_retry_after_above_limit_fails_without_waiting(server, conversation, retry_delays):
    server.queue_turns(build_http_error(429, "Busy", headers={"Retry-After": "3600"}))
    assert "3600 seconds" in get_request_error(conversation).message
    assert retry_delays == []


def test_retries_back_off_and_stop_at_limit(server, conversation, retry_delays):
    server.respond = lambda request: build_http_error(502, "", body="<html>Bad gateway</html>")
    conversation.create_provider(retries=3)
    error = get_request_error(conversation)
    assert error.code == "provider_unavailable"
    assert "4 attempts" in error.message
    assert "Bad gateway" in error.message
    assert len(server.requests) == 4
    assert retry_delays[0] < retry_delays[1] < retry_delays[2]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (stall_response(), "sent no data for 0.3 seconds"),
        (stall_response(midway=False), "sent no data for 0.3 seconds"),
        (break_stream(), "connection failed"),
        (end_stream_early(), "ended before"),
        (build_stream_error("Overloaded"), "Overloaded"),
        (emit_events({"type": "error", "code": "server_error", "message": "Oops"}), "Oops"),
        (emit_events('{"choi'), "invalid JSON"),
        (emit_events("[1]"), "does not follow the protocol"),
    ],
)
def test_failed_stream_is_retried_and_partial_text_discarded(server, conversation, retry_delays, fault, reason):
    server.queue_turns(fault)
    server.respond = lambda request: "Done."
    conversation.create_provider(timeout=0.3 if "sent no data" in reason else 60)
    assert conversation.send_messages("Go").message["text"] == "Done."
    assert reason in conversation.retries[0][0]


def test_refused_connection_is_retried_only_twice(conversation, retry_delays):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        conversation.create_provider(base_url=f"http://me:hunter22@127.0.0.1:{closed_socket.getsockname()[1]}")
        error = get_request_error(conversation)
    assert (error.code, len(retry_delays)) == ("provider_unavailable", 2)
    assert "hunter22" not in error.message + conversation.provider.identity
    assert conversation.server.requests == []


def test_redirect_is_not_followed(server, conversation):
    with ModelServer(server.protocol) as redirect_target:
        server.queue_turns(build_http_error(307, "Moved", headers={"Location": redirect_target.url}))
        assert "HTTP 307" in get_request_error(conversation).message
    assert redirect_target.requests == []


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (build_http_error(429, "You exceeded your current quota.", "insufficient_quota", RETRY_IMMEDIATELY), "quota"),
        (build_http_error(429, "You exceeded your current quota."), "quota"),
        (build_http_error(429, "Limit reached.", "enforced_spend_limit_reached"), "quota"),
        (build_http_error(400, "Your credit balance is too low to access the Anthropic API."), "quota"),
        (build_http_error(402, "Insufficient Balance"), "quota"),
        (build_stream_error("No credit left.", 429, "insufficient_quota"), "quota"),
        (build_http_error(401, "invalid x-api-key"), "bad_key"),
        (build_http_error(403, "Not allowed"), "bad_key"),
        (build_http_error(404, "model: nonesuch"), "unknown_model"),
        (build_http_error(400, "The requested model 'nonesuch' does not exist.", "model_not_found"), "unknown_model"),
        (build_http_error(400, "max_tokens: 32000 > 8192, which is the maximum allowed"), "provider_rejected"),
        (build_stream_error("Bad image", 400), "provider_rejected"),
        (
            build_http_error(200, "", body="<html>Sign in</html>", headers={"Content-Type": "text/html"}),
            "provider_rejected",
        ),
        (build_http_error(400, "Flagged.", "content_filter"), "refused"),
        (refuse_request("I cannot help with that."), "refused"),
    ],
)
def test_permanent_error_is_not_retried(server, conversation, fault, code):
    server.queue_turns(fault, "Done.")
    error = get_request_error(conversation)
    assert (error.code, len(server.requests), conversation.retries) == (code, 1, [])
    assert error.hint
    assert conversation.send_messages().message["text"] == "Done."


def test_refusal_error_includes_reason(server, conversation):
    server.queue_turns(refuse_request("That could do harm."))
    assert get_request_error(conversation).message == f"{server.model} declined to answer: That could do harm."


def test_key_echoed_by_server_is_redacted(server, conversation):
    error_message = "x" * 480 + f" {server.key}"
    server.queue_turns(
        build_http_error(500, error_message, headers=RETRY_IMMEDIATELY),
        build_http_error(401, f"Incorrect API key: {server.key}"),
    )
    error = get_request_error(conversation)
    assert "[key]" in error.message
    assert error.__context__ is None
    assert server.key[:12] not in "".join(traceback.format_exception(error)) + repr(conversation.retries)


def test_overflow_in_vendor_format_raises_overflow_error(server, conversation):
    server.queue_turns(build_overflow_error(4096))
    assert get_request_error(conversation, ContextOverflowError).context_window == (
        None if server.protocol == "responses" else 4096
    )
    assert len(server.requests) == 1


LLAMA_CPP_ERROR = {"code": 400, "type": "exceed_context_size_error", "n_prompt_tokens": 9000, "n_ctx": 8192}


@pytest.mark.parametrize(
    ("fault", "context_window"),
    [
        (
            build_http_error(
                400, "", body={"error": LLAMA_CPP_ERROR | {"message": "the request exceeds the available context size"}}
            ),
            8192,
        ),
        (build_http_error(500, "Context size has been exceeded."), None),
        (
            build_http_error(
                400, "", body={"object": "error", "message": "This model's maximum context length is 4096 tokens."}
            ),
            4096,
        ),
        (
            build_http_error(400, "The decoder prompt (length 5000) is longer than the maximum model length of 4096."),
            4096,
        ),
        (build_http_error(400, "input length and `max_tokens` exceed context limit: 188240 + 32000 > 200000"), 200000),
        (build_http_error(400, "Input tokens exceed the configured limit of 272000 tokens."), 272000),
        (build_http_error(413, "", body="<html>413</html>"), None),
        (
            build_stream_error("Your input exceeds the context window of this model.", 400, "context_length_exceeded"),
            None,
        ),
    ],
)
def test_overflow_in_third_party_format_raises_overflow_error(server, conversation, fault, context_window):
    server.queue_turns(fault)
    assert get_request_error(conversation, ContextOverflowError).context_window == context_window


class SignalError(BaseException):
    pass


@pytest.mark.parametrize(
    "fault",
    [stall_response(), stall_response(midway=False), build_http_error(429, "Busy", headers={"Retry-After": "99"})],
)
def test_signal_handler_interrupts_read_and_retry_delay(server, conversation, fault):
    def raise_signal_error(number, frame):
        raise SignalError

    def schedule_signal(request):
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGUSR1)).start()
        return fault

    server.queue_turns(schedule_signal, "Done.")
    previous_handler = signal.signal(signal.SIGUSR1, raise_signal_error)
    try:
        get_request_error(conversation, SignalError)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert len(server.requests) == 1
    assert conversation.send_messages().message["text"] == "Done."
