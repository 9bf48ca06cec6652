"""The HTTP server and its queue of scripted turns."""

import itertools
import json
import socket
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import rules, streams
from .requests import Request
from .turns import ContextOverflow, HttpError, NoResponse, normalize_turn

PROTOCOLS = ("chat", "responses", "anthropic")
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}


class ModelServer:
    """For a benchmark, pass `strict=False, chunk_size=None, reasoning=False`: each reply is then sent in one write."""

    def __init__(self, protocol, *, strict=True, chunk_size=16, reasoning=True):
        self.protocol = protocol
        self.strict = strict
        self.chunk_size = chunk_size  # Characters per streamed chunk.
        self.reasoning = reasoning
        self.vendor = "anthropic" if protocol == "anthropic" else "openai"
        self.model = "anthropic/claude-sonnet-5-6" if protocol == "anthropic" else "openai/gpt-6.2-sol"
        self.key = "scripted-model-key-0123456789"  # None accepts any key.
        self.context_window = None
        self.respond = lambda request: HttpError(400, "The script ran out of turns.")
        self.requests = []
        self.rejections = []
        self._turns = deque()
        self._request_numbers = itertools.count(1)
        self._reasoned_call_ids = set()
        self._cached_token_counts = {}  # The token count of each previous prompt, by digest.
        self._lock = threading.Lock()
        self._http = _HttpServer(self)
        self.url = f"http://127.0.0.1:{self._http.server_address[1]}" + ("" if protocol == "anthropic" else "/v1")

    @property
    def env(self):
        prefix = self.vendor.upper()
        env = {f"{prefix}_BASE_URL": self.url, "CLEVERAGENTS_PROVIDER_MODEL": self.model}
        if self.key:
            env[f"{prefix}_API_KEY"] = self.key
        return env | ({"CLEVERAGENTS_PROVIDER_API": "responses"} if self.protocol == "responses" else {})

    def queue_turns(self, *turns):
        with self._lock:
            self._turns.extend(turns)

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._http.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def select_turn(self, request):
        """Return the turn for `request`. An invalid request, or one over `context_window`, consumes no queued turn."""
        self.requests.append(request)
        if request.path.partition("?")[0] != PATHS[self.protocol]:
            return HttpError(404, f"Unknown path {request.path}")
        if self.strict:
            api_key = request.headers["x-api-key"] or (request.headers["authorization"] or "").removeprefix("Bearer ")
            if self.key and api_key != self.key:
                return HttpError(401, f"Incorrect API key provided: {api_key}", "invalid_api_key")
            try:
                rules.validate_request(request, self._reasoned_call_ids)
            except rules.RequestRejectedError as rejection:
                self.rejections.append(str(rejection))
                return HttpError(400, str(rejection))
        if self.context_window and request.token_count > self.context_window:
            return streams.build_overflow_response(self.protocol, request.token_count, self.context_window)
        with self._lock:
            turn = self._turns.popleft() if self._turns else self.respond
        try:
            while callable(turn):
                turn = turn(request)
            turn = normalize_turn(turn)
        except Exception:
            self.rejections.append(f"The script failed: {traceback.format_exc()}")
            return HttpError(400, self.rejections[-1])
        if isinstance(turn, ContextOverflow):
            return streams.build_overflow_response(
                self.protocol,
                request.token_count,
                turn.context_window or self.context_window or request.token_count - 1,
            )
        return turn

    def build_events(self, request, reply):
        if reply.events is not None:
            return list(reply.events)
        number = next(self._request_numbers)
        ids = [f"call_{number}_{i}" if call.id is None else call.id for i, call in enumerate(reply.calls)]
        prefixes = list(rules.iter_prefix_digests(request)) if self.strict else [""]
        sign = partial(rules.sign_reasoning, prefixes[-1]) if self.reasoning else None
        if sign:
            self._reasoned_call_ids.update(ids)
        output = 1 + (len(reply.text) + sum(len(call.arguments) for call in reply.calls)) // 4
        usage = reply.usage or (request.token_count, output, *self._count_cache_tokens(request, prefixes))
        context = streams.StreamContext(reply, number, self.model.partition("/")[2], ids, usage, sign, self._split_text)
        events = streams.EVENT_BUILDERS[self.protocol](context)
        if reply.failure:
            events = events[: len(events) // 2]
        return [*events, streams.build_error_event(self.protocol, reply.error)] if reply.error else events

    def _count_cache_tokens(self, request, prefixes):
        """Return the cache read and write token counts. Anthropic caches only requests with `cache_control`."""
        if not self.strict or (self.protocol == "anthropic" and b'"cache_control"' not in request.raw):
            return 0, 0
        cache_read_tokens = min(
            request.token_count, max(self._cached_token_counts.get(prefix, 0) for prefix in prefixes)
        )
        self._cached_token_counts[prefixes[-1]] = request.token_count
        return cache_read_tokens, request.token_count - cache_read_tokens

    def _split_text(self, text):
        size = self.chunk_size or len(text) or 1
        return [text[start : start + size] for start in range(0, len(text), size)]


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = model
        self.connections = set()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # Tests may kill a client at any time.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_POST(self):
        model, length = self.server.model, int(self.headers.get("Content-Length", 0))
        raw = self.rfile.read(length)
        if len(raw) < length:
            self.close_connection = True
            return
        request = Request(model.protocol, self.path, self.headers, raw, time.monotonic(), self.client_address[1])
        turn = model.select_turn(request)
        if isinstance(turn, NoResponse):
            self._wait_for_disconnect()
        elif isinstance(turn, HttpError):
            self._send_error(request, turn)
        else:
            self._send_stream(request, model.build_events(request, turn), turn.failure)

    def _send_error(self, request, error):
        body = streams.build_error_body(request.protocol, error)
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(data), **(error.headers or {})}
        request.responded_at = time.monotonic()
        self.wfile.write(_encode_response_head(error.status, headers) + data)

    def _send_stream(self, request, events, failure):
        chunks = [
            _encode_response_head(
                200, {"Content-Type": "text/event-stream; charset=utf-8", "Transfer-Encoding": "chunked"}
            )
        ]
        for event in events:
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            text = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
            chunks.append(f"{name}data: {text}\n\n".encode(errors="backslashreplace"))
        if not self.server.model.chunk_size and events:
            chunks[1:] = [b"".join(chunks[1:])]
        chunks[1:] = [b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks[1:]]
        if failure not in ("stall", "break"):
            chunks.append(b"0\r\n\r\n")
        *leading_chunks, last_chunk = chunks if self.server.model.chunk_size else [b"".join(chunks)]
        for chunk in leading_chunks:
            self.wfile.write(chunk)
        request.responded_at = time.monotonic()
        self.wfile.write(last_chunk)
        if failure == "stall":
            self._wait_for_disconnect()
        self.close_connection |= failure == "break"

    def _wait_for_disconnect(self):
        self.rfile.read(1)
        self.close_connection = True

    def log_message(self, *arguments):
        pass


def _encode_response_head(status, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode()
