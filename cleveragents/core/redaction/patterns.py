"""Find credentials that have a recognizable format."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from cleveragents.core.redaction.heuristics import LOOPBACK_HOST, MIN_DISTINCTIVE_LENGTH, is_identifier

AWS_NAME = "(?i:secret_?access_?key)"
# Each pattern has substrings of which a match must contain one. Searching for those first is much faster.
SECRET_PATTERNS = {
    "private-key": (
        ("PRIVATE KEY",),
        # No part scans past the next run of dashes, so matching takes linear time.
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?=(?:(?!-----)[\s\S]){0,300}?[A-Za-z0-9+/]{32})"
        r"(?:(?:(?!-----)[\s\S]){0,20000}+-----END [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
        r"|(?:\\[nr]|[\sA-Za-z0-9+/=])++)",
    ),
    "api-key": (
        ("sk-",),
        r"sk-(?:(?:ant|proj|or|svcacct|admin)-[\w-]{16,}|(?=[\w-]{0,12}[A-Za-z0-9]{20})(?=[\w-]{0,60}\d)[\w-]+)",
    ),
    "aws-key": (("AKIA", "ASIA"), r"A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])"),
    "aws-secret": (("t_access_key", "T_ACCESS_KEY", "tAccessKey"), AWS_NAME + r"\W{1,12}(?P<secret>[A-Za-z0-9+/]{40})"),
    "github-token": (("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"), r"gh[pousr]_\w{30,}|github_pat_\w{30,}"),
    "gitlab-token": (("glpat-",), r"glpat-[\w.-]{20,}"),
    "slack-token": (("xox",), r"xox[abeprs]-[\w-]{15,}"),
    "slack-webhook": (("hooks.slack.com",), r"hooks\.slack\.com/services/(?P<secret>T\w+/B\w+/\w{20,})"),
    "stripe-key": (("k_live_",), r"[sr]k_live_\w{16,}"),
    "google-key": (("AIza",), r"AIza[\w-]{35}"),
    "package-token": (("npm_", "pypi-", "hf_"), r"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{50,}|hf_[A-Za-z0-9]{34,}"),
    "jwt": (("eyJ",), r"(?<![_-])eyJ[\w-]{10,}+\.eyJ[\w-]{10,}+\.[\w-]{10,}"),
}
REQUIRED_SUBSTRINGS = [substring for substrings, _ in SECRET_PATTERNS.values() for substring in substrings]
# A key starts a word. Just before it may come the end of an escape: JSON's, a terminal's or a URL's.
WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=[\[\d][mK])|(?<=%[23][0-9A-F]))"
SAMPLE_KEY = re.compile(r"[-_][xX]{3,}$|(?i:[-_]your[-_])|EXAMPLE(KEY)?$")
# The start of the payload of jwt.io's sample tokens: {"sub":"1234567890","name":"John Doe"
SAMPLE_JWT_PAYLOAD = ".eyJzdWIiOiIxMjM0NTY3ODkwIiwibmFtZSI6IkpvaG4gRG9lI"
URL_PASSWORD = r"://(?P<user>[^\s:/@'\"\\\[]{0,200}+):(?P<secret>[^\s/@'\"\\]{3,300}+)@(?P<host>\[::1\]|[\w.-]{0,100})"
SAMPLE_HOST = r"(.*\.)?(example(\.\w+)?|invalid)|host(name)?"
# What documentation and code use instead of a real password.
PLACEHOLDER_PASSWORD = (
    r"(?i)[<{\[(].*|[$#][{(].*|\$[a-z_]+|%[sv(].*|%\w+%|[x.*]+|\d{2,5}[?#,;].*|(my|your)[_-].*"
    r"|(my|your|test|db|api|access)?[_-]?(pass(word|wd)?|pwd|secret|token|key)(123)?"
    r"|postgres|guest|root|test|user|admin|changeme|example|foo|bar|baz"
)


class SecretMatch(NamedTuple):
    start: int
    end: int
    label: str  # a variable's name, or a kind and a fingerprint; never the value


def find_pattern_matches(text: str) -> Iterator[SecretMatch]:
    """Yield the credentials in `text` that match `SECRET_PATTERNS` or are URL passwords, except documented examples."""
    for kind, (substrings, pattern) in (
        SECRET_PATTERNS.items() if any(map(text.__contains__, REQUIRED_SUBSTRINGS)) else ()
    ):
        if any(map(text.__contains__, substrings)):
            anchored = pattern if kind in ("private-key", "aws-secret") else f"{WORD_START}(?:{pattern})"
            matches = re.finditer(anchored, text, re.ASCII)
            yield from (_create_secret(kind, match) for match in matches if not is_sample_key(match[0]))
    yield from find_url_passwords(text)


def find_url_passwords(text: str) -> Iterator[SecretMatch]:
    """Yield the passwords of the URLs in `text`, except placeholders and weak passwords for a loopback host."""
    if "://" in text and "@" in text:
        matches = re.finditer(URL_PASSWORD, text)
        yield from (_create_secret("url-password", match) for match in matches if not _is_sample_url(match))


def is_sample_key(key: str) -> bool:
    """Return whether `key` is a placeholder or an example from a vendor's documentation."""
    return bool(SAMPLE_KEY.search(key)) or SAMPLE_JWT_PAYLOAD in key


def _is_sample_url(match: re.Match[str]) -> bool:
    password, host = match["secret"], match["host"]
    if password == match["user"] or re.fullmatch(PLACEHOLDER_PASSWORD, password):
        return True
    if re.fullmatch(LOOPBACK_HOST, host):
        return len(password) < MIN_DISTINCTIVE_LENGTH or is_identifier(password.removesuffix("!"))
    return bool(re.fullmatch(SAMPLE_HOST, host) and re.fullmatch("[a-z]{1,10}", password))


def _create_secret(kind: str, match: re.Match[str]) -> SecretMatch:
    group = "secret" if "secret" in match.re.groupindex else 0
    # A short password could be guessed from its own hash, so the fingerprint is too short to confirm a guess.
    digest = hashlib.sha256(re.sub(r"\\[nr]|\s", "", match[group]).encode(errors="replace")).hexdigest()
    return SecretMatch(*match.span(group), f"{kind}-{digest[: 4 if kind == 'url-password' else 8]}")
