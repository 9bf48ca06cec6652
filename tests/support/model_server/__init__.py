"""A scripted model server on loopback, which validates requests as the real services do in all three protocols.

with ModelServer("chat") as server:
    server.queue_turns(call_tool("read_file", path="a.py"), "Done.")
    ...  # run the product with server.env
    assert server.requests[-1].latest_input == "the text of a.py"
"""

from .requests import Request
from .server import PROTOCOLS, ModelServer
from .turns import (
    break_stream,
    build_http_error,
    build_overflow_error,
    build_reply,
    build_stream_error,
    call_tool,
    call_tool_raw,
    emit_events,
    end_stream_early,
    refuse_request,
    stall_response,
    truncate_call,
)

__all__ = [
    "PROTOCOLS",
    "ModelServer",
    "Request",
    "break_stream",
    "build_http_error",
    "build_overflow_error",
    "build_reply",
    "build_stream_error",
    "call_tool",
    "call_tool_raw",
    "emit_events",
    "end_stream_early",
    "refuse_request",
    "stall_response",
    "truncate_call",
]
