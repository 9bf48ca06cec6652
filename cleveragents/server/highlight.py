"""Syntax-highlighted diffs of two blobs. Results are data, never markup: the review page renders them as text nodes."""

import os
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, pairwise, takewhile
from typing import Literal

import pygit2
from pydantic import BaseModel
from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename

from cleveragents.api.patches import redact_hunk_header
from cleveragents.core.redaction import redact_text

MAX_FILE_BYTES = 4 * 2**20
MAX_CONTEXT_LINES = 2**16 - 1  # pygit2 truncates the value to 16 bits
MAX_LINE_CHARS = 2000  # longer lines indicate a minified file, which can take minutes to lex
MAX_FULL_LEX_LINES = 1500  # if a hunk ends after this line, each hunk is lexed separately
HIGHLIGHT_TIMEOUT_SECONDS = 3  # after the timeout, the remaining lines are plain text
TOKEN_STYLES = {
    token.Comment.Preproc: "keyword",
    token.Comment.PreprocFile: "string",
    token.Comment: "comment",
    token.Keyword.Constant: "constant",
    token.Keyword: "keyword",
    token.Operator.Word: "keyword",
    token.String: "string",
    token.Number: "constant",
    token.Name.Builtin: "constant",
    token.Name.Attribute: "constant",
    token.Name.Constant: "constant",
    token.Name.Function: "name",
    token.Name.Class: "name",
    token.Name.Decorator: "name",
    token.Name.Exception: "name",
    token.Name.Tag: "tag",
    token.Generic.Heading: "name",
    token.Generic.Subheading: "name",
}

Segment = tuple[str, str]  # space-separated styles, text
DiffLine = tuple[int | None, int | None, list[Segment]]  # old line number, new line number, segments
LineMap = dict[int, list[Segment]]  # segments by line number


class Hunk(BaseModel):
    heading: str
    lines: list[DiffLine]


class HighlightedDiff(BaseModel):
    hunks: list[Hunk] = []
    left_out: Literal["binary", "too large"] | None = None


def highlight_diff(old: bytes, new: bytes, path: str, use_color: bool, has_full_context: bool) -> HighlightedDiff:
    if max(len(old), len(new)) > MAX_FILE_BYTES:
        return HighlightedDiff(left_out="too large")
    patch = pygit2.Patch.create_from(old, new, context_lines=MAX_CONTEXT_LINES if has_full_context else 3)
    if patch.delta.is_binary:
        return HighlightedDiff(left_out="binary")
    has_line_ending_change = bool(old and new) and (b"\r\n" in old) != (b"\r\n" in new)
    lexer = _find_lexer(os.path.basename(path)) if use_color else None
    deadline = time.monotonic() + HIGHLIGHT_TIMEOUT_SECONDS
    hunk_rows = [[(row.old_lineno, row.new_lineno, row.origin) for row in hunk.lines] for hunk in patch.hunks]
    sides, texts = [], [redact_text(content.decode(errors="replace")) for content in (old, new)]
    for side, (text, origins) in enumerate(zip(texts, ("-", "+ "), strict=True)):
        lines = (text if has_line_ending_change else text.replace("\r\n", "\n")).split("\n")
        line_numbers = [[row[:2][side] for row in rows if row[2] in origins] for rows in hunk_rows]
        sides.append(_highlight_lines(lines, [(run[0], run[-1]) for run in line_numbers if run], lexer, deadline))
    hunks = []
    for hunk, rows in zip(patch.hunks, hunk_rows, strict=True):
        heading = redact_hunk_header(hunk.header.strip(), texts[0])
        hunks.append(Hunk.model_construct(heading=heading, lines=_build_diff_lines(rows, *sides)))
    return HighlightedDiff.model_construct(hunks=hunks)


