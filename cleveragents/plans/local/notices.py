"""Notices from background processes, which the user's next command prints."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from cleveragents.core import files
from cleveragents.core.redaction import redact_text
from cleveragents.git.repo import Repo

BACKGROUND_VARIABLE = "CLEVERAGENTS_IN_BACKGROUND"  # set for a process whose output is not displayed


def post_notice(repo: Repo, text: str) -> None:
    files.write_atomically(repo.local_dir / "notices" / str(time.time_ns()), redact_text(text).encode(errors="replace"))


def consume_notices(repo: Repo) -> Iterator[str]:
    if BACKGROUND_VARIABLE in os.environ:
        return
    for path in sorted((repo.local_dir / "notices").glob("[0-9]*")):
        with suppress(FileNotFoundError):  # another command has consumed it
            text = path.read_text("utf-8", "replace")
            path.unlink()
            yield text
