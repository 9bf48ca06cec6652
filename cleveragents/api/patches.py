"""Redact patches. A hunk can contain part of a credential that is detectable only in the whole file."""

import re
from collections.abc import Callable

from cleveragents.core.redaction import redact_text

BLOB_IDS_PATTERN = re.compile(r"^index (\w+)\.\.(\w+).*\n--- ", re.MULTILINE)  # a binary file has no such lines
SUBMODULE_PATTERN = re.compile(r"^(index \S+|\w+ file mode) 160000$", re.MULTILINE)
HUNK_HEADER_PATTERN = re.compile(r"(@@ -(\d+)\S* \+(\d+)\S* @@) ?(.*)")


def redact_patch(patch: str, read_blob: Callable[[str], bytes]) -> str:
    file_patches = re.split(r"(?m)^(?=diff --git )", patch)
    return redact_text("".join(_redact_file_patch(file_patch, read_blob) for file_patch in file_patches))


def redact_hunk_header(header: str, old_text: str) -> str:
    """Remove the context line that git appends to `header`, unless it occurs in the redacted `old_text`."""
    match = HUNK_HEADER_PATTERN.match(header)
    return match[1] if match and match[4] not in old_text else header


def _redact_file_patch(patch: str, read_blob: Callable[[str], bytes]) -> str:
    blobs = BLOB_IDS_PATTERN.search(patch)
    if not blobs or SUBMODULE_PATTERN.search(patch):
        return patch
    texts = [read_blob(blob_id).decode(errors="replace") if blob_id.strip("0") else "" for blob_id in blobs.groups()]
    old, new = map(redact_text, texts)
    if [old, new] == texts:
        return patch
    old_lines, new_lines, lines = old.split("\n"), new.split("\n"), []
    old_number = new_number = 0
    for line in patch.split("\n"):
        if match := HUNK_HEADER_PATTERN.match(line):
            old_number, new_number = int(match[2]), int(match[3])
            lines.append(redact_hunk_header(line, old))
        elif (old_number or new_number) and (sign := line[:1]) in (" ", "-", "+"):
            lines.append(sign + (old_lines[old_number - 1] if sign == "-" else new_lines[new_number - 1]))
            old_number += 0 if sign == "+" else 1
            new_number += 0 if sign == "-" else 1
        else:
            lines.append(line)
    return "\n".join(lines)