def _build_diff_lines(rows: list[tuple[int, int, str]], old: LineMap, new: LineMap) -> list[DiffLine]:
    lines: list[DiffLine] = []
    unterminated_lines = []
    for old_number, new_number, origin in rows:
        if origin == "-":
            lines.append((old_number, None, old[old_number]))
        elif origin in "+ ":
            lines.append((old_number if origin == " " else None, new_number, new[new_number]))
        else:
            unterminated_lines.append(lines[-1][2])
    runs = [list(run) for _, run in groupby(lines, lambda line: (line[0] is None, line[1] is None))]
    for removed, added in pairwise(runs):
        if removed[0][1] is None and added[0][0] is None and len(removed) == len(added):
            for removed_line, added_line in zip(removed, added, strict=True):
                _mark_difference(removed_line[2], added_line[2])
    for segments in unterminated_lines:
        segments.append(("remark", "no line break at the end"))
    return lines


def _highlight_lines(lines: list[str], spans: list[tuple[int, int]], lexer: Lexer | None, deadline: float) -> LineMap:
    """Return the segments of each line in `spans`, by line number."""
    segments_by_line: LineMap = {}
    if spans and spans[-1][1] <= MAX_FULL_LEX_LINES:  # lex from line 1, to recognize multiline strings
        spans = [(1, spans[-1][1])]
    for first, last in spans:
        span_lines = lines[first - 1 : last]
        if lexer and max(map(len, span_lines)) <= MAX_LINE_CHARS:
            segments_by_line.update(enumerate(_tokenize_lines(lexer, "\n".join(span_lines) + "\n", deadline), first))
        for number, line in enumerate(span_lines, first):
            # Fall back to plain text if the lexer altered the line: a reviewer must see the exact content.
            if number not in segments_by_line or "".join(text for _, text in segments_by_line[number]) != line:
                segments_by_line[number] = [("", line)]
    return segments_by_line


def _tokenize_lines(lexer: Lexer, text: str, deadline: float) -> Iterator[list[Segment]]:
    line: list[Segment] = []
    for _, token_type, value in lexer.get_tokens_unprocessed(text):
        style = _get_token_style(token_type)
        for index, part in enumerate(value.split("\n")):
            if index:
                yield line
                line = []
                if time.monotonic() > deadline:
                    return
            if line and line[-1][0] == style:
                line[-1] = style, line[-1][1] + part
            elif part:
                line.append((style, part))


def _mark_difference(old_segments: list[Segment], new_segments: list[Segment]) -> None:
    """Add the `changed` style, in place, to the text between the common prefix and suffix of two lines."""
    texts = ["".join(text for _, text in segments) for segments in (old_segments, new_segments)]
    words = [re.findall(r"\w+|.", text, re.DOTALL) for text in texts]
    prefix_length = _measure_common_prefix(*words)
    max_suffix_length = min(map(len, texts)) - prefix_length
    suffix_length = min(_measure_common_prefix(words[0][::-1], words[1][::-1]), max_suffix_length)
    if len(texts[0][:prefix_length].strip()) + suffix_length < min(len(text.strip()) for text in texts) / 3:
        return  # the lines are too dissimilar
    for segments, line_text in zip((old_segments, new_segments), texts, strict=True):
        split_segments, position = [], 0
        for style, text in segments:
            left, right = max(0, prefix_length - position), max(0, len(line_text) - suffix_length - position)
            changed_segment = f"{style} changed".strip(), text[left:right]
            split_segments += [(style, text[:left]), changed_segment, (style, text[right:])]
            position += len(text)
        segments[:] = [segment for segment in split_segments if segment[1]]


def _measure_common_prefix(old_words: list[str], new_words: list[str]) -> int:
    """Return the number of characters in the leading words that both lists share."""
    equal_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(old_words, new_words, strict=False))
    return sum(len(word) for word, _ in equal_pairs)


@lru_cache(maxsize=1000)
def _find_lexer(filename: str) -> Lexer | None:
    lexer_class = find_lexer_class_for_filename(filename)
    return lexer_class() if lexer_class else None


@lru_cache(maxsize=1000)
def _get_token_style(token_type: token._TokenType) -> str:
    return next((style for parent, style in TOKEN_STYLES.items() if token_type[: len(parent)] == parent), "")
