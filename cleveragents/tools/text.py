"""Editing text while every byte outside the edit stays as it is."""

import codecs
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher

from cleveragents.core.redaction import redact_text
from cleveragents.tools.permissions.paths import ToolCallError
from cleveragents.tools.truncation import reject_new_notices

ENCODING_BY_BOM = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
MULTI_BYTE_ENCODINGS = ("cp932", "gb18030", "cp949", "euc_jp", "cp950", "iso2022_jp")
ISO_2022_ESCAPE_PATTERN = r"\x1b\$[@B()]"  # such a file has only 7-bit bytes, so it is also valid UTF-8
ESCAPED_BYTE_PATTERN = r"[\udc80-\udcff]"
MAX_WESTERN_RUN_BYTES = 3


@dataclass(frozen=True)
class DecodedText:
    content: str
    encoding: str = "utf-8"
    bom: bytes = b""

    @staticmethod
    def from_bytes(data: bytes) -> DecodedText | None:
        """Decode `data`, or return None if it is binary. Undecodable bytes are preserved as surrogate escapes."""
        bom = next((bom for bom in ENCODING_BY_BOM if data.startswith(bom)), b"")
        encoding = ENCODING_BY_BOM.get(bom, "utf-8")
        try:
            content = data[len(bom) :].decode(encoding, "surrogateescape")
        except UnicodeDecodeError:
            return None
        if "\0" in content:
            return None
        # Non-ASCII bytes without any valid UTF-8 sequence are probably cp1252. See `is_encoding_reliable`.
        if not bom and not content.isascii() and data.decode(errors="ignore").isascii():
            return DecodedText(data.decode("cp1252", "surrogateescape"), "cp1252")
        return DecodedText(content, encoding, bom)

    @property
    def is_encoding_reliable(self) -> bool:
        """False if `encoding` only round-trips the bytes, so that non-ASCII characters in `content` may be wrong."""
        if self.bom:
            return True
        invalid_count = len(re.findall(ESCAPED_BYTE_PATTERN, self.content))
        if self.encoding == "utf-8" and not invalid_count:
            return not re.search(ISO_2022_ESCAPE_PATTERN, self.content)
        data = self._encode_content(self.content)
        runs = re.findall(rb"[\x80-\xff]+", data)
        if self.encoding == "utf-8":  # reliable if it is UTF-8 with a few corrupt bytes
            return invalid_count * 2 < sum(map(len, runs)) and not _decode_multi_byte(data)
        # Western text has isolated accented letters. In other scripts, whole words are non-ASCII.
        if all(len(run) == 1 and run >= b"\xc0" for run in runs):
            return True
        return max(map(len, runs)) <= MAX_WESTERN_RUN_BYTES and not _decode_multi_byte(data)

    def encode_edit(self, content: str) -> bytes:
        """Encode the file's new `content`. Raise `ToolCallError` if the write would corrupt or truncate its text."""
        reject_new_notices(self.content, content)
        if not self.is_encoding_reliable:
            self._reject_non_ascii_changes(content)
        return self.bom + self._encode_content(content)

    def encode_rewrite(self, content: str) -> bytes:
        """Encode `content` to replace the whole file, with the file's encoding and line endings."""
        self._reject_lossy_lines(content)
        if "\r" not in content and self.content.count("\r\n") * 2 > self.content.count("\n"):
            content = content.replace("\n", "\r\n")
        return self.encode_edit(content.removeprefix("\ufeff") if self.bom else content)

    def _encode_content(self, content: str) -> bytes:
        try:
            return content.encode(self.encoding, "surrogateescape")
        except UnicodeEncodeError as error:
            character = content[error.start]
            raise ToolCallError(f"The file is in {self.encoding}, which has no {character!r}. Use an escape.") from None

    def _reject_non_ascii_changes(self, content: str) -> None:
        """Permit only the non-ASCII sequences that the file already has, under every encoding that it may be in."""
        cause = "The file is not UTF-8 or UTF-16 and its encoding is unknown"
        if added := _find_non_ascii_runs(content) - _find_non_ascii_runs(self.content):
            raise ToolCallError(
                f"{cause}, so writing {min(added)[:20]!r} could mix two encodings. Use ASCII or escapes, or write "
                "the text with a command that encodes it, such as iconv."
            )
        new_texts = _decode_multi_byte(self._encode_content(content))
        for encoding, old_text in _decode_multi_byte(self._encode_content(self.content)).items():
            if encoding not in new_texts or _find_non_ascii_runs(new_texts[encoding]) - _find_non_ascii_runs(old_text):
                raise ToolCallError(
                    f"{cause}. If it is {encoding}, this change splits a multi-byte character whose second byte is in "
                    "the ASCII range. Use a longer old_text that begins and ends in ASCII text."
                )

    def _reject_lossy_lines(self, content: str) -> None:
        """Reject `content` that copies a line as read_file shows it, with "?" for each undecodable byte."""
        if not re.search(ESCAPED_BYTE_PATTERN, self.content):
            return
        new_lines = set(re.split(r"\r?\n", content))
        for line_number, line in enumerate(re.split(r"\r?\n", self.content), 1):
            if (displayed := replace_surrogates(line)) != line and displayed in new_lines:
                raise ToolCallError(
                    f'Line {line_number} of the file has undecodable bytes, which content would replace with "?". '
                    "Use edit_file, which preserves them."
                )


