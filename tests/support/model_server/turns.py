"""The turn types of a script, and the functions that build them."""

import json
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    id: str | None = None


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: tuple = ()
    stop: str = "end"  # or "length", "refusal"
    usage: tuple | None = None  # Token counts: total input, output, cache read, cache write.
    failure: str | None = None  # The mid-stream failure mode: "stall", "break", "end" or "error"
    error: HttpError | None = None
    events: tuple | None = None


@dataclass(frozen=True)
class HttpError:
    status: int
    message: str
    code: str | None = None
    headers: dict | None = None
    body: object = None


@dataclass(frozen=True)
class ContextOverflow:
    context_window: int | None


@dataclass(frozen=True)
class NoResponse:
    pass


def call_tool(name, /, **arguments):
    return ToolCall(name, json.dumps(arguments))


def call_tool_raw(name, arguments, id=None):
    """Return a tool call whose `arguments` string is sent verbatim, even if it is invalid JSON."""
    return ToolCall(name, arguments, id)


def build_reply(text="", *calls, stop="end", usage=None):
    """Return a reply with `text`, tool `calls`, a `stop` reason and optional `usage` token counts."""
    return Reply(text, calls, stop, usage)


def truncate_call(name, partial_json, stop="length"):
    """Return a tool call with truncated arguments. With `stop="end"`, the stop reason does not report it."""
    return build_reply("", call_tool_raw(name, partial_json), stop=stop)


def refuse_request(reason="I cannot help with that."):
    return build_reply(reason, stop="refusal")


def build_http_error(status, message, code=None, headers=None, body=None):
    """Return an HTTP error in the protocol's format, or with `body` verbatim if that is set."""
    return HttpError(status, message, code, headers, body)


def build_overflow_error(context_window=None):
    """Return a context overflow error. `context_window` defaults to the server's, or to the request's size minus 1."""
    return ContextOverflow(context_window)


def stall_response(midway=True):
    """Send nothing until the client disconnects: mid-stream if `midway` is set, otherwise before the headers."""
    return _build_failing_reply("stall") if midway else NoResponse()


def break_stream():
    """Close the connection mid-stream."""
    return _build_failing_reply("break")


def end_stream_early():
    """End the HTTP response normally mid-stream, without the final event."""
    return _build_failing_reply("end")


def build_stream_error(message="Overloaded", status=529, code=None):
    """Return a reply that starts with status 200 and sends an error event mid-stream."""
    return replace(_build_failing_reply("error"), error=HttpError(status, message, code))


def emit_events(*events):
    """Send `events` verbatim. Each is a dict or the text of a `data` field."""
    return Reply(events=events)


def _build_failing_reply(failure):
    return Reply("This reply never gets to its end. " * 4, failure=failure)


def normalize_turn(turn):
    if isinstance(turn, str):
        return Reply(turn)
    if isinstance(turn, ToolCall):
        return Reply(calls=(turn,))
    if isinstance(turn, list | tuple):
        return Reply("".join(t for t in turn if isinstance(t, str)), tuple(t for t in turn if isinstance(t, ToolCall)))
    if not isinstance(turn, Reply | HttpError | ContextOverflow | NoResponse):
        raise TypeError(f"{turn!r} is not a turn")
    return turn
