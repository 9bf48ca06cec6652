"""Extract the values of secret-named keys from configuration files.

One tolerant scanner serves dotenv, shell, JSON, YAML, TOML, INI, properties and XML. A parser per format would reject
a malformed file, skip commented-out credentials, and return only the decoded value, not the text that `cat` prints.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto

from cleveragents.core.redaction.heuristics import NameKind, classify_name, is_identifier
from cleveragents.core.redaction.patterns import find_pattern_matches, find_url_passwords

MAX_FILE_BYTES = 1024 * 1024
# The path patterns apply to a lowercase path.
DEPENDENCY_PATH = r"(^|/)(node_modules|site-packages|vendor|locales?|i18n|translations)/|[-.]lock(\.\w+)?$"
SOURCE_SUFFIX = r"\.(py|rb|php|[cm]?[jt]sx?|exs?|go|rs|java|kts?|gradle|swift|cs|c|h|cpp|lua|pl|dart|tf)$"
CONFIG_NAME = (
    r"\.(json[c5]?|ya?ml|toml|ini|cfg|conf|cnf|properties|xml|(ba|z)?sh)(\.(bak|old|orig))?$|config$|^\.[^.]+$"
)
CREDENTIAL_FILE = (
    r"(^|/)([._]?(env|envrc|flaskenv|npmrc|yarnrc|pypirc|netrc|pgpass|my\.cnf|dev\.vars|s3cfg|git-credentials)([._-][^/]*)?"
    r"|[^/]*\.(env|tfvars)|auth\.json|([^/]*[._-])?(secrets?|credentials?|local)([._-][^/]*)?)$|(^|/)\.?secrets/[^/]+$"
)
KEY = (
    r"(?<![\w.-])-{0,2}(?P<key>[\w.][\w.-]{0,100}+)"
    r"""(?:["']?\]?[ \t]{0,80}+(?:=>|[:?]?=|:)|(?P<xml>>))[ \t]{0,80}+"""
    r"""|define\([ ]?["'](?P<constant>\w{1,100})["'],[ ]?"""
)
QUOTED_VALUE = (
    r'(?s)"""(.{0,20000}?)"""|' + r"'''(.{0,20000}?)'''"
    r"""|"((?:[^"\\]|\\.){0,20000}+)"(?!\w)|'((?:[^']|''|'\\''){0,20000}+)'(?!\w)"""
)


class FileKind(Enum):
    OTHER = auto()
    SOURCE = auto()  # settings in a programming language, where only string literals are values
    CONFIG = auto()
    CREDENTIALS = auto()


def classify_file(path: str) -> FileKind:
    path = path.lower()
    name = path.rpartition("/")[2]
    if re.search(DEPENDENCY_PATH, path) or name.endswith((".md", ".rst", ".html", ".css", ".pub")):
        return FileKind.OTHER
    if re.search(SOURCE_SUFFIX, name):
        return FileKind.SOURCE if re.search("setting|config|secret|credential|env|local|key", name) else FileKind.OTHER
    if re.search(CREDENTIAL_FILE, path) or _is_key_file(path):
        return FileKind.CREDENTIALS
    return FileKind.CONFIG if re.search(CONFIG_NAME, name) else FileKind.OTHER


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-16 if it has that byte order mark or starts with ASCII in UTF-16, otherwise as UTF-8."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if match := re.match(rb"(?:[\t-~]\0){8}|((?:\0[\t-~]){8})", data):
        return data.decode("utf-16-be" if match[1] else "utf-16-le", errors="replace")
    return data.decode("utf-8-sig", errors="replace")


def extract_values(path: str, data: bytes) -> Iterator[tuple[str, str, str]]:
    """Yield (label, key, value) for each candidate secret in the first `MAX_FILE_BYTES` of `data`.

    A value is yielded both as written and as decoded. Binary files and files of `FileKind.OTHER` yield nothing.
    """
    if (kind := classify_file(path)) is FileKind.OTHER or "\0" in decode_text(data[:1024]):
        return
    if len(data) > MAX_FILE_BYTES and kind is not FileKind.CREDENTIALS:
        return
    text = decode_text(data[:MAX_FILE_BYTES]).replace("\r\n", "\n").replace("\r", "\n")
    name = path.rpartition("/")[2]
    if re.fullmatch(r"[^\s=:]+=*", text.strip()) and (_is_key_file(path.lower()) or "secrets/" in path):
        yield name, "secret" if classify_name(name) is NameKind.CREDENTIAL else "key", text.strip()
        return
    if name.endswith("netrc"):
        for quoted, unquoted in re.findall(r'(?<!\S)password\s+(?:"([^"\n]*)"|(\S+))', text):
            yield "password", "password", quoted or unquoted
    if name.endswith("pgpass"):
        yield from (("password", "password", value) for value in re.findall(r"(?m)^(?:[^:\n]*+:){4}(.+)", text))
    for start, end, label in find_pattern_matches(text):
        if label.startswith("private-key"):  # a command can print the body without the header
            yield from ((label, "key", line) for line in re.findall(r"[A-Za-z0-9+/]{40,}", text[start:end]))
    yield from ((label, "password", text[start:end]) for start, end, label in find_url_passwords(text))
    user_names = set(re.findall(r"""(?im)user(?:_?name)?["']? ?[:=] ?["']?([\w-]+)["']?,?$""", text))
    for key, value in _scan_assignments(text, kind):
        if value not in user_names or not is_identifier(value):  # a password equal to the user name is a default
            yield key, key, value
        if "\n" in value:
            yield from ((key, key, line) for line in _split_value(value))


def _is_key_file(path: str) -> bool:
    """Return whether the lowercase `path` names a file that may hold only a key, such as master.key or .vault_pass."""
    name = path.rpartition("/")[2].removesuffix(".txt")
    is_secret_name = "." not in name[1:] and classify_name(name) is not NameKind.PUBLIC and name != "auth"
    return is_secret_name or name.endswith((".key", ".pem", ".secret", ".token"))


def _scan_assignments(text: str, kind: FileKind) -> Iterator[tuple[str, str]]:
    """Yield (key, value) for each assignment in `text` to a key whose name is not public."""
    pattern, position = re.compile(KEY), 0
    while match := pattern.search(text, position):
        key, position = match["key"] or match["constant"], match.end()
        if classify_name(key) is NameKind.PUBLIC:
            continue
        if quoted := re.compile(QUOTED_VALUE).match(text, position):
            if "\n" in quoted[0] and not _starts_statement(text, match):
                continue  # the quotation mark ends a string that contains the key
            values = _decode_quoted(quoted)
        elif kind is FileKind.SOURCE:
            continue
        else:
            values, position = _read_unquoted(text, match)
        if kind is FileKind.SOURCE and classify_name(key) is not NameKind.CREDENTIAL:
            values = [value for value in values if not is_identifier(value)]
        yield from ((key, value.strip()) for value in values)


def _decode_quoted(match: re.Match[str]) -> list[str]:
    """Return the string literal that matched `QUOTED_VALUE`, as written and with its escapes resolved."""
    raw = match[match.lastindex or 0]
    if match[0].startswith("'"):
        return [raw, raw.replace("'\\''", "'").replace("''", "'")]
    with suppress(ValueError):
        return [raw, json.loads(f'"{raw}"', strict=False)]
    return [raw, re.sub(r"""\\([$`"\\])""", r"\1", raw)]


def _read_unquoted(text: str, key: re.Match[str]) -> tuple[list[str], int]:
    """Return the spellings of the unquoted value after `key`, and the index in `text` where it ends."""
    start = key.end()
    prefix = _get_line_prefix(text, key.start())
    if key["xml"]:
        value = _match_text(r"[^<>\n]*+(?=</)", text[start : start + 1000], 0)
        return [value], start + len(value)
    if not _starts_statement(text, key):
        value = _match_text(r"""[^\s,;&}"'<]*""", text, start)  # inside a line, as in a connection string
        return [value] if "=" in key[0] or prefix.rstrip().endswith(("{", ",")) else [], start + len(value)
    if header := _match_text(r"[|>][-+\d]{0,2}[ \t]*(#.*)?(?=\n)", text, start):  # a YAML block scalar
        block = _match_text(rf"(\n+[ \t]{{{len(prefix) + 1},}}+.*)*", text, start + len(header))
        return [block, re.sub(r"\n[ \t]+", "\n", block)], start + len(header) + len(block)
    line = _match_text(r"(.*\\\n)*.*", text, start)
    if line.strip() in ("{", "[") or re.match(r"""\{\s*["']?[\w-]+["']?\s*[:=]|\[\s*["'{]|`.*`|![a-zA-Z]+ """, line):
        return [], start  # a nested structure, a command substitution or a YAML tag
    if line.startswith("#") and key[0][-1] in " \t":
        return [], start + len(line)
    value = re.split(r"[ \t](?:[#;]|[A-Z_]{2,100}=\S)|; ", line, maxsplit=1)[0]
    return [value, re.sub(r"\\\n[ \t]*|\\(.)", r"\1", value)], start + len(value)


def _starts_statement(text: str, key: re.Match[str]) -> bool:
    """Return whether only indentation, a comment or list marker, a keyword or an npm registry precedes `key`."""
    prefix = _get_line_prefix(text, key.start())
    return bool(re.fullmatch(r"[\s#;-]*+((export|set|declare -x|readonly|ENV) +|//\S*:)?", prefix))


def _get_line_prefix(text: str, index: int) -> str:
    return text[max(0, index - 200) : index].rpartition("\n")[2]


def _split_value(value: str) -> Iterator[str]:
    """Return the lines of a multi-line `value` that are secret alone, since a command can print single lines."""
    lines = (line.strip().removesuffix("\\") for line in value.splitlines())
    return (line for line in lines if len(line) >= 8 and not re.match(r"""-----|["']?[\w-]+["']?: """, line))


def _match_text(pattern: str, text: str, start: int) -> str:
    return match[0] if (match := re.compile(pattern).match(text, start)) else ""