def _find_non_ascii_runs(text: str) -> set[str]:
    return set(re.findall(r"[^\x00-\x7f]+", text))


def _decode_multi_byte(data: bytes) -> dict[str, str]:
    """Return the text of `data` in each of `MULTI_BYTE_ENCODINGS` in which it is valid."""
    texts = {}
    for encoding in MULTI_BYTE_ENCODINGS:
        with suppress(UnicodeDecodeError):
            texts[encoding] = data.decode(encoding)
    # cp932 decodes its unassigned bytes 0xA0 and 0xFD-0xFF to these private-use characters instead of failing.
    return {encoding: text for encoding, text in texts.items() if not re.search(r"[\uf8f0-\uf8f3]", text)}


def replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def truncate_middle(text: str, max_chars: int) -> str:
    """Return the head and tail of `text`, `max_chars` in total, with a truncation notice between them."""
    if len(text) > max_chars:
        text = redact_text(text)  # before truncation, since half a credential is not recognized
    if len(text) <= max_chars:
        return text
    head_end = max(max_chars, 0) // 2
    tail_start = len(text) - head_end
    return f"{text[:head_end]}\n[... {tail_start - head_end:,} characters omitted ...]\n{text[tail_start:]}"


def replace_text(content: str, old_text: str, new_text: str, replace_all: bool) -> tuple[str, list[int]]:
    """Return the new content and the start offset of each match. LF and CRLF match each other."""
    if not old_text:
        raise ToolCallError("old_text is empty. Quote the text to replace, or use write_file for a whole file.")
    if old_text == new_text:
        raise ToolCallError("old_text and new_text are the same.")
    old_lines, new_lines = re.split(r"\r?\n", old_text), re.split(r"\r?\n", new_text)
    matches = list(re.finditer(r"\r?\n".join(map(re.escape, old_lines)), content))
    if not matches:
        raise ToolCallError(f"old_text is not in the file. {_describe_nearest_match(content, old_lines)}")
    starts = [match.start() for match in matches]
    if not replace_all and (len(matches) > 1 or matches[0].re.search(content, matches[0].start() + 2)):
        lines = ", ".join(str(get_line_number(content, start)) for start in starts[:10])
        raise ToolCallError(f"old_text is in the file more than once (lines {lines}). Extend it, or set replace_all.")
    pieces, position = [], 0
    for match in matches:
        endings = re.findall(r"\r?\n", match[0])
        replacement = _join_lines(new_lines, old_lines, endings, _detect_line_ending(content, match))
        pieces += [content[position : match.start()], replacement]
        position = match.end()
    return "".join(pieces) + content[position:], starts


def get_line_number(content: str, offset: int) -> int:
    return content.count("\n", 0, offset) + 1


def _detect_line_ending(content: str, match: re.Match[str]) -> str:
    if (index := content.find("\n", match.start())) < 0:
        index = content.rfind("\n")
    return "\r\n" if index > 0 and content[index - 1] == "\r" else "\n"


def _join_lines(new_lines: list[str], old_lines: list[str], old_endings: list[str], default_ending: str) -> str:
    """Join `new_lines`. If `old_endings` are mixed, each line that maps to an old line keeps that line's ending."""
    endings = [default_ending] * (len(new_lines) - 1) + [""]
    if len(set(old_endings)) > 1:
        matcher = SequenceMatcher(None, old_lines[:-1], new_lines[:-1], autojunk=False)
        for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            if tag in ("equal", "replace") and old_end - old_start == new_end - new_start:
                endings[new_start:new_end] = old_endings[old_start:old_end]
    return "".join(line + end for line, end in zip(new_lines, endings, strict=True))


def _describe_nearest_match(content: str, expected_lines: list[str]) -> str:
    lines = redact_text(content).replace("\r\n", "\n").split("\n")
    # The longest line is the most distinctive, so it anchors the search.
    offset = max(range(len(expected_lines)), key=lambda index: len(expected_lines[index].strip()))
    words = sorted(set(re.findall(r"\w+", expected_lines[offset])), key=lambda word: (-len(word), word))[:12]
    shared_word_counts = Counter(index for word in words for index, line in enumerate(lines) if word in line)
    candidates = [index for index, _ in shared_word_counts.most_common(50)] + list(range(min(len(lines), 50)))

    def compute_similarity(start: int) -> float:
        pairs = list(zip(lines[start : start + 30], expected_lines, strict=False))
        return sum(SequenceMatcher(None, a.strip()[:300], b.strip()[:300]).ratio() for a, b in pairs) / len(pairs)

    start = max((max(0, index - offset) for index in candidates), key=compute_similarity)
    if compute_similarity(start) < 0.4:
        return "Nothing in it is close. Read the file again."
    nearest = lines[start : start + len(expected_lines)]
    note = " It differs only in white space." if "".join(nearest).split() == "".join(expected_lines).split() else ""
    excerpt = truncate_middle("\n".join(nearest), 4000)
    return f"The nearest text starts at line {start + 1}.{note} Copy it exactly:\n{excerpt}"
