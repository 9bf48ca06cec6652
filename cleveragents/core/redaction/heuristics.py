"""Classify a variable's name and value as a secret, an identifier or a placeholder."""

import os
import re
from enum import Enum, auto
from functools import lru_cache

MIN_DISTINCTIVE_LENGTH = 8
MIN_SECRET_LENGTH = 3
WORD = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+"
# Letter sequences that English words seldom contain.
RARE_LETTERS = (
    r"[^aeiouy]{5}|q[^ul]|[^aeioubdn]j|j[^aeious]|[^aeioun][xz]|[vz][^aeiouyz]|x[^aeiouycpt]|[^aeiou]{2}(?:v|(?<!p)w)$"
)
MAX_IRREGULARITY_SCORE = 2
LOOPBACK_HOST = r"(?i:(?:[\w.-]+\.)?localhost|127(?:\.\d{1,3}){3}|0\.0\.0\.0|\[::1\]|host\.docker\.internal)"

# The name patterns apply to the output of `_to_snake_case`.
PASSWORD_WORD = r"[a-z]*(password|passwd|passphrase)s?|(db|pg|ssh|store|key)?pass|(?<=_)pwd?"
CREDENTIAL_WORD = (
    rf"{PASSWORD_WORD}|[a-z]*(token|secret)s?|[a-z]*apikeys?|redis(cli)?_auth"
    r"|(api|secret|access|private|encryption|signing|master|license|auth|jwt)_?keys?"
)
AMBIGUOUS_WORD = r"key|pat|credentials?|auth|dsn|salt|pepper"
NAME_SUFFIX = r"(_(\d+|prod|production|staging|dev|test|local|live|old|new|base|value))*$"
PUBLIC_NAME = (
    r"_(file|path|dir|sock|command|url|name|type|mode|method|backend|env|tokens|secrets|user|username|host|domain"
    r"|region|provider|algorithm|key_id|client_id|fingerprint|arn|issuer|audience)$|^git_config_key"
    r"|(^|_)(partition|sort|cache|range|foreign|routing|idempotency|public|publishable)_key(_\d+)?$"
)
# Names that usually describe a credential and do not hold one, such as TOKEN_HEADER and USE_PASSWORD.
ATTRIBUTE_NAME = (
    r"_(id|header|prefix|suffix|field|column|param|label|template|policy|scopes?|endpoint|uri|route|class|model|table"
    r"|length|size|limit|count|ttl|timeout|lifetime|expiry|expiration|version|format|encoding|scheme|strategy|store"
    r"|storage|source|location|hasher|encoder|regex|pattern|cookie|cmd|helper|ref|enabled|required|at|in|seconds)$"
    r"|^(max|min|num|use|enable|disable|require|allow|has|is|show|forgot)_|(^|_)(pad|eos|bos|unk|sep|cls|mask)_token$"
)
TEMPLATE_VALUE = (
    r"(?s).*(\$\{.*\}|\{\{.*\}\}).*|\$\(.*\)|\$[A-Z_][A-Z0-9_]*|\$[a-z_]+|<[^<>]*>|\{\w*\}|\[[\w :-]*\]|#\{.*\}"
    r"|%\w+%|%(\(\w+\))?s|%env\(.*|(op|vault)://.*|[\^~]\d+\.[\d.x]+|\d+\.\d+\.\d+"
)
PLACEHOLDER_VALUE = (
    r"(?i)(\w{1,8}[-_])?[x*.]{3,}|.*(?<![a-z])your[-_ ].*|(change|replace)[-_ ]?(me|this|it)([-_ ].*|\d{0,3}!?)"
    r"|((my|your|the|a|an|test|testing|dev|development|local|db|api|access|auth|app|client|jwt|user|admin|root|guest|default"
    r"|example|sample|dummy|fake|placeholder|insert|enter|goes|here|not|no|set|needed|required|optional|todo|tbd"
    r"|password|passwd|pass|pwd|secret|token|key|foo|bar|baz|postgres|postgresql|mysql|mariadb|redis|mongo|rabbitmq"
    r"|minioadmin|minio|ollama|lm-studio|true|false|yes|on|off|null|none|nil|empty|unused|undefined|redacted"
    r"|string|str)[-_ ]?){1,5}(123)?"
)


class NameKind(Enum):
    PUBLIC = auto()  # PARTITION_KEY, TOKEN_FILE, PORT
    AMBIGUOUS = auto()  # STRIPE_KEY, PRIMARY_KEY: the value decides
    PROBABLE = auto()  # DB_PASSWORD_REPLICA
    CREDENTIAL = auto()  # DB_PASSWORD, apiKey


class Visibility(Enum):
    VISIBLE = auto()
    HIDDEN_IN_CONTEXT = auto()  # too common a string to replace everywhere
    HIDDEN = auto()


