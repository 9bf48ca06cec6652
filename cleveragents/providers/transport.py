"""Requests through the official SDKs, with retries.

The SDK supplies authentication, headers, proxies and TLS. Bodies are passed as bytes and events are read as plain
JSON, because the SDK's typed layer would traverse the whole conversation on every turn.
"""

import json
import os
import random
import ssl
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from cleveragents.core.errors import Error
from cleveragents.providers.adapters.base import Json, StreamParser
from cleveragents.providers.endpoint import Endpoint
from cleveragents.providers.failures import RequestFailure, get_fatal_error
from cleveragents.providers.sdk_imports import import_sdk

MAX_RETRY_DELAY_SECONDS = 120  # if the server requests a longer delay, the request fails
MAX_INITIAL_RETRIES = 2  # before the first connection, the server is more likely down or misconfigured than busy


class SdkTransport:
    def __init__(self, endpoint: Endpoint, timeout: float, max_retries: int) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._max_retries = max_retries
        self._has_connected = False
        self._sdk = import_sdk(endpoint.vendor)
        http_client = self._sdk.DefaultHttpxClient(**_build_http_options(httpx2.URL(endpoint.url)))
        weakref.finalize(self, http_client.close)
        options = {"base_url": endpoint.url, "max_retries": 0, "http_client": http_client}
        options["timeout"] = httpx2.Timeout(timeout, connect=min(timeout, 15))
        # Without a key, the SDK would look for other credentials and send them to a custom endpoint.
        options["api_key"] = endpoint.key or "none"
        if endpoint.vendor == "openai":
            headers = _build_header_overrides(options["api_key"], self._sdk.Omit()) if endpoint.alias else None
            self._client = self._sdk.OpenAI(**options, default_headers=headers)
        else:
            self._client = self._sdk.Anthropic(**options, open_telemetry=False)

    def stream_reply(
        self, path: str, body: bytes, create_parser: Callable[[], StreamParser], on_retry: Callable[[str, float], None]
    ) -> StreamParser:
        """Send `body` to `path` until a complete reply arrives, and return its parser. Each attempt gets a new one."""
        url, attempt_count = self._endpoint.redacted_url, 0
        while True:
            attempt_count += 1
            try:
                return self._attempt_request(path, body, create_parser())
            except RequestFailure as caught:
                failure = caught  # handled outside this block, so that no traceback shows a key echoed by the server
            if error := get_fatal_error(failure, self._endpoint):
                raise error
            reason, delay = failure.format_message(self._endpoint), failure.retry_after
            if delay is None:
                delay = min(0.5 * 3 ** min(attempt_count - 1, 5), 60) * random.uniform(0.75, 1)
            if delay > MAX_RETRY_DELAY_SECONDS:
                message = f"{url} requests a retry delay of {delay:.0f} seconds: {reason}"
                raise Error("provider_unavailable", message, "Try again then, or choose another model with --model.")
            if attempt_count > self._max_retries or (attempt_count > MAX_INITIAL_RETRIES and not self._has_connected):
                message = f"{url} gave no reply in {attempt_count} attempt{'s' if attempt_count > 1 else ''}: {reason}"
                hint = "Check the connection and that the server is up, then try again."
                raise Error("provider_unavailable", message, hint)
            on_retry(reason, delay)
            time.sleep(delay)

    def _attempt_request(self, path: str, body: bytes, parser: StreamParser) -> StreamParser:
        with closing(self._post_request(path, body)) as response:
            try:
                # Reading to the end of the stream releases the connection for the next request.
                for event in _iter_events(response):
                    parser.handle_event(event)
            except (self._sdk.APIConnectionError, httpx2.RequestError) as error:
                if not parser.is_finished:
                    raise self._convert_connection_error(error) from None
            except (LookupError, TypeError, AttributeError) as error:
                raise RequestFailure(f"the stream does not follow the protocol: {error!r}") from None
        if not parser.is_finished:
            raise RequestFailure("the stream ended before the reply was complete")
        return parser

    def _post_request(self, path: str, body: bytes) -> httpx2.Response:
        try:
            response: httpx2.Response = self._client.post(path, content=body, cast_to=httpx2.Response, stream=True)
        except self._sdk.APIStatusError as error:
            self._has_connected = True
            retry_after = _parse_retry_after(error.response.headers)
            raise RequestFailure.from_response(error.body, error.status_code, retry_after) from None
        except (self._sdk.APIConnectionError, httpx2.RequestError) as error:
            raise self._convert_connection_error(error) from None
        self._has_connected = True
        return response

    def _convert_connection_error(self, error: BaseException) -> RequestFailure:
        if isinstance(error, self._sdk.APIConnectionError):
            error = error.__cause__ or error
        self._has_connected |= not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        if isinstance(error, httpx2.ReadTimeout):
            return RequestFailure(f"the server sent no data for {self._timeout:g} seconds (provider.timeout)")
        return RequestFailure(f"the connection failed: {str(error) or type(error).__name__}")


def _build_header_overrides(key: str, omit: object) -> dict[str, object]:
    """Return headers that override those which the SDK derives from the OPENAI_* environment variables."""
    custom_names = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
    names = ["OpenAI-Organization", "OpenAI-Project", *custom_names]
    return {name: omit for name in names if name.lower() != "authorization"} | {"Authorization": f"Bearer {key}"}


def _build_http_options(url: httpx2.URL) -> dict[str, Any]:
    is_loopback = url.host in ("localhost", "127.0.0.1", "::1")
    options: dict[str, Any] = {
        "follow_redirects": False,  # send source code and the key only to the configured endpoint
        "limits": httpx2.Limits(keepalive_expiry=50),  # longer than most commands that run between two turns
        "trust_env": not is_loopback or url.scheme == "https",  # a proxy cannot reach a loopback address
    }
    if url.scheme == "http":
        options["verify"] = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # an empty trust store loads no certificates
    return options


def _iter_events(response: httpx2.Response) -> Iterator[Json]:
    content_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type != "text/event-stream":
        body = response.read().decode(errors="replace")
        raise RequestFailure(f"it sent {content_type or 'data'}, not a stream: {body}", 200)
    for server_event in httpx2.EventSource(response, max_event_size=None):
        if server_event.data.startswith("[DONE]"):
            yield {"type": "done"}
        elif server_event.data.strip():
            try:
                event = json.loads(server_event.data)
            except ValueError:
                raise RequestFailure(f"the stream contained invalid JSON: {server_event.data}") from None
            if server_event.event == "error" or event.get("error") or event.get("type") == "error":
                raise RequestFailure.from_response(event)
            yield event


def _parse_retry_after(headers: httpx2.Headers) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
