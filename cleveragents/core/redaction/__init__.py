"""Find credentials in text and replace each with a placeholder.

Secret values are process-wide: one that is registered in one repository is redacted in all. Allowed labels belong to
the current scope (see `open_scope`).
"""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from cleveragents.core.redaction import heuristics
from cleveragents.core.redaction.heuristics import NameKind, Visibility, classify_name, classify_value, is_identifier
from cleveragents.core.redaction.patterns import AWS_NAME, SecretMatch, find_pattern_matches, is_sample_key
lazy from cleveragents.core.redaction.config_files import FileKind, classify_file, decode_text, extract_values

PLACEHOLDER = re.compile(r"\[REDACTED:[\w-]+\]")
# A key and what separates it from its value, at the end of the text: `A=`, `"a": "`, `env["A"] = '`, `--a `, `<a>`.
KEY_BEFORE_VALUE = (
    r"(?:\\[nt]|(?<![\w.-]))(?<!REDACTED:)(?P<key>[\w.-]++)"  # an escape precedes it in a JSON string
    r"""[\\"'\]]{0,4}+(?:[ \t]*+(?:=>|[:?=]?=|[:,>]|is )|[ \t])[ \t]*+(?:[|>]-?\s++)?[\\"'`]{0,6}+\Z"""
)
# The text before the password of a URL or of a .pgpass line.
FIELDS_BEFORE_PASSWORD = r"(?:://[^\s:/@]*+|:[\d*]++:[^\s:]++:[^\s:]++):\Z"
MAX_CONTEXT_CHARS = 200
MIN_STANDALONE_LENGTH = 6
MAX_VALUES_PER_CONFIG_FILE = 200  # a file with more is data, and each value slows every scan


class SecretValue(NamedTuple):
    text: str
    label: str
    visibility: Visibility


_registered_values: tuple[SecretValue, ...] = ()  # replaced, never mutated, so that readers need no lock
_registration_lock = threading.Lock()
_process_allowed_labels: set[str] = set()
_scope_allowed_labels: ContextVar[set[str]] = ContextVar("allowed_secrets")


def register_secret(label: str, value: str) -> None:
    """Redact `value`, such as a key that a command printed, as `label` from now on."""
    if heuristics.is_distinctive(value):
        _register_values([SecretValue(value, label, Visibility.HIDDEN)])


def register_file_secrets(path: str, data: bytes) -> None:
    """Redact from now on the values of secret-named keys in the file `path` with content `data`, labeled by key."""
    values = _find_file_values(path, data)
    _register_values(values if classify_file(path) is FileKind.CREDENTIALS else values[:MAX_VALUES_PER_CONFIG_FILE])


def is_secret_file(path: str, data: bytes) -> bool:
    """Return whether the file `path` with content `data` holds a secret whose label is not allowed.

    A key's name is sufficient evidence in a credentials file. In other configuration the value must also look random.
    """
    if find_labels(data):
        return True
    if (kind := classify_file(path)) not in (FileKind.CREDENTIALS, FileKind.CONFIG):
        return False
    values = [value for value in _find_file_values(path, data) if value.label not in _get_allowed_labels()]
    if kind is FileKind.CREDENTIALS:
        return bool(values)
    texts = (value.text for value in values if classify_name(value.label) is NameKind.CREDENTIAL)
    return any(re.fullmatch(r"[^\s(\[$]{8,}", text) and not is_identifier(text) for text in texts)


@contextmanager
def open_scope() -> Iterator[None]:
    """Confine `allow_labels` to this block, which starts with no allowed label, even inside another scope.

    A thread shares the scope only if it runs in a copy of the caller's `contextvars` context.
    """
    with _scope_allowed_labels.set(set()):
        yield


def allow_labels(labels: Iterable[str]) -> None:
    """Treat `labels` as false positives in the current scope or, outside any scope, in the process."""
    _get_allowed_labels().update(labels)


def list_secret_values() -> list[str]:
    """Return the secrets that are recognized by value and not by pattern."""
    return [value.text for value in _get_secret_values()]


def find_secrets(text: str) -> list[SecretMatch]:
    """Return the secrets in `text` whose labels are not allowed, in order, with overlapping ones merged."""
    secrets: list[SecretMatch] = []
    matches = [*_find_secret_values(text), *find_pattern_matches(text)]
    for secret in sorted(matches, key=lambda match: (match.start, -match.end)):
        if secret.label in _get_allowed_labels():
            continue
        if secrets and secret.start < secrets[-1].end:
            secrets[-1] = secrets[-1]._replace(end=max(secret.end, secrets[-1].end))
        else:
            secrets.append(secret)
    return secrets


def redact_text(text: str) -> str:
    """Return `text` with a placeholder for each secret. Line breaks are preserved, and so are line numbers."""
    parts, position = [], 0
    for start, end, label in find_secrets(text):
        parts += [text[position:start], f"[REDACTED:{label}]", "\n" * text.count("\n", start, end)]
        position = end
    return "".join(parts) + text[position:] if parts else text


def redact_data(data: Any) -> Any:
    """Return JSON-like `data` with every string redacted, except the content of images."""
    if isinstance(data, str):
        return redact_text(data) if len(data) >= heuristics.MIN_DISTINCTIVE_LENGTH else data
    if isinstance(data, dict):
        is_image = data.keys() == {"media_type", "data"} and str(data["media_type"]).startswith("image/")
        return data if is_image else {redact_data(key): _redact_item(key, item) for key, item in data.items()}
    return [redact_data(item) for item in data] if isinstance(data, list | tuple) else data


