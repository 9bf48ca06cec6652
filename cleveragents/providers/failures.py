"""Classify a failed request as retryable, a context overflow, or a fatal error."""

import json
import re
from dataclasses import dataclass
from typing import Any

from cleveragents.core.errors import Error
from cleveragents.providers.endpoint import Endpoint
from cleveragents.providers.protocol import ContextOverflowError

OVERFLOW_PATTERN = re.compile(
    r"(?i)context_length_exceeded|exceed_context_size|request_too_large|request too large|(prompt|input) is too long"
    r"|maximum (context|prompt|model) length|exceed\w* (\S+ ){0,3}context[ _](window|size|limit|length)"
    r"|context (size|length|window) (has been |was )?exceeded|input tokens? (count .*)?exceed"
)
CONTEXT_WINDOW_PATTERN = re.compile(
    r"(?:maximum (?:context|prompt|model) length (?:is|of)|context length is only|configured limit of|\"n_ctx\":"
    r"|available context size|(?:tokens|\d) >) \(?(\d+)"
)
QUOTA_PATTERN = re.compile(r"insufficient_quota|billing_(error|hard|not)|spend_limit|credit balance|API usage limits")
REFUSAL_PATTERN = re.compile(r"content_filter|content_policy|bio_policy|policy_violation|invalid_prompt")
UNKNOWN_MODEL_PATTERN = re.compile(r"(?i)model_not_found|\bmodel\b.* (does not exist|not found)|(not a |in)valid model")
# An error event in a stream has a name but no HTTP status. The keys are regular expressions.
STATUS_BY_NAME = {"authentication_error": 401, "permission_error": 403, "not_found_error": 404, "invalid_|image": 400}


@dataclass(eq=False)
class RequestFailure(Exception):
    """One failed attempt. `status` is None if the connection or the stream failed."""

    message: str
    status: int | None = None
    detail: str = ""  # the server's full error object, whose codes are more specific than its message
    retry_after: float | None = None

    @classmethod
    def from_response(cls, body: Any, status: int | None = None, retry_after: float | None = None) -> RequestFailure:
        """Parse `body`, an error response or error event, in any of the formats that servers use."""
        error = body[0] if isinstance(body, list) and body else body
        if isinstance(error, dict):
            error = error.get("error") or error
        if not isinstance(error, dict):
            error = {"message": error}
        if status is None:
            code, names = error.get("code"), f"{error.get('type')} {error.get('code')}"
            statuses = (status for name, status in STATUS_BY_NAME.items() if re.search(name, names))
            status = code if isinstance(code, int) and 400 <= code < 600 else next(statuses, None)
        message = error.get("message") or error.get("detail") or "no reason given"
        return cls(str(message), status, json.dumps(error), retry_after)

    def format_message(self, endpoint: Endpoint) -> str:
        reason = " ".join(endpoint.redact_key(self.message).split())[:500]
        reason = "".join(filter(str.isprintable, reason))
        return f"{reason} (HTTP {self.status})" if self.status else reason


def get_fatal_error(failure: RequestFailure, endpoint: Endpoint) -> Error | ContextOverflowError | None:
    """Return the exception to raise for `failure`, or None if the request can be retried."""
    status, detail, reason = failure.status, failure.detail, failure.format_message(endpoint)
    model, url = endpoint.qualified_name, endpoint.redacted_url
    if status == 413 or OVERFLOW_PATTERN.search(detail):
        window = CONTEXT_WINDOW_PATTERN.search(detail)
        return ContextOverflowError(int(window[1]) if window else None)
    # Some services report a per-minute rate limit as a quota error, but then they also send a retry delay.
    if status == 402 or QUOTA_PATTERN.search(detail) or ("current quota" in detail and failure.retry_after is None):
        hint = "Add credit or raise the account's limit, or choose another model with --model."
        return Error("quota", f"The quota for {model} is exhausted: {reason}", hint)
    if status in (401, 403):
        hint = f"Check {endpoint.key_settings}, and that the key may use {model}."
        return Error("bad_key", f"{url} {'refused the' if endpoint.key else 'needs an'} API key: {reason}", hint)
    if REFUSAL_PATTERN.search(detail):
        return create_refusal_error(reason, endpoint)
    if status == 404 or (status in (None, 400) and UNKNOWN_MODEL_PATTERN.search(detail)):
        api = f"providers.{endpoint.alias}.api" if endpoint.alias else "provider.api"
        hint = f"Check the model's name. For your own server, check its base URL and {api} too."
        return Error("unknown_model", f"{url} does not serve {model}: {reason}", hint)
    if status is None or status in (408, 409, 429) or status >= 500:
        return None
    hint = "Check the model and the provider settings, or choose another model with --model."
    return Error("provider_rejected", f"{url} rejected the request: {reason}", hint)


def create_refusal_error(reason: str, endpoint: Endpoint) -> Error:
    message = f"{endpoint.qualified_name} declined to answer: {endpoint.redact_key(reason)}"
    return Error("refused", message, "Reword the goal, or choose another model with --model.")
