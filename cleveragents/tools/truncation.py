"""Detect the truncation notices of tool output in text that is about to be written to a file."""

import re

from cleveragents.tools.permissions.paths import ToolCallError

# One pattern for each notice that a model can receive. A new notice needs a pattern here.
NOTICE_PATTERNS = (
    r"\[Lines \d+-\d+ of \d+\.",  # read_file: a line range
    r"\[\.\.\. a line of [\d,]+ characters",  # read_file: a long line
    r"\[\.\.\. [\d,]+ characters (?:omitted|left out)",  # truncate_middle; "left out" is in older journals
    r"\[[\d,]+ of [\d,]+ bytes are (?:omitted|left out)",  # run_command
    r"\[\.\.\. cut \.\.\.",  # custom tools
    r"\[Only the first \d+ matches\.",  # search_files
    r"\[[\d,]+ files in all\.",  # list_files
)


def reject_new_notices(old_content: str, new_content: str) -> None:
    """Raise `ToolCallError` if `new_content` has a truncation notice that `old_content` does not have."""
    for match in re.finditer(rf"(?:{'|'.join(NOTICE_PATTERNS)})[^\]\n]{{0,300}}\]", new_content):
        if match[0] not in old_content:
            raise ToolCallError(
                f"The new text contains the truncation notice {match[0]!r}, so it is incomplete tool output and the "
                "omitted text would be lost. Use edit_file on the lines that change, or a command to copy whole "
                "content. If the file must contain this literal text, write it with a command."
            )