@lru_cache(maxsize=4096)
def classify_name(name: str) -> NameKind:
    """Return how strongly `name`, in any case convention, implies that its value is a secret."""
    if not re.search(r"(?i)pass|.pw|token|secret|key|pat(?!h)|credential|auth|dsn|salt|pepper|webhook", name):
        return NameKind.PUBLIC
    name = _to_snake_case(name)
    if re.search(r"(^|_)webhook(_url)?$", name):  # the path of the URL is the credential
        return NameKind.AMBIGUOUS
    if re.search(PUBLIC_NAME, name) or not re.search(rf"(^|_)({CREDENTIAL_WORD}|{AMBIGUOUS_WORD})(_|$)", name):
        return NameKind.PUBLIC
    if re.search(ATTRIBUTE_NAME, name):
        return NameKind.AMBIGUOUS
    if re.search(rf"(^|_)({CREDENTIAL_WORD}){NAME_SUFFIX}", name):
        return NameKind.CREDENTIAL
    return NameKind.PROBABLE if re.search(rf"(^|_)({CREDENTIAL_WORD})_", name) else NameKind.AMBIGUOUS


def classify_value(name: str, value: str) -> Visibility:
    """Return where `value`, assigned to the variable or key `name`, must be redacted."""
    kind = classify_name(name)
    if kind is NameKind.PUBLIC or len(value) < MIN_SECRET_LENGTH or is_placeholder(value) or _is_location(value):
        return Visibility.VISIBLE
    if kind is NameKind.AMBIGUOUS and is_identifier(value):
        return Visibility.VISIBLE
    if re.fullmatch("[a-z_-]{1,20}", value) and re.search(ATTRIBUTE_NAME, _to_snake_case(name)):
        return Visibility.VISIBLE  # a name with no word boundaries, such as CSRF_TOKEN_COOKIE=csrftoken
    if is_distinctive(value):
        return Visibility.HIDDEN
    return Visibility.HIDDEN_IN_CONTEXT if kind is NameKind.CREDENTIAL else Visibility.VISIBLE


def is_distinctive(value: str) -> bool:
    """Return whether `value` can be replaced everywhere: it is not short, a plain word, a number or a path."""
    if len(value) < MIN_DISTINCTIVE_LENGTH or re.fullmatch(r"\d{1,10}", value):
        return False
    is_plain_word = re.fullmatch("[a-z]{1,12}", value) and is_identifier(value)
    return not is_plain_word and not os.path.exists(value[:1000].replace("\0", ""))


def is_placeholder(value: str) -> bool:
    """Return whether `value` is a variable reference, a prompt to fill in or a common development default."""
    return len(value) <= 200 and bool(re.fullmatch(TEMPLATE_VALUE, value) or re.fullmatch(PLACEHOLDER_VALUE, value))


def is_identifier(value: str) -> bool:
    """Return whether `value` consists of words, in any case convention, and not of random characters."""
    if len(value) > 200 or not re.fullmatch(r"[\w.,/#~ :-]+", value, re.ASCII) or re.fullmatch(r"\w+:\w+", value):
        return False
    word_lists = [re.findall(WORD, part) for part in re.findall(r"[A-Za-z0-9]+", value)]
    score = sum(_score_irregularity(word, is_whole_part=len(words) == 1) for words in word_lists for word in words)
    return score <= MAX_IRREGULARITY_SCORE


def _score_irregularity(word: str, is_whole_part: bool) -> int:
    """Return a score for the features of `word` that are common in random strings and rare in names."""
    if word.isdigit():
        return 3 if len(word) > 4 else 0 if is_whole_part else 1
    if len(word) <= 2:
        return 0 if is_whole_part or word.lower() in ("id", "at", "by", "to", "of", "is", "in", "on", "db") else 1
    if is_whole_part and len(word) <= 4:
        return 0
    is_acronym = word.isupper() and not is_whole_part
    vowel_count = len(re.findall("[aeiouy]", word := word.lower()))
    length_penalties = [(3, len(word) > 20), (1, len(word) > 14)]
    vowel_penalties = [(1, vowel_count == 0), (2, len(word) >= 8 and vowel_count < len(word) / 4)]
    penalties = [*length_penalties, *vowel_penalties, (1, is_acronym)]
    return sum(penalty for penalty, applies in penalties if applies) + 2 * len(re.findall(RARE_LETTERS, word))


def _is_location(value: str) -> bool:
    """Return whether `value` is a path, or a URL whose only possible secret is a password that a pattern finds."""
    url_pattern = r"[a-z][\w+.:-]*://(?P<userinfo>[^/@]*@)?(?P<host>\[::1\]|[^/:]*)(:\d+)?(?P<path>.*)"
    if url := re.fullmatch(url_pattern, value):
        is_anonymous = not url["userinfo"] or re.fullmatch(LOOPBACK_HOST, url["host"])
        return bool(is_anonymous) and (not url["path"] or is_identifier(re.sub(r"[?=&]", "/", url["path"])))
    return value.startswith(("/", "./", "../", "~/")) and (is_identifier(value) or os.path.exists(value[:1000]))


def _to_snake_case(name: str) -> str:
    return "_".join(re.findall(WORD, name)).lower()
