"""The YAML that this program generates, written and read with libyaml. YAML 1.1 and 1.2 give it the same values."""

import re
from functools import cache, lru_cache
from typing import Any

lazy import yaml

MAX_NODE_COUNT = 200_000  # counting each use of an alias
MAX_NESTING_DEPTH = 50
UNLIMITED_WIDTH = 2**30
# Strings that some YAML parser would read as another type.
NEEDS_QUOTES_PATTERN = re.compile(
    r"(?i)y|n|yes|no|on|off|true|false|null|\.inf|\.nan|[\d.:_][\d.:_e+-]*|0[xob]\w*|[-+?:].*"
)
# libyaml rejects surrogates, escapes emoji, and puts text with a tab or a trailing space on one quoted line.
LIBYAML_ESCAPED_PATTERN = re.compile(r"[\ud800-\udfff\U00010000-\U0010ffff\t]| \n|\n.* \Z")
KEYWORD_VALUES = {"null": None, "true": True, "false": False}
NUMBER_PATTERN = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+(?:e[-+][0-9]+)?|e[-+][0-9]+)?")
# All other scalars that some YAML version reads as non-strings: numbers, dates, special keys and keyword variants.
AMBIGUOUS_SCALAR_PATTERN = re.compile(
    r"(?i)|~|=|<<|null|true|false|[-+]?(\.inf|\.nan|0[xob][0-9a-f_]+|[0-9_.:]+(e[-+]?[0-9]+)?)|[0-9]{4}-[0-9].*"
)
# YAML 1.1 treats three of these as line breaks, and the versions differ on tabs and byte order marks.
UNSUPPORTED_CHAR_PATTERN = re.compile("[\t\x85\u2028\u2029\ufeff]")
# libyaml accepts a comment directly after a block scalar's header. YAML 1.2 requires a space there.
HEADER_COMMENT_PATTERN = re.compile(r"[|>][-+0-9]{0,2}#")


class UnsupportedYamlError(Exception):
    """libyaml cannot handle the text. `yaml_files.parse_yaml` gives its value or its error."""


def dump_yaml(data: Any) -> str:
    """Return `data` in block style, with no folded lines. PyYAML's slower emitter writes what libyaml would escape."""
    options: dict[str, Any] = {"allow_unicode": True, "sort_keys": False, "width": UNLIMITED_WIDTH}
    try:
        return str(yaml.dump(data, Dumper=_create_dumper(yaml.CSafeDumper), **options))
    except UnsupportedYamlError:
        return str(yaml.dump(data, Dumper=_create_dumper(yaml.SafeDumper), **options))


@cache
def _create_dumper(base: Any) -> Any:
    def represent_text(dumper: Any, text: str) -> Any:
        if base is yaml.CSafeDumper and LIBYAML_ESCAPED_PATTERN.search(text):
            raise UnsupportedYamlError
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, _select_style(text))

    def choose_scalar_style(dumper: Any) -> Any:
        return "|" if dumper.event.style == "|" else base.choose_scalar_style(dumper)

    methods = {"ignore_aliases": lambda dumper, data: True, "choose_scalar_style": choose_scalar_style}
    dumper_class: Any = type("Dumper", (base,), methods)
    dumper_class.add_representer(str, represent_text)
    return dumper_class


def _select_style(text: str) -> str | None:
    is_trimmed = "\n" in text and not text[0].isspace() and not text.endswith("\n\n")
    if is_trimmed and text.replace("\n", "").replace("\t", "").isprintable():
        return "|"
    if not text.isprintable():
        return '"'
    return "'" if NEEDS_QUOTES_PATTERN.fullmatch(text) else None


def parse_simple_yaml(text: str) -> Any:
    """Parse `text`, or raise UnsupportedYamlError. libyaml implements YAML 1.1, so scalars are resolved here."""
    has_unsupported_char = "\t" in text if text.isascii() else UNSUPPORTED_CHAR_PATTERN.search(text)
    if not yaml.__with_libyaml__ or has_unsupported_char or HEADER_COMMENT_PATTERN.search(text):
        raise UnsupportedYamlError
    next_event, scalar_event = yaml.CBaseLoader(text).get_event, yaml.ScalarEvent
    items: list[Any] = []
    stack: list[list[Any]] = []
    try:
        for _ in range(MAX_NODE_COUNT):
            event: Any = next_event()
            event_type = type(event)
            if event_type is scalar_event:
                if event.anchor or event.tag:
                    break
                items.append(event.value if event.style else _parse_plain_scalar(event.value))
            elif event_type is yaml.MappingStartEvent or event_type is yaml.SequenceStartEvent:
                if event.anchor or event.tag or len(stack) == MAX_NESTING_DEPTH:
                    break
                stack.append(items)
                items = []
            elif event_type is yaml.SequenceEndEvent:
                stack[-1].append(items)
                items = stack.pop()
            elif event_type is yaml.MappingEndEvent:
                mapping = dict(zip(items[::2], items[1::2], strict=True))
                if 2 * len(mapping) < len(items):
                    break  # duplicate key
                items = stack.pop()
                items.append(mapping)
            elif event_type is yaml.StreamEndEvent and len(items) == 1:
                return items[0]
            elif event_type in (yaml.AliasEvent, yaml.StreamEndEvent) or getattr(event, "version", None):
                break
    except yaml.YAMLError, TypeError, ValueError:
        pass
    raise UnsupportedYamlError


@lru_cache(maxsize=2048)
def _parse_plain_scalar(text: str) -> Any:
    if text in KEYWORD_VALUES:
        return KEYWORD_VALUES[text]
    if number := NUMBER_PATTERN.fullmatch(text):
        return float(text) if number[1] else int(text)
    if AMBIGUOUS_SCALAR_PATTERN.fullmatch(text):
        raise UnsupportedYamlError
    return text
