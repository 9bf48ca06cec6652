"""The text of an installed hook: the managed section, and the lines that the user has added around it."""

import re
from dataclasses import dataclass
from pathlib import Path

from cleveragents.core import files

MAX_SCRIPT_BYTES = 2**20
SHEBANG = b"#!/bin/sh\n"
# A script with this line runs EVENT.chained, so it would call itself if it were chained.
SIGNATURE_PATTERN = rb"(?m)^[ \t]*chained=\$here/\$event\.chained\r?$"
HEADER_LINE_PATTERN = (
    rb"(?m)^# (?:Installed by `cleveragents hooks install`|The hook that was here before is beside).*\n"
)
MANAGED_SECTION_PATTERN = (
    rb'(?ms)^(?:\(\n)?(?P<body>event=[\w-]+\n.*?^ +exit "\$status" ;;\nesac$)(?:\n\) \|\| exit$)?\n?'
)


@dataclass(frozen=True)
class HookScript:
    event: str
    prefix: bytes = SHEBANG  # the lines above the managed section
    suffix: bytes = b""
    is_section_modified: bool = False

    @property
    def has_user_lines(self) -> bool:
        return bool(re.sub(rb"\A#!.*", b"", self.prefix).strip() or self.suffix.strip())

    def render_script(self) -> bytes:
        """Return the script with the current managed section."""
        return self.prefix + _read_template(self.event).removeprefix(SHEBANG) + self.suffix


def has_managed_section(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.search(SIGNATURE_PATTERN, file.read(MAX_SCRIPT_BYTES)))


def read_script(path: Path, event: str) -> HookScript:
    """Split the installed hook at `path` around its managed section."""
    content = path.read_bytes().replace(b"\r\n", b"\n")
    if not (section := re.search(MANAGED_SECTION_PATTERN, content)):
        return HookScript(event, is_section_modified=True)
    expected = re.search(MANAGED_SECTION_PATTERN, _read_template(event))
    assert expected
    prefix = re.sub(HEADER_LINE_PATTERN, b"", content[: section.start()])
    return HookScript(event, prefix, content[section.end() :], section["body"] != expected["body"])


def _read_template(event: str) -> bytes:
    return (files.HOOKS_DIR / "git-hook").read_bytes().replace(b"@EVENT@", event.encode())