def find_labels(data: bytes) -> set[str]:
    return {secret.label for secret in find_secrets(decode_text(data) + "\n")}


class StreamRedactor:
    """Redact text that arrives in chunks, by buffering whatever could be the start of a secret."""

    def __init__(self) -> None:
        self._buffer = ""

    def redact_chunk(self, chunk: str) -> str:
        """Add `chunk`, and return the redacted text that later chunks cannot affect."""
        text = self._buffer + chunk
        split_index = max(text.rfind(" "), text.rfind("\n")) + 1
        if (header_index := text.rfind("-----BEGIN")) >= 0 and not re.search(r"-----END.*-----\s", text[header_index:]):
            split_index = min(split_index, header_index)
        while (earlier_index := _find_incomplete_secret(text, split_index)) < split_index:
            split_index = earlier_index
        self._buffer = text[split_index:]
        return redact_text(text[:split_index])

    def flush_buffer(self) -> str:
        text, self._buffer = self._buffer, ""
        return redact_text(text)


def _find_incomplete_secret(text: str, split_index: int) -> int:
    """Return the start of a secret, or of its key, that may span `split_index` of `text`; else `split_index`."""
    if aws_key := re.search(AWS_NAME + r"\W{0,12}$", text[:split_index]):
        return aws_key.start()
    for value, _, visibility in _get_secret_values():
        if visibility is Visibility.HIDDEN_IN_CONTEXT and (key := _match_credential_key(text, split_index)):
            return key.start()
        for start in range(max(0, split_index - len(value) + 1), split_index) if " " in value or "\n" in value else ():
            if value.startswith(text[start : start + len(value)]):
                return start
    return split_index


def _redact_item(key: Any, item: Any) -> Any:
    """Return the redacted dictionary value `item`, for which `key` is the context."""
    if isinstance(item, str) and isinstance(key, str) and len(key) < 100 and classify_name(key) is NameKind.CREDENTIAL:
        for text, label, _ in _get_secret_values():
            if item == text and label not in _get_allowed_labels():
                return f"[REDACTED:{label}]"
    return redact_data(item)


def _get_allowed_labels() -> set[str]:
    return _scope_allowed_labels.get(_process_allowed_labels)


def _get_secret_values() -> tuple[SecretValue, ...]:
    return _read_environment() + _registered_values


def _register_values(values: Iterable[SecretValue]) -> None:
    global _registered_values
    with _registration_lock:
        _registered_values = _add_variants(values, _registered_values)


@cache
def _read_environment() -> tuple[SecretValue, ...]:
    return _add_variants(_select_secrets((name, name, value.strip()) for name, value in os.environ.items()), ())


def _find_file_values(path: str, data: bytes) -> list[SecretValue]:
    return list(dict.fromkeys(_select_secrets(extract_values(path, data))))


def _select_secrets(candidates: Iterable[tuple[str, str, str]]) -> Iterator[SecretValue]:
    """Yield those of `candidates`, each a (label, key, value), that are secrets."""
    for label, key, value in candidates:
        if (visibility := classify_value(key, value)) is not Visibility.VISIBLE and not is_sample_key(value):
            yield SecretValue(value, re.sub(r"[^\w-]", "_", label), visibility)


def _add_variants(values: Iterable[SecretValue], existing: tuple[SecretValue, ...]) -> tuple[SecretValue, ...]:
    """Return `existing` plus `values` with either line ending, both plain and escaped as in a tool call's JSON."""
    spellings = (
        value._replace(text=spelling)
        for value in values
        for text in (value.text, value.text.replace("\n", "\r\n"))
        for spelling in (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
        if spelling not in f"[REDACTED:{value.label}]"  # otherwise redacted text would contain a secret
    )
    return tuple(dict.fromkeys([*existing, *spellings]))


def _find_secret_values(text: str) -> Iterator[SecretMatch]:
    for value, label, visibility in _get_secret_values():
        start = -1
        while (start := text.find(value, start + 1)) >= 0:
            if visibility is Visibility.HIDDEN or _is_credential_context(text, start, start + len(value)):
                yield SecretMatch(start, start + len(value), label)


def _is_credential_context(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is a credential key's value, a URL's password or a line of its own."""
    if re.match(r"[\w(]|\.\w", text[end : end + 2]):
        return False
    is_whole_line = text[start - 1 : start] in ("", "\n") and text[end : end + 1] in ("\r", "\n")
    if is_whole_line and end - start >= MIN_STANDALONE_LENGTH and not text[start:end].isdigit():
        return True
    if _match_credential_key(text, start):
        return True
    return bool(re.compile(FIELDS_BEFORE_PASSWORD).search(text, max(0, start - MAX_CONTEXT_CHARS), start))


def _match_credential_key(text: str, end: int) -> re.Match[str] | None:
    """Match the secret-named key whose value starts at index `end` of `text`."""
    match = re.compile(KEY_BEFORE_VALUE).search(text, max(0, end - MAX_CONTEXT_CHARS), end)
    return match if match and classify_name(match["key"]) in (NameKind.CREDENTIAL, NameKind.PROBABLE) else None
